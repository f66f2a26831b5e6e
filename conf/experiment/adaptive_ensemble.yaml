# @package _global_
# The GA and GP designers on an even budget, every adaptation, and a GP formula over their champions.
defaults:
  - override /designer: ga_gp
  - override /tuner: auto
designer:
  ga:
    ga:
      adaptations: &all {self_configuration: true, adaptive_mutation: true, adaptive_size: true}
  gp:
    gp:
      adaptations: *all
tuner:
  ga:
    adaptations: *all
search:
  instance_selection:
    enabled: true
ensemble:
  combiner: gp
  gp:
    adaptations: *all
