# @package _global_
# The keys under `task` and their defaults stand in the dataclass behind `gym_schema`.
defaults:
  - /gym_schema@task
  - override /designer: neat
  - override /tuner: null
task: {}
