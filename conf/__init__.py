"""Hydra groups and experiment presets."""
