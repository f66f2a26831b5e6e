"""Certified cascades of cheap stages in front of your model, and evolution of networks for any fitness."""

from importlib import import_module
from typing import Any

# The module of each public name. It is imported on first use, so `neuroevo --help` does not wait for torch.
_HOMES = {
    "Cascade": "cascade.module",
    "CgpDesigner": "evolve.cgp",
    "CompressionJob": "compress.job",
    "Elites": "evolve.elites.view",
    "EspDesigner": "evolve.neurons.esp",
    "Evolution": "evolve.evolution",
    "EvolvedClassifier": "estimators.evolved",
    "EvolvedRegressor": "estimators.evolved",
    "Generation": "evolve.tuners.base",
    "Graph": "nets.graph",
    "GraphBatch": "nets.batch",
    "GraphDesigner": "evolve.loop",
    "HyperNeatDesigner": "evolve.hyperneat.designer",
    "InputError": "core.errors",
    "ModulePopulation": "nets.module_population",
    "NeatDesigner": "evolve.neat.designer",
    "NotApplicable": "runtimes.runtime",
    "OutputSpec": "cascade.outputs",
    "Plan": "compress.plan",
    "Policy": "control.policy",
    "Population": "evolve.population",
    "PopulationNet": "nets.modules",
    "Predictor": "bundle.predictor",
    "SaneDesigner": "evolve.neurons.sane",
    "Settings": "pipeline.settings",
    "SparseNet": "nets.modules",
    "SymbolicRegressor": "estimators.symbolic",
    "Transform": "compress.plan",
    "Tuned": "evolve.tuners.base",
    "Tuner": "evolve.tuners.base",
    "add_activation": "nets.activations",
    "export": "backends.single_net",
    "export_bundle": "runs.export.bundle",
    "fit_cascade": "pipeline.api",
    "load": "runs.storage",
    "minimize": "optim.minimize",
    "recalibrate": "pipeline.recalibrate",
    "step_one": "nets.cpu_step",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'neuroevo' has no attribute {name!r}")
    return getattr(import_module(f"neuroevo.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
