"""Designers whose genome is a code for the structure alone: a bit string for the GA, a tree for GP."""
