# @package _global_
# The comment above each key describes it in docs/settings.md.
task:
  _target_: neuroevo.tasks.table.load
  # A CSV, TSV, xlsx or Parquet file.
  path: ???
  # The column to predict: a name in any letter case, or a position from 0 (-1 is the last). Rows without a
  # target are left out. A log of inputs needs no target.
  target: null
  # A second file with the same columns, from which the validation, calibration and test rows come.
  held_out: null
  # The kind of task: classification, regression, forecast, or binary for your own model with a single output.
  # With null, a target of text or of two values means classification, and one of many different numbers means
  # regression. A target that could be either is refused.
  # Your own model may also be multilabel, embedding, or of your own kind.
  kind: null
  # With task.kind=regression, how far off a value may be. With embedding, the cosine distance that is allowed,
  # for which null means 0.01.
  tolerance: null
  # The positive class of two, for figures such as the true positive rate. With null it is 1, yes or true, or
  # else the rarer class.
  positive: null
  # Columns to leave out of the features.
  ignore: []
  # Columns to keep as features, even if they look like identifiers or hold a number such as -999.
  keep: []
  # Columns whose numbers are categories, such as postcodes.
  categorical: []
  # Whether "Yes", "yes" and "yes." are different categories.
  match_case: false
  group: ${split.group}
  # How many of the target's newest values a forecast reads.
  lags: 24
  # How many of each other column's newest values a forecast reads.
  outside_lags: 1
  # How many steps ahead a forecast predicts.
  horizon: 1

  # ReadOptions describes these keys. A value of null is detected from the file.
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
