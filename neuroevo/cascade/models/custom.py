"""A user's own trained network, as the fallback or as a candidate for a stage: building and restoring it."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from neuroevo.cascade.models import hub
from neuroevo.cascade.models.frozen import Frozen
from neuroevo.cascade.models.output_kinds import are_probabilities, check_one_class_each
from neuroevo.cascade.models.probe import check_probe, keep_certified_feed, make_probe
from neuroevo.cascade.models.reading import Reading
from neuroevo.cascade.models.settings import FALLBACK, ModelSettings, Role, model_settings
from neuroevo.cascade.models.vetting import check_repeatable, check_rows_apart, spread_sample
from neuroevo.cascade.models.weights import fit_weights, load_weights
from neuroevo.core.batches import Batch
from neuroevo.core.errors import InputError, one_line
from neuroevo.core.failures import raise_if_transient
from neuroevo.core.targets import build
from neuroevo.data.log import Inputs, batch_size_for, collated, layout_of, typical
from neuroevo.data.tables.names import listing, match_names
from neuroevo.nets.macs import counted
from neuroevo.runtimes.model import Saved, under

TRIED_ROWS, LEAST_TRIED_ROWS = 64, 2


class OwnModelError(InputError):
    """A run was loaded without one of the user's own models, or with another in its place."""

    def __init__(self, message: str, role: Role = FALLBACK) -> None:
        super().__init__(message)
        self.role = role


def built(
    settings: ModelSettings, role: Role = FALLBACK, say: Callable[[str], None] = lambda note: None
) -> tuple[nn.Module, Callable[[Tensor], Tensor] | None]:
    """The model with its weights, and the transform, whose `_target_` takes a batch or makes what does."""
    if not isinstance(model := build(settings.model, f"{role.key}.model"), nn.Module):
        raise InputError(f"{role.key}.model must be a torch.nn.Module, not {_described(model)}.")
    transform = build(settings.transform, f"{role.key}.transform", takes_batch=True)
    if transform is not None and not callable(transform):
        raise InputError(f"{role.key}.transform must be callable on a batch, not {_described(transform)}.")
    path = settings.weights and Path(settings.weights).expanduser()
    if path and (note := load_weights(model, path, settings.weights_key, role)):
        say(f"Note: {note}")
    return model, transform


def _described(value: Any) -> str:
    return f"the class {value.__name__} itself" if isinstance(value, type) else type(value).__name__


def prepare(
    settings: ModelSettings,
    classes: Sequence[str],
    x: Inputs,
    empty: Collection[str] = (),
    say: Callable[[str], None] = lambda note: None,
    role: Role = FALLBACK,
    cluster: np.ndarray | None = None,
) -> Frozen:
    """Build the model, and find from its outputs on the rows `x` how to read them, and what it costs.

    The model need not have an output for the `empty` classes, of which the task has no rows. Without
    `classes`, its outputs are taken as they come. `cluster` names the rows of `x` that count once.
    """
    pretrained = hub.pretrained(name) if (name := getattr(settings, "name", None)) else None
    if pretrained:
        names = settings.classes or _in_terms_of(classes, empty, pretrained.classes)
        settings = ModelSettings(
            model=pretrained.model,
            classes=names,
            threshold=settings.threshold,
            probabilities=False,
            macs=settings.macs,
        )
    model, transform = built(settings, role, say)
    specs = [spec if isinstance(spec, dict) else None for spec in (settings.model, settings.transform)]
    if not all(isinstance(one, Tensor) and not one.is_quantized for one in model.state_dict().values()):
        specs[0] = None  # safetensors cannot hold its weights, so it can only come back as an object
    reading = Reading(
        columns=[],
        probabilities=False,
        threshold=settings.threshold or 0.5,
        output=None if settings.output is None else str(settings.output),
        transformed=transform is not None,
        model=specs[0],
        transform=specs[1],
        layout=layout.to_json() if (layout := layout_of(x)) else None,
        hub=pretrained.recipe if pretrained else None,
    )
    frozen = Frozen(model, transform, reading, role)
    frozen.names = pretrained.classes if pretrained else ()
    rows = collated(tried_rows(x))
    if not (specs[0] or pretrained) or x.is_cpu:
        outputs = frozen.adapt(rows)
    else:  # a model that was built here goes to the run's device, if it can run there
        try:
            outputs = frozen.to(x.device).adapt(rows)
        except InputError:
            outputs = frozen.cpu().adapt(rows)
    check_one_class_each(frozen, x)
    if settings.threshold is not None and outputs.shape[1] > 1:
        raise InputError(
            f"{role.key}.threshold is for a model with one output; this one has {outputs.shape[1]}."
        )
    frozen.reading = replace(
        reading,
        columns=_columns(settings.classes, classes, empty, outputs.shape[1], role),
        probabilities=are_probabilities(outputs)
        if settings.probabilities is None
        else settings.probabilities,
        feed=list(frozen.feed),
        side_effects=frozen.has_side_effects,
    )
    check_repeatable(frozen, x)
    check_rows_apart(frozen, x)
    frozen.probe = make_probe(frozen, x, cluster)
    frozen.macs, doubt = (settings.macs, None) if settings.macs else cost_of(frozen, typical(x))
    if doubt:
        say(f"Note: {doubt}")
    return frozen


def tried_rows(x: Inputs) -> Inputs:
    """Return the rows from whose outputs it is judged how to read a model."""
    return spread_sample(x, min(TRIED_ROWS, max(batch_size_for(x), LEAST_TRIED_ROWS)))


def _in_terms_of(classes: Sequence[str], empty: Collection[str], names: Sequence[str]) -> list[str] | None:
    """A model's own `names`, spelt as the task spells them, or numbered if it numbers them."""
    needed = [name for name in classes if name not in empty]
    for own in (names, [str(number) for number in range(len(names))]):
        spelling = {theirs: ours for ours, theirs in match_names(classes, own).items()}
        if set(needed) <= set(spelling.values()):
            return [spelling.get(name, name) for name in own]
    return None


def _columns(
    given: Sequence[object] | None, classes: Sequence[str], empty: Collection[str], n_outputs: int, role: Role
) -> list[int]:
    needed, width = [name for name in classes if name not in empty], max(n_outputs, 2)
    if not classes:
        return list(range(width))
    names = list(map(str, given if given is not None else needed if len(needed) == width else classes))
    if len(names) != width:
        raise InputError(
            f"The {role.noun} has {n_outputs} outputs for {len(names)} classes. "
            f"List the class of each output, in order, in {role.key}.classes."
        )
    if len(set(names)) < len(names):
        raise InputError(f"{role.key}.classes names a class twice. Give each output its own.")
    if missing := [name for name in needed if name not in names]:
        raise InputError(
            f"{role.key}.classes lacks {missing[0]!r}; the task's classes are {listing(classes, 12)}."
        )
    return [names.index(name) if name in names else -1 for name in classes]


def restore(
    saved: Saved, given: Any, trust_code: bool, shape: tuple[int, ...], role: Role = FALLBACK
) -> Frozen:
    """The module or settings that the caller has `given` or, if that is trusted, what the run names."""
    reading, macs = Reading(**saved.data["reading"]), int(saved.data["macs"])
    if given is None and not (reading.hub or (reading.model and trust_code)):
        targets = " and ".join(re.findall(r"'_target_': '([^']*)'", str([reading.model, reading.transform])))
        trust = f", or set trust_code=true to import and call {targets}" if reading.model else ""
        argument = role.key.partition(".")[0]
        raise OwnModelError(
            f"This run has a custom {role.noun}. Pass the model to neuroevo.load in {argument}={trust}.", role
        )
    weights, probe = under("weights", saved.tensors), under("probe", saved.tensors)
    try:
        if given is None and reading.hub:
            model, transform = hub.restored(reading.hub, weights), None
        elif given is None:
            model, transform = built(ModelSettings(model=reading.model, transform=reading.transform), role)
            fit_weights(model, weights, "the run")
        else:
            model, transform = built(model_settings(given, role), role)
            model = hub.as_in_run(reading.hub, model) if reading.hub else model
        if reading.transformed and transform is None and type(model) is nn.Sequential and len(model) == 2:
            transform, model = model  # apart, as each may have its own device and dtype
        frozen = Frozen(model, transform, reading, role)
        if given is None and reading.hub and "scores" not in probe:
            # The run's checksums cover these weights, which another transformers may name or order otherwise.
            frozen.probe = probe
            keep_certified_feed(frozen)
        else:
            check_probe(frozen, probe, shape)
    except InputError as error:
        raise OwnModelError(str(error), role) from error
    frozen.macs = macs
    return frozen


def cost_of(frozen: Frozen, x: Batch) -> tuple[int, str | None]:
    """MACs per sample, and a note if they are in doubt."""
    try:
        counter = counted(frozen, x, rows := max(frozen.feed.least, 2))
        macs, missed = counter.macs // rows, sorted(counter.missed)
        cause = f"there is no formula for {listing(missed, 4)}" if missed else "it multiplies no matrices"
    except Exception as error:  # the user's code may raise anything
        raise_if_transient(error)
        macs, missed, cause = 0, [], one_line(error)
    whose, fix = f"The MACs of the {frozen.role.noun}", f"State them, per sample, in {frozen.role.key}.macs."
    if not macs:
        macs = max(sum(one.numel() for one in frozen.weights()), 1)
        return macs, f"{whose} could not be counted ({cause}), so one per weight is assumed. {fix}"
    return macs, f"{whose} leave out the work of {listing(missed, 4)}. {fix}" if missed else None
