# @package _global_
# The comment above each key describes it in docs/settings.md.
task:
  _target_: neuroevo.tasks.text.load
  # A plain text, CSV, TSV, xlsx, Parquet, JSON or JSON Lines file.
  path: ???
  # The column of texts, by name or by position from 0, or [FIRST,SECOND] for pairs. With null, it is the only
  # column that holds several words, or the pair of text and text_pair.
  column: null
  # binary for a model whose one output is a yes or no; classification to confirm that the outputs are class scores.
  kind: null
  group: ${split.group}
  # For fallback=custom, the function that tokenises a list of texts. It gets each pair as a list of two texts.
  collate_fn:
    _target_: null
  # The memory that the tokenised rows may take. With null it is 2.
  max_gigabytes: null
  # Whether the first row holds the names of the columns. With null, the file decides.
  header: null
  # The number of lines above the table. With null, the file decides.
  skip_rows: null
  # One character, or tab. With none, every line is a text. With null, the file decides.
  separator: null
  # A Python codec, such as cp1252. The default reads UTF-8, and UTF-16 with a byte order mark.
  encoding: utf-8-sig
  # The name of a workbook's sheet. With null, it is the only one that holds a table.
  sheet: null
