"""Compressing convolutional networks and perceptrons."""
