# @package _global_
# vlmexp train experiment=idefics2_docvqa_zero3
# Hardware: four or more GPUs of 40 GB, on one node or several (estimated).
# DoRA on every linear layer, with NEFTune, under ZeRO-3. The vision side trains, so no features are cached.
defaults:
  - override /model: idefics2
  - override /data: docvqa
  - override /tuning: dora
  - override /strategy: zero3
model:
  processor:
    do_image_splitting: false
tuning:
  targets: all-linear
  neftune_alpha: 5
batch_size: 16
optim:
  lr: 1.0e-4
trainer:
  max_epochs: 2
  activation_checkpointing: true
