seed: 0
device: cpu
max_added_error: 0.03
max_disagreement: null
max_class_loss: 0.05
confidence: 0.95
certify: true
max_stages: 4
cost: time
serve:
  batch_size: 32
copies: false
rivals: false
rival_steps: null
logger: csv
keep_rows: null
designer:
  name: auto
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
tuner:
  name: hybrid
  steps: null
  batch_size: 128
  learning_rate: null
  weight_decay: 1.0
  distil: true
  polish: 5
  cma_evaluations: 0
fallback:
  model: null
  weights: null
  weights_key: null
  transform: null
  output: null
  classes: null
  threshold: null
  probabilities: null
  macs: null
  kind: mlp
  name: null
  epochs: 3
  batch_size: 128
  learning_rate: 0.003
  weight_decay: 0.05
  reuse: null
candidates: {}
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
  selection: fitness
  restarts: 1
  halvings: null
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
    population_size: 40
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
  shift: 0.0
  rotate: 0.0
  stretch: 0.0
  flip: false
task:
  _target_: neuroevo.tasks.table.load
  path: t.csv
  target: y
  held_out: null
  kind: null
  positive: null
  ignore: []
  keep: []
  categorical: []
  match_case: false
  group: null
  lags: 24
  outside_lags: 1
  horizon: 1
  header: null
  skip_rows: null
  separator: null
  encoding: utf-8-sig
  sheet: null
  decimal: null
  day_first: null
  missing: null
data_dir: data
run_dir: unfinished_table
