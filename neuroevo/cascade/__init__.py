"""The cascade module, the choice of its stages, and their certification."""
