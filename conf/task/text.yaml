# @package _global_
# The comment above each key describes it in docs/settings.md.
task:
  _target_: neuroevo.tasks.text.load
  # A plain text, CSV, TSV, xlsx, Parquet, JSON or JSON Lines file.
  path: ???
  # The column of texts, by name or by position from 0, or [FIRST,SECOND] for pairs. With null, it is the only
  # column that holds several words, or the pair of text and text_pair.
  column: null
  # What the model's outputs mean: classification, binary, multilabel, tagging, regression, embedding, ranking,
  # or the {_target_, arguments} of your own OutputSpec. With null, it follows from a hub model's config.
  kind: null
  # With task.kind=regression, how far off a value may be. With embedding, the cosine distance that is allowed,
  # for which null means 0.01.
  tolerance: null
  # With task.kind=ranking, the number of best documents that the cascade must keep.
  top_k: null
  group: ${split.group}
  # For fallback=custom, the function that tokenises a list of texts. It gets each pair as a list of two texts.
  collate_fn:
    _target_: null
  # The memory in GB that the tokenised rows may take. With null it is 2.
  max_gigabytes: null
  # Whether the first row holds the column names. With null, this is detected from the file.
  header: null
  # The number of lines above the table. With null, it is detected from the file.
  skip_rows: null
  # The separator between cells: one character, or tab. With none, every line is a text. With null, it is
  # detected from the file.
  separator: null
  # The text encoding, such as cp1252. The default reads UTF-8, UTF-16 and UTF-32.
  encoding: utf-8-sig
  # The name of a workbook's sheet. With null, it is the only sheet that holds a table.
  sheet: null
