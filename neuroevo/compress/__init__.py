"""Compressed models: cheaper versions of the fallback, which compete as stages.

A `Plan` (`plan.py`) lists the transforms that make one such model, and names its runtime. `transforms/` has
one file for each way to make a model cheaper. `build.py` carries out plans on a `CompressionJob`, which holds
the fallback and the training samples. `fixed_plans.py` and `rivals.py` have the plans that a run tries.
"""
