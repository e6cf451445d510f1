seed: 0
batch_size: 3
output_dir: /stored/run
init_from: null
model:
  path: /stored/model
  revision: null
  dtype: float32
  processor: {}
  options: {}
  chat_template: null
data:
  train: /stored/samples.jsonl
  val: auto
  test: null
  val_fraction: 0.25
  image_root: null
  max_length: null
  schedule: grouped
  questions_per_image: 4
tuning:
  lora:
  - language
  targets: null
  full: []
  r: 2
  alpha: 16
  dropout: 0.0
  rslora: false
  dora: false
  init: default
  neftune_alpha: 0.0
optim:
  name: adamw
  lr: 0.01
  part_lr: {}
  lora_plus: 1.0
  weight_decay: 0.0
  betas:
  - 0.9
  - 0.999
  eps: 0.0001
  schedule: cosine
  warmup: 0.03
  max_grad_norm: 1.0
quantization:
  method: none
  parts:
  - language
  double: true
strategy:
  name: auto
  offload: false
  deepspeed: null
trainer:
  max_epochs: null
  max_steps: 6
  accelerator: cpu
  devices: auto
  micro_batch_tokens: 4096
  activation_checkpointing: false
  flash_attention: auto
  overfit: false
  profile: false
eval:
  before: false
  every_steps: null
  generate: true
  max_new_tokens: 4
  batch_size: 64
  max_rows: null
  by: null
checkpoint:
  every_steps: 3
  every_minutes: 10.0
  keep_last: 2
  keep_best: val/loss
cache:
  dir: null
  max_gb: null
reuse:
  features: auto
  prefix: auto
logger:
  name: none
  mode: offline
  project: vlmexp
  entity: null
