"""Gradient training: of evolved nets, of compressed models, and of the built-in fallback."""
