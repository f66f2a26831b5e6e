task:
  env: CartPole-v1
  kwargs: {}
  max_episode_steps: null
  recurrent: false
  steps: null
  target_return: null
  episodes: 2
  validation_episodes: 4
  test_episodes: 4
  workers: null
designer:
  name: neat
  initial_hidden: null
  max_hidden: 1024
  max_edges: 60000
  max_depth: null
  activations:
  - relu
  - tanh
  - sigmoid
  - abs
  add_edge: null
  add_node: null
  delete_edge: null
  delete_node: null
  toggle: 0.02
  change_activation: 0.03
  crossover: null
  batch_share: null
  compatibility: 1.0
  species: null
  excess_weight: 1.0
  disjoint_weight: 1.0
  difference_weight: 0.4
  survival: 0.4
  stagnation: 15
  phased: true
  phase_margin: null
  prune_patience: null
seed: 0
logger: csv
run_dir: unfinished_gym
search:
  population: 6
  generations: 3
