# @package _global_
# vlmexp train debug=step
# One optimizer step and a few validation rows.
output_dir: outputs/debug/step-${now:%Y%m%d-%H%M%S}
trainer:
  max_steps: 1
eval:
  max_rows: 4
