"""The designer for images: train a small convolutional network, unroll it, and cut a cascade from it."""
