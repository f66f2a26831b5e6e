"""Compressing transformer encoders, of text or of images."""
