"""Policies for Gymnasium environments: their spaces, playing their episodes, and the search for them."""
