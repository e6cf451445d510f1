# @package _global_
# vlmexp train debug=overfit
# Repeats the first step's rows and is scored on them. A loss that does not fall towards zero shows a fault.
output_dir: outputs/debug/overfit-${now:%Y%m%d-%H%M%S}
optim:
  schedule: constant
trainer:
  overfit: true
  max_epochs: null
  max_steps: 50
