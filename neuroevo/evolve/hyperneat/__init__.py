"""HyperNEAT: NEAT evolves a small net, which draws the weights of a large one."""
