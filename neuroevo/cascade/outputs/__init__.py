"""The kinds of output: what a model's scores mean, and when two of its answers count as different."""

from neuroevo.cascade.outputs.labels import Classification, MultiLabel, Tagging
from neuroevo.cascade.outputs.ranking import Ranking
from neuroevo.cascade.outputs.spec import OutputSpec
from neuroevo.cascade.outputs.values import Embedding, Estimate, Regression

__all__ = [
    "Classification",
    "Embedding",
    "Estimate",
    "MultiLabel",
    "OutputSpec",
    "Ranking",
    "Regression",
    "Tagging",
]
