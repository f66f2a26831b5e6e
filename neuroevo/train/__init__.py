"""Gradient training: the loop, distillation, pruning, and the built-in fallback under Lightning."""
