"""Building and restoring a user's own trained network, as the fallback or as a candidate for a stage."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from neuroevo.cascade.models import hub
from neuroevo.cascade.models.frozen import Frozen
from neuroevo.cascade.models.output_kinds import are_probabilities, check_shape_of_outputs, gives_logits
from neuroevo.cascade.models.probe import check_probe, keep_certified_feed, make_probe
from neuroevo.cascade.models.reading import Reading
from neuroevo.cascade.models.settings import FALLBACK, ModelSettings, OwnModelError, Role, model_settings
from neuroevo.cascade.models.vetting import check_repeatable, check_rows_independent, needs_float64
from neuroevo.cascade.models.weights import fit_weights, load_weights
from neuroevo.cascade.outputs import OutputSpec
from neuroevo.cascade.signature import Signature
from neuroevo.core.batches import Batch
from neuroevo.core.errors import InputError, one_line
from neuroevo.core.failures import raise_if_transient
from neuroevo.core.targets import build
from neuroevo.data.log import Inputs, batch_size_for, collated, layout_of, spread_sample, typical
from neuroevo.data.tables.names import listing, match_names
from neuroevo.nets.macs import counted
from neuroevo.runtimes.functions import Estimator, ScoringFunction, as_module
from neuroevo.runtimes.model import Saved, under

# The least probability that counts, of trees that vote and of a sigmoid. Both often give exactly 0 or 1.
LEAST_COUNTED = 1e-5
TRIED_ROWS = 64  # the most rows on which a model is tried, to see how to call it and read its outputs


def built(
    settings: ModelSettings, role: Role = FALLBACK, say: Callable[[str], None] = lambda note: None
) -> tuple[nn.Module, Callable[[Tensor], Tensor] | None]:
    """Return the model of these `settings` with its weights loaded, and its transform or None.

    `role` says what messages call the model, and `say` prints a note for the user.
    """
    model = as_module(build(settings.model, f"{role.key}.model"))
    if not isinstance(model, nn.Module):
        raise InputError(
            f"{role.key}.model must be a torch.nn.Module, a fitted estimator or a function, "
            f"not {_described(model)}."
        )
    transform = build(settings.transform, f"{role.key}.transform", takes_batch=True)
    if transform is not None and not callable(transform):
        raise InputError(f"{role.key}.transform must be callable on a batch, not {_described(transform)}.")
    path = settings.weights and Path(settings.weights).expanduser()
    if path and (note := load_weights(model, path, settings.weights_key, role)):
        say(f"Note: {note}")
    return model, transform


def _check_features(columns: Sequence[str], features: Sequence[str], role: Role) -> None:
    """Refuse a table whose encoded features are not the columns that an estimator was fitted on."""
    if [name.replace(" ", "_") for name in columns] != [name.replace(" ", "_") for name in features]:
        raise InputError(
            f"The {role.noun} was fitted on the columns {listing(columns, 8)}, and this table gives the "
            f"features {listing(features, 8)}. Save the table with those columns in that order, or pass it "
            "to neuroevo.fit_cascade as a DataFrame, which is not encoded."
        )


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
    spec: OutputSpec | None = None,
    features: Sequence[str] = (),
) -> Frozen:
    """Build a user's model, check it, and find out how to call it, how to read it and what it costs.

    Args:
        settings: The model, or the name of a hub model.
        classes: The task's classes. Without any, each output is taken as a class.
        x: The inputs on which the model is tried.
        empty: The classes of which the task has no rows. The model needs no output for them.
        say: Prints a note for the user.
        role: What messages call the model.
        cluster: `[N]` labels of the rows of `x` that count once.
        spec: The kind of its outputs, unless its answer is the top class. In a ranking, `x` is documents.
        features: The names of the columns of `x`, if it was made from a table.
    """
    pretrained = hub.pretrained(name) if (name := getattr(settings, "name", None)) else None
    if pretrained:
        settings = ModelSettings(
            model=pretrained.model,
            classes=settings.classes,
            threshold=settings.threshold,
            probabilities=False,
            macs=settings.macs,
        )
    model, transform = built(settings, role, say)
    if features and isinstance(model, Estimator) and model.columns and transform is None:
        _check_features(model.columns, features, role)
    names = pretrained.classes if pretrained else model.classes if isinstance(model, Estimator) else ()
    # A run can rebuild a model only from a `_target_`, and only if safetensors can hold its weights.
    has_plain_weights = all(isinstance(w, Tensor) and not w.is_quantized for w in model.state_dict().values())
    layout = layout_of(x)
    reading = Reading(
        columns=[],
        probabilities=False,
        threshold=settings.threshold or 0.5,
        output=None if settings.output is None else str(settings.output),
        transformed=transform is not None,
        model=settings.model if isinstance(settings.model, dict) and has_plain_weights else None,
        transform=settings.transform if isinstance(settings.transform, dict) else None,
        layout=layout.to_json() if layout else None,
        hub=pretrained.recipe if pretrained else None,
        kind=spec.kind if spec else "classification",
    )
    if isinstance(model, ScoringFunction) or reading.kind == "multilabel":
        reading = replace(
            reading, least_probability=min(LEAST_COUNTED, reading.threshold / 2, (1 - reading.threshold) / 2)
        )
    frozen = Frozen(model, transform, reading, role, spec)
    frozen.names = names = ("0", "1") if len(names) == 1 and not spec else names  # a yes or no
    outputs = _first_outputs(frozen, tried_rows(x))
    n_outputs = outputs.shape[-1]
    check_shape_of_outputs(frozen, x, n_outputs)
    if settings.threshold is not None and reading.kind != "multilabel" and (spec or n_outputs > 1):
        raise InputError(
            f"{role.key}.threshold is for a yes or no, from a model with one output or with several labels. "
            f"This one has {n_outputs} outputs of the kind {reading.kind}."
        )
    probabilities = settings.probabilities
    if probabilities is None:
        probabilities = are_probabilities(outputs, reading.kind) and not gives_logits(model)
    if spec:
        frozen.spec = spec.sized(n_outputs)
        columns = list(range(n_outputs))
    else:
        given = settings.classes or (_in_terms_of(classes, empty, names) if names else None)
        columns = _columns(given, classes, empty, n_outputs, role)
    frozen.reading = replace(
        reading,
        columns=columns,
        probabilities=probabilities,
        feed=list(frozen.feed),
        side_effects=frozen.has_side_effects,
    )
    check_repeatable(frozen, x)
    check_rows_independent(frozen, x)
    if isinstance(model, Estimator) and not model.reads_float32:
        frozen.reading = replace(frozen.reading, needs_float64=needs_float64(frozen, x))
    frozen.probe = make_probe(frozen, x, cluster)
    frozen.macs, note = (settings.macs, None) if settings.macs else cost_of(frozen, typical(x))
    if note and isinstance(model, ScoringFunction):  # such a model is judged by its measured time alone
        frozen.reading = replace(frozen.reading, has_macs=False)
    elif note:
        say(f"Note: {note}")
    return frozen


def _first_outputs(frozen: Frozen, x: Inputs) -> Tensor:
    """Adapt `frozen` to the rows `x`. A model that was built here moves to their device, if it runs there."""
    batch = collated(x)
    if x.is_cpu or not (frozen.reading.model or frozen.reading.hub):
        return frozen.adapt(batch)
    try:
        return frozen.to(x.device).adapt(batch)
    except InputError:
        return frozen.cpu().adapt(batch)


def tried_rows(x: Inputs) -> Inputs:
    """Return the sample of `x` on whose outputs the way to read a model is decided."""
    return spread_sample(x, min(TRIED_ROWS, max(batch_size_for(x), 2)))


def _in_terms_of(classes: Sequence[str], empty: Collection[str], names: Sequence[str]) -> list[str] | None:
    """Return the model's class `names` as the task spells or numbers them, or None if any is missing."""
    needed = [name for name in classes if name not in empty]
    for model_names in (names, [str(number) for number in range(len(names))]):
        spelling = {theirs: ours for ours, theirs in match_names(classes, model_names).items()}
        if set(needed) <= set(spelling.values()):
            return [spelling.get(name, name) for name in model_names]
    return None


def _columns(
    given: Sequence[object] | None, classes: Sequence[str], empty: Collection[str], n_outputs: int, role: Role
) -> list[int]:
    """Return the index of the model's output for each of the task's `classes`, or -1 if it has none.

    `given` is the class of each output, if the user listed them.
    """
    needed = [name for name in classes if name not in empty]
    width = max(n_outputs, 2)  # a single output stands for two classes
    if not classes:
        return list(range(width))
    default = needed if len(needed) == width else classes
    names = list(map(str, default if given is None else given))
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
    saved: Saved, given: Any, trust_code: bool, signature: Signature, role: Role = FALLBACK
) -> Frozen:
    """Restore a user's model from a saved run, and check that it is the one that was certified.

    Args:
        saved: What `Frozen.saved` returned.
        given: The module or its settings, if the caller passed them.
        trust_code: Whether to import and call the `_target_` that the run names, if nothing is given.
        signature: That of the run's cascade.
        role: What messages call the model.
    """
    reading = Reading(**saved.data["reading"])
    macs = int(saved.data["macs"])
    if given is None and not (reading.hub or (reading.model and trust_code)):
        targets = " and ".join(re.findall(r"'_target_': '([^']*)'", str([reading.model, reading.transform])))
        trust = f", or set trust_code=true to import and call {targets}" if reading.model else ""
        argument = role.key.partition(".")[0]
        raise OwnModelError(
            f"This run has a custom {role.noun}. Pass the model to neuroevo.load in {argument}={trust}.", role
        )
    weights = under("weights", saved.tensors)
    probe = under("probe", saved.tensors)
    try:
        if given is None and reading.hub:
            model = hub.restored(reading.hub, weights)
            transform = None
        elif given is None:
            model, transform = built(ModelSettings(model=reading.model, transform=reading.transform), role)
            fit_weights(model, weights, "the run")
        else:
            model, transform = built(model_settings(given, role), role)
            model = hub.as_in_run(reading.hub, model) if reading.hub else model
        if reading.transformed and transform is None and type(model) is nn.Sequential and len(model) == 2:
            transform, model = model  # they are separated, as each may have its own device and dtype
        frozen = Frozen(model, transform, reading, role, signature.spec)
        if given is None and reading.hub and "scores" not in probe:
            # The run's checksums cover these weights. Another transformers release may reorder them.
            frozen.probe = probe
            keep_certified_feed(frozen)
        else:
            check_probe(frozen, probe, signature.shape)
    except InputError as error:
        raise OwnModelError(str(error), role) from error
    frozen.macs = macs
    return frozen


def cost_of(frozen: Frozen, x: Batch) -> tuple[int, str | None]:
    """Count the model's MACs per sample on the batch `x`. Return them, and a note if they are incomplete."""
    subject = f"The MACs of the {frozen.role.noun}"
    fix = f"State them, per sample, in {frozen.role.key}.macs."
    n_samples = max(frozen.feed.least, 2)
    try:
        counter = counted(frozen, x, n_samples)
    except Exception as error:  # the user's code may raise anything
        raise_if_transient(error)
        cause = one_line(error)
    else:
        missed = listing(sorted(counter.missed), 4) if counter.missed else None
        if macs := counter.macs // n_samples:
            return macs, f"{subject} leave out the work of {missed}. {fix}" if missed else None
        cause = f"there is no formula for {missed}" if missed else "it multiplies no matrices"
    n_weights = max(sum(weight.numel() for weight in frozen.weights()), 1)
    return n_weights, f"{subject} could not be counted ({cause}), so one per weight is assumed. {fix}"
