# @package _global_
# vlmexp train experiment=ovis2_5_qlora data.train=train.jsonl
# Hardware: one or more GPUs of 24 GB (estimated).
# rsLoRA on the seven projections of a 4-bit language model. The vision side and `vte` stay frozen.
defaults:
  - override /model: ovis2_5
  - override /data: own
  - override /tuning: rslora
  - override /quantization: nf4
  - override /strategy: zero3
model:
  path: AIDC-AI/Ovis2.5-9B
  dtype: bfloat16
tuning:
  r: 8
  alpha: 16
batch_size: 16
optim:
  lr: 1.0e-4
trainer:
  activation_checkpointing: true
