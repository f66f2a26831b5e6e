# The keys and their defaults are defined by the dataclasses behind `schema`, `designer` and `tuner`.
# `neuroevo run --cfg job` prints them.
defaults:
  - schema
  - designer: auto
  - tuner: hybrid
  - task: digits
  - fallback: null
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - _self_

# The run creates its folder itself, not through Hydra, so that it can refuse a folder before writing to it.
hydra:
  output_subdir: null
  job:
    name: neuroevo
  run:
    dir: .
  sweep:
    dir: ${run_dir}
    subdir: ${hydra.job.num}
