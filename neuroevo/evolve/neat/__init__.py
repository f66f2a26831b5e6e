"""NEAT, with the whole population held as flat arrays."""
