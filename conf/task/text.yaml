# @package _global_
task:
  _target_: neuroevo.tasks.text.load
  path: ???
  column: null
  kind: null
  group: ${split.group}
  collate_fn:
    _target_: null
  max_gigabytes: null
  # Reading; null lets the file decide
  header: null
  skip_rows: null
  separator: null
  encoding: utf-8-sig
  sheet: null
