# A new Ovis from parts, built in the run folder's `base/`. See docs/ovis.md.
new:
  family: ovis
  llm: HuggingFaceTB/SmolLM2-135M-Instruct  # any causal language model of transformers
  backbone: google/siglip-base-patch16-224  # SigLIP, CLIP or AIMv2
  visual_tokenizer: null   # in place of the backbone: an Ovis, a run or a visual tokenizer that was trained before
  # For these, null means the trained tokenizer's value, or else the one in brackets.
  vocab_size: null         # (8192) visual words, with five indicators
  tokenize_function: null  # (softmax), gumbel_argmax or st_argmax
  tau: null                # (1.0) of gumbel_argmax, outside training; see model.options.max_tau and min_tau
  depth: null              # (all) how many of the backbone's layers are kept
  drop_cls_token: null     # (false) only CLIP has one
  hidden_stride: null      # (1) blocks of this many patches squared become one token
  vte_re_init: false       # draw the visual embeddings with the mean and deviation of the text's, and not from N(0, 1)
