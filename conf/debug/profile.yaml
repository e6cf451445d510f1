# @package _global_
# vlmexp train debug=profile
# Five steps under the PyTorch profiler: profile.txt and profile.json (a Chrome trace) in the run folder.
output_dir: outputs/debug/profile-${now:%Y%m%d-%H%M%S}
data:
  val: null
trainer:
  profile: true
  max_steps: 5
