"""Policies for Gymnasium environments: their spaces, their episodes, and the search for them."""
