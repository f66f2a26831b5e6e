"""Genetic programming: trees, their operators and the adaptive search."""
