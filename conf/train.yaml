# Every key and its default is listed in docs/config.md. The groups hold only what they change.
defaults:
  - schema
  - model: smolvlm
  - data: demo
  - tuning: lora
  - quantization: none
  - strategy: auto
  - logger: wandb
  - _self_
  - experiment: null
  - debug: null
