"""Conventional networks, and their training with Lightning."""
