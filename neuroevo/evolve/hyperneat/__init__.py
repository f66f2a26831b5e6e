"""HyperNEAT: NEAT evolves a small net, the CPPN, which computes the weights of a large net."""
