# @package _global_
task:
  _target_: neuroevo.tasks.image_folder.load
  path: ???
  held_out: null
  kind: null
  size: null
  channels: null
  max_gigabytes: null
  seed: ${split.seed}
