"""The designer for images. It trains a small CNN, unrolls it into a graph, and prunes that into stages."""
