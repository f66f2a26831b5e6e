# @package _global_
task:
  _target_: neuroevo.tasks.wdbc.load
fallback:
  kind: none
objective:
  dont_know: true
