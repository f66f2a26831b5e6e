# @package _global_
# The comment above each key describes it in docs/settings.md.
task:
  _target_: neuroevo.tasks.image_folder.load
  # The folder of images.
  path: ???
  # A folder of class folders. It supplies the validation and calibration rows and, without a test folder, the
  # test rows.
  held_out: null
  # binary for a model whose one output is a yes or no; classification to confirm that the outputs are class scores.
  kind: null
  # A side, or [height,width]. Images are stretched to it, not cropped. With null, it is the median height and
  # width, scaled to at most 224.
  size: null
  # 1 for grey or 3 for colour. With null, it is 3 if any image of a sample is in colour.
  channels: null
  # The memory that the rows may take as float32. With null it is 2, which holds about 3,300 colour images of
  # 224 x 224. A built-in fallback trains on a sample of larger data, and a model of yours gets every row.
  max_gigabytes: null
  seed: ${split.seed}
