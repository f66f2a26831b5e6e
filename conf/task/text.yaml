# @package _global_
task:
  _target_: neuroevo.tasks.text.load
  path: ???
  kind: null
  encoding: utf-8-sig
  collate_fn:
    _target_: null
  max_gigabytes: null
