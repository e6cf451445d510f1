# @package _global_
# vlmexp train experiment=xcomposer2_4khd_lora data.train=data.txt
# Hardware: one GPU of 80 GB, or of 40 GB with the checkpointing that then comes on (estimated).
# The authors' LoRA settings, with the tiling that LMDeploy uses.
defaults:
  - override /model: xcomposer2_4khd
  - override /data: own
model:
  processor:
    hd_num: 25
tuning:
  r: 64
  alpha: 64
  dropout: 0.05
optim:
  lr: 5.0e-5
  weight_decay: 0.1
  betas: [0.9, 0.95]
  warmup: 0.01
