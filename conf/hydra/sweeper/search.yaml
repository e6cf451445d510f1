# vlmexp train -m hydra/sweeper=search 'optim.lr=tag(log,interval(1e-5,1e-3))' 'tuning.r=choice(8,32)'
# Optuna looks for the best `eval.monitor`. It is seeded, so the same command meets its finished trials again.
defaults:
  - optuna
  - _self_
direction: ${vlmexp_direction:${eval.monitor}}
n_trials: 20
n_jobs: 2
max_failure_rate: 1.0
sampler:
  seed: 0
