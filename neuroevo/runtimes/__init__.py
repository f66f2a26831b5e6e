"""Runtimes: the libraries that run a model, and what it costs to run a model in each.

`model.py` has the interface of a model in a stage, and `runtime.py` has the interface of a runtime.
`registry.py` lists the runtimes by name. Other packages go through these three modules.
"""
