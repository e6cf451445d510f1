# @package _global_
# vlmexp train experiment=ovis_stage1
# Builds an Ovis, and trains its head, its visual embeddings and the backbone's last layer.
# Hardware: two CPU cores (measured). docs/ovis.md has the published large-scale values.
defaults:
  - override /model: ovis_new
  - override /data: shapes
  - override /tuning: full
output_dir: outputs/ovis/stage1
model:
  new:
    vocab_size: 512
    hidden_stride: 2
tuning:
  full: [visual_tokenizer.backbone.layer.-1, visual_tokenizer.head, vte]
batch_size: 24
optim:
  lr: 5.0e-5  # at 1e-3 the head soon uses only a few words, as `vocabulary/used` shows
  part_lr:
    vte: 2.0e-2
  warmup: 0.1
trainer:
  max_epochs: 1
