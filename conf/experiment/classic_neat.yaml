# @package _global_
# The published method as it stands: weights by mutation only, and the largest output decides.
defaults:
  - override /designer: neat
  - override /tuner: mutation
certify: false
designer:
  activations: [sigmoid]
objective:
  scoring: competitive
  dont_know: true
  max_unknown: 1.0
search:
  population: 1000
  instance_selection:
    enabled: false
ensemble:
  members: 1
