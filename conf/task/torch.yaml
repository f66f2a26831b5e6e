# @package _global_
# The comment above each key describes it in docs/settings.md.
task:
  _target_: neuroevo.tasks.own_dataset.load
  # The class or function that makes your dataset. The keys beside _target_ are its arguments.
  dataset:
    _target_: ???
  # The test set. By default it is split off from task.dataset. If you give arguments but no _target_, it is
  # built like task.dataset, with those arguments changed.
  test:
    _target_: null
  # A dataset that supplies the validation and calibration rows, and the test rows if there is no task.test.
  # It is given in the same way as task.test.
  held_out:
    _target_: null
  # A function that turns a list of items into a batch, as in a DataLoader.
  collate_fn:
    _target_: null
  # The kind of task: classification or regression, or for your own model any kind of task=text. With null,
  # float labels mean regression.
  kind: null
  # With task.kind=regression, how far off a value may be. With embedding, the cosine distance that is allowed,
  # for which null means 0.01.
  tolerance: null
  # With task.kind=ranking, the number of best documents that the cascade must keep.
  top_k: null
  # The size to which PIL images are stretched, as for task=image_folder.
  size: null
  # The number of channels of PIL images, as for task=image_folder.
  channels: null
  # The memory in GB that the rows may take, as for task=image_folder.
  max_gigabytes: null
  seed: ${split.seed}
