# @package _global_
# The adaptive GA searches the plans of the compressed models, even where the default takes uniform plans.
plan_seconds: 240
