# @package _global_
# NEAT, competitive scoring, input significance and CMA-ES: no gradient ever reaches the evolved net.
defaults:
  - override /designer: neat
  - override /tuner: cma
designer:
  initial_hidden: 1
  add_node: 0.05
  batch_share: 0.3
# CMA-ES needs thousands of iterations on one lineage, so the population is small.
tuner:
  evaluations: 6400
  population_size: 64
  rows: 1024
  sigma: 0.07
objective:
  scoring: competitive
  dont_know: false  # the certified margin defers; a net that may say "don't know" stops learning hard classes
search:
  population: 3
  generations: 40
  min_significance: 0.05
  augment: false
