seed: 0
device: cpu
max_added_error: 0.02
max_class_loss: 0.05
confidence: 0.95
certify: true
max_stages: 4
rivals: false
rival_steps: null
logger: csv
designer:
  max_edges: 1000
tuner:
  steps: 2
  batch_size: 128
  learning_rate: null
  weight_decay: 1.0
  distil: true
  polish: 1
  cma_evaluations: 480
fallback:
  kind: auto
  epochs: 1
  batch_size: 128
  learning_rate: 0.003
  weight_decay: 0.05
  reuse: null
  model: null
  weights: null
  transform: null
  classes: null
  threshold: null
  probabilities: null
  macs: null
objective:
  scoring: auto
  dont_know: null
  unknown_cost: 0.25
  runner_up_cost: 0.9
  max_unknown: 1.0
  min_correct: 0.0
  min_margin: 0.0
  class_weights: {}
search:
  population: 2
  generations: 2
  restarts: null
  halvings: 1
  fitness_rows: 16384
  min_significance: 0.0
  augment: true
  edge_cost: 0.02
  input_cost: null
  instance_selection:
    enabled: null
    share: 0.15
    period: null
ensemble:
  members: 8
  min_distance: 0.0
  families: []
  combiner: gp
  generations: 12
  gp:
    population_size: 40
    max_depth: 6
    initial_depth: 3
    initialisation: half_and_half
    selections:
    - proportional
    - stochastic_universal
    - rank
    - tournament_2
    - tournament_3
    - tournament_5
    - tournament_7
    crossovers:
    - none
    - subtree
    - one_point
    - uniform
    - append
    mutations:
    - point
    - subtree
    - insert
    - shrink
    - append
    elite_share: 0.2
    node_penalty: 0.0
    distinct_losses: false
    adaptations:
      self_configuration: true
      adaptive_mutation: false
      adaptive_size: false
split:
  validation: 0.15
  calibration: 0.2
  test: 0.2
  folds: null
  group: null
  seed: 0
pooling:
  size: 32
  kind: mean
augment:
  shift: 0.5
  rotate: 10.0
  stretch: 0.1
  flip: false
task:
  _target_: neuroevo.tasks.digits.load
data_dir: data
run_dir: unfinished_conv
