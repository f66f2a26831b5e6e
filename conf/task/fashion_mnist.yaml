# @package _global_
task:
  _target_: neuroevo.tasks.fashion_mnist.load
  data_dir: ${data_dir}
  download: false
split:
  validation: 5000
  calibration: 10000
augment:
  shift: 0.75
  flip: true
