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
    vocab_size: 1024
    hidden_stride: 2
    vte_re_init: true
tuning:
  full: [visual_tokenizer.backbone.layer.-1, visual_tokenizer.head, vte]
batch_size: 24
optim:
  lr: 1.0e-3
  part_lr:
    visual_tokenizer.backbone: 1.0e-4
  warmup: 0.1
trainer:
  max_epochs: 2
