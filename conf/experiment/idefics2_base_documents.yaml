# @package _global_
# vlmexp train experiment=idefics2_base_documents data.train=train.jsonl     (add tuning=dora for DoRA)
# Hardware: one GPU of 40 GB (estimated).
# The base model has no chat format. vlmexp supplies it, and trains the token that ends a turn.
defaults:
  - override /model: idefics2_base
  - override /data: own
model:
  dtype: bfloat16
  processor:
    do_image_splitting: false
batch_size: 16
optim:
  lr: 1.0e-4
trainer:
  max_epochs: 2
