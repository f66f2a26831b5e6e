# @package _global_
task:
  _target_: neuroevo.tasks.digits.load
max_added_error: 0.02  # with 359 calibration rows, the smallest budget that can be certified is 0.0084
augment:
  shift: 0.5
  rotate: 10
  stretch: 0.1
