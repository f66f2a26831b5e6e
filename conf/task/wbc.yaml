# @package _global_
task:
  _target_: neuroevo.tasks.wbc.load
  data_dir: ${data_dir}
fallback:
  kind: none
objective:
  dont_know: true
