# @package _global_
# vlmexp train -m hydra/launcher=submitit_local optim.lr=1e-4,3e-4
# Jobs side by side on this machine, each on GPUs of its own.
hydra:
  mode: MULTIRUN
  launcher:
    _target_: hydra_plugins.vlmexp_launcher.SubmititLauncher
    cluster: local
    tasks_per_node: ${trainer.devices}
    array_parallelism: null  # jobs at a time; by default as many as there are GPUs, or cores, for
    timeout_min: 43200
