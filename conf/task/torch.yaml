# @package _global_
# The comment above each key describes it in docs/settings.md.
task:
  _target_: neuroevo.tasks.own_dataset.load
  # The class or function that makes your dataset. The keys beside _target_ are its arguments.
  dataset:
    _target_: ???
  # A test set, which is otherwise split off. Without a _target_, it is task.dataset with the arguments given here.
  test:
    _target_: null
  # The source of the validation and calibration rows and, without task.test, of the test rows. It is named as
  # task.test is.
  held_out:
    _target_: null
  # A function that turns a list of items into a batch, as in a DataLoader.
  collate_fn:
    _target_: null
  # classification, regression, or binary for a model of yours with one output. With null, float labels mean
  # regression.
  kind: null
  # The size in which PIL images are read, as for task=image_folder.
  size: null
  # The channels in which PIL images are read, as for task=image_folder.
  channels: null
  # The memory that the rows may take, as for task=image_folder.
  max_gigabytes: null
  seed: ${split.seed}
