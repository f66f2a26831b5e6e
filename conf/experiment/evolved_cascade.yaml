# @package _global_
# The adaptive GA chooses the stages' count, sizes and shaping, in place of the fixed recipe.
defaults:
  - override /designer: conv
search:
  generations: 8
