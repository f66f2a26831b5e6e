# @package _global_
task:
  _target_: neuroevo.tasks.cifar10.load
  data_dir: ${data_dir}
  download: false
split:
  validation: 5000
  calibration: 5000
augment:
  shift: 3
  flip: true
