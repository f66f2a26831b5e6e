# @package _global_
# The comment above each key describes it in docs/settings.md.
task:
  _target_: neuroevo.tasks.image_folder.load
  # The folder of images.
  path: ???
  # A second folder, with a subfolder for each class. It supplies the validation and calibration rows. If there
  # is no test folder, it also supplies the test rows.
  held_out: null
  # The image size in pixels: one number for a square, or [height,width]. Images are stretched to it, not
  # cropped. With null, it is the median height and width, scaled down to at most 224.
  size: null
  # The number of channels: 1 for grey or 3 for colour. With null, it is 3 if any sampled image is in colour.
  channels: null
  # The memory in GB that the images may take as float32. With null it is 2, which holds about 3,300 colour
  # images of 224 x 224. If there are more, a built-in fallback trains on a sample, but your own model gets all.
  max_gigabytes: null
  seed: ${split.seed}
  # What the outputs of your own model mean, as for task=text.
  kind: null
  # With task.kind=regression, how far off a value may be. With embedding, the cosine distance that is allowed,
  # for which null means 0.01.
  tolerance: null
