# @package _global_
task:
  _target_: neuroevo.tasks.mnist.load
  data_dir: ${data_dir}
  download: false
split:
  validation: 5000
  calibration: 10000
augment:
  shift: 1.5
  rotate: 10
  stretch: 0.1
