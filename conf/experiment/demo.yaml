# @package _global_
# vlmexp train experiment=demo
# Teaches SmolVLM-256M to read drawn invoices.
# Hardware: two CPU cores (measured).
model:
  processor:
    do_image_splitting: false
data:
  val_fraction: 0.2
optim:
  lr: 5.0e-4
trainer:
  max_epochs: 2
eval:
  before: true
  by: field
