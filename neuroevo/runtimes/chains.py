"""Chains: models that were cut at early exits, so that each part continues from a hidden state."""

from collections.abc import Collection, Iterable, Sequence
from copy import copy
from typing import Any

from neuroevo.runtimes.model import Model, StageModel


def earlier_parts(model: Model) -> tuple[StageModel, ...]:
    """Return the parts of a chain that must run before `model`. Most models have none."""
    return model.before if isinstance(model, StageModel) else ()


def whole_chains(models: Iterable[Model]) -> list[tuple[StageModel, ...]]:
    """Return all the parts of each stage model that runs to its end. Graphs and exits begin no chain here."""
    ends = (model for model in models if isinstance(model, StageModel) and not model.writes_state)
    return [(*model.before, model) for model in ends]


def link(models: Iterable[Model]) -> None:
    """Set `before` on every part of a chain. The `models` must be in the order in which they run."""
    chain: tuple[StageModel, ...] = ()
    for model in models:
        if isinstance(model, StageModel) and (model.reads_state or model.writes_state):
            model.before = chain if model.reads_state else ()
            chain = (*model.before, model)


def without_gaps(models: Sequence[Any], used: Collection[int]) -> list[Any]:
    """Return the models, changed so that those at the `used` positions can run without the others.

    When an exit is not chosen as a stage, its layers must still run. The next used part absorbs them.
    """
    models = list(models)
    kept = {id(models[number]) for number in used}
    for number in used:
        model = models[number]
        if before := earlier_parts(model):
            last_kept = max((place for place, part in enumerate(before) if id(part) in kept), default=-1)
            skipped = before[last_kept + 1 :]
            models[number] = model.joined_with(skipped) if skipped else copy(model)
    link(models[number] for number in sorted(used))
    return models
