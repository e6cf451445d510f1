# @package _global_
# vlmexp train experiment=ovis_stage3
# Continues from stage 2, and trains every weight.
# Hardware: two CPU cores (measured). docs/ovis.md has the published large-scale values.
defaults:
  - override /model: auto
  - override /data: shapes
  - override /tuning: full
output_dir: outputs/ovis/stage3
model:
  path: outputs/ovis/stage2
tuning:
  full: [all]
batch_size: 24
optim:
  lr: 1.0e-4
  part_lr:
    visual_tokenizer: 5.0e-6
  warmup: 0.05
