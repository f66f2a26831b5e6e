# @package _global_
task:
  _target_: neuroevo.tasks.table.load
  path: ???
  target: null
  held_out: null
  kind: null
  positive: null
  ignore: []
  keep: []
  categorical: []
  match_case: false
  group: ${split.group}
  # Forecasts
  lags: 24
  outside_lags: 1
  horizon: 1
  # Reading; null lets the file decide
  header: null
  skip_rows: null
  separator: null
  encoding: utf-8-sig
  sheet: null
  decimal: null
  day_first: null
  missing: null
fallback:
  kind: none
