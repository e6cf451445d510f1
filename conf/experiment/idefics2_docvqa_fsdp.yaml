# @package _global_
# vlmexp train experiment=idefics2_docvqa_fsdp
# Hardware: two or more GPUs of 16 GB, on one node or several (estimated).
# QLoRA under FSDP2.
defaults:
  - override /model: idefics2
  - override /data: docvqa
  - override /quantization: nf4
  - override /strategy: fsdp
model:
  processor:
    do_image_splitting: false
batch_size: 16
optim:
  lr: 1.0e-4
trainer:
  max_epochs: 2
