"""Designers whose genome encodes only the structure: a bit string for the GA, or a tree for GP."""
