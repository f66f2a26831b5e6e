"""Genetic programming: expression trees, their variation operators, and an adaptive search over them."""
