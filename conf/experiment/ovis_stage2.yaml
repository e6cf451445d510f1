# @package _global_
# vlmexp train experiment=ovis_stage2
# Continues from stage 1, and trains the whole visual tokenizer and the visual embeddings.
# Hardware: two CPU cores (measured). docs/ovis.md has the published large-scale values.
defaults:
  - override /model: auto
  - override /data: shapes
  - override /tuning: full
output_dir: outputs/ovis/stage2
model:
  path: outputs/ovis/stage1
tuning:
  full: [visual_tokenizer, vte]
batch_size: 24
optim:
  lr: 2.0e-5
  part_lr:
    vte: 1.0e-2
  warmup: 0.1
