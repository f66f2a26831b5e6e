"""Ensembles: choosing diverse members, and evolving the formula that combines their outputs."""
