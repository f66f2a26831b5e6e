"""Tuners change the weights and biases of a graph, and never its structure."""
