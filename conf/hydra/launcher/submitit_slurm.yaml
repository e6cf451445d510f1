# @package _global_
# vlmexp train -m hydra/launcher=submitit_slurm trainer.devices=4 optim.lr=1e-4,3e-4
# A site's partition, account and the like go in `site/slurm.yaml`; see docs/sweeps.md.
defaults:
  - _self_
  - optional /site@hydra.launcher: slurm
hydra:
  mode: MULTIRUN
  launcher:
    _target_: hydra_plugins.vlmexp_launcher.SubmititLauncher
    cluster: slurm
    name: vlmexp
    nodes: ${trainer.num_nodes}
    tasks_per_node: ${trainer.devices}
    gpus_per_node: auto  # one for each task, unless trainer.accelerator=cpu or the cluster has none
    cpus_per_task: 4
    mem_gb: null
    timeout_min: 240
    signal_delay_s: 120  # before the time limit: time to finish a step and save
    max_num_timeout: 20  # how often a job that reaches its limit is requeued
    array_parallelism: 256
    partition: null
    account: null
    qos: null
    constraint: null
    exclude: null
    comment: null
    gres: null
    gpus_per_task: null
    cpus_per_gpu: null
    mem_per_gpu: null
    mem_per_cpu: null
    setup: null  # shell lines to run first, such as `module load cuda`
    additional_parameters: {}  # any other sbatch option
