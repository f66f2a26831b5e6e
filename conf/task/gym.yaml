# @package _global_
# The keys under `task` and their defaults are defined by the dataclass behind `gym_schema`.
defaults:
  - /gym_schema@task
  - override /designer: neat
  - override /tuner: null
task: {}
