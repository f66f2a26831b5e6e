"""The built-in transforms. Each file has one way to make a model cheaper, or to recover its accuracy."""
