# @package _global_
# NEAT, competitive scoring, input significance and CMA-ES: no gradient ever reaches the evolved net.
defaults:
  - override /designer: neat
  - override /tuner: cma
designer:
  initial_hidden: 1
  add_node: 0.05
objective:
  scoring: competitive
search:
  min_significance: 0.05
