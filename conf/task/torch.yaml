# @package _global_
task:
  _target_: neuroevo.tasks.own_dataset.load
  dataset:
    _target_: ???
  # Without a _target_ of their own, these are `dataset` with the arguments given here.
  test:
    _target_: null
  held_out:
    _target_: null
  collate_fn:
    _target_: null
  kind: null
  size: null
  channels: null
  max_gigabytes: null
  seed: ${split.seed}
