"""The designer for images: evolve a small convolutional network, unroll it, and prune it."""
