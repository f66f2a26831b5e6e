# @package _global_
# NEAT, competitive scoring, input significance, least squares and CMA-ES: no gradient is ever computed.
defaults:
  - override /designer: neat
  - override /tuner: cma
# NEAT finds the hidden nodes, least squares weighs them, and CMA-ES tunes the outputs on the real objective.
designer:
  initial_hidden: 32
  max_edges: 30000
  max_depth: 1
  batch_share: 0.3
tuner:
  least_squares: true
objective:
  scoring: competitive
  dont_know: false  # the certified margin defers; a net that may say "don't know" stops learning hard classes
search:
  population: 3
  generations: 25
  min_significance: 0.05
  augment: false
