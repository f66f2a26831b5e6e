"""A user's own trained network as the fallback."""

import math
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import Tensor, nn

from neuroevo.cascade.models.building import build_model, build_transform
from neuroevo.cascade.models.frozen import Frozen, Reading
from neuroevo.cascade.models.probe import check_probe, make_probe
from neuroevo.cascade.models.settings import FallbackSettings
from neuroevo.cascade.models.weights import fit_weights, load_weights
from neuroevo.core.errors import InputError, one_line
from neuroevo.data.tables.names import listing
from neuroevo.nets.macs import counted

TRIED_ROWS = 64
SUM_TOLERANCE = 0.02  # of probabilities that were rounded to bfloat16 or int8


class NeedsModelError(InputError):
    """A run with a custom fallback was loaded without it."""


def prepare(
    settings: FallbackSettings,
    classes: Sequence[str],
    x: Tensor,
    empty: Collection[str] = (),
    say: Callable[[str], None] = lambda note: None,
) -> Frozen:
    """Build the model, and find from its outputs on the rows `x` how to read them.

    The model need not have an output for the `empty` classes, of which the task has no rows.
    """
    model, transform = build_model(settings.model), build_transform(settings.transform)
    path = settings.weights and Path(settings.weights).expanduser()
    if path and (note := load_weights(model, path, settings.weights_key)):
        say(f"Note: {note}")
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
    )
    frozen, rows = Frozen(model, transform, reading), x[:: -(-len(x) // TRIED_ROWS)]
    if not specs[0] or x.is_cpu:
        outputs = frozen.adapt(rows)
    else:  # a model that was built here goes to the run's device, if it can run there
        try:
            outputs = frozen.to(x.device).adapt(rows)
        except InputError:
            outputs = frozen.cpu().adapt(rows)
    if settings.threshold is not None and outputs.shape[1] > 1:
        raise InputError(
            f"fallback.threshold is for a model with one output; this one has {outputs.shape[1]}."
        )
    in_range = bool(((outputs >= 0) & (outputs <= 1)).all())
    sum_to_one = outputs.shape[1] == 1 or bool(((outputs.sum(1) - 1).abs() < SUM_TOLERANCE).all())
    frozen.reading = replace(
        reading,
        columns=_columns(settings.classes, classes, empty, outputs.shape[1]),
        probabilities=in_range and sum_to_one if settings.probabilities is None else settings.probabilities,
        feed=list(frozen.feed),
    )
    frozen.probe = make_probe(frozen, x)
    return frozen


def _columns(
    given: Sequence[object] | None, classes: Sequence[str], empty: Collection[str], n_outputs: int
) -> list[int]:
    needed, width = [name for name in classes if name not in empty], max(n_outputs, 2)
    names = list(map(str, given if given is not None else needed if len(needed) == width else classes))
    if len(names) != width:
        raise InputError(
            f"The fallback has {n_outputs} outputs for {len(names)} classes. "
            "List the class of each output, in order, in fallback.classes."
        )
    if len(set(names)) < len(names):
        raise InputError("fallback.classes names a class twice. Give each output its own.")
    if missing := [name for name in needed if name not in names]:
        raise InputError(
            f"fallback.classes lacks {missing[0]!r}; the task's classes are {listing(classes, 12)}."
        )
    return [names.index(name) if name in names else -1 for name in classes]


def restore(
    reading: Reading,
    model: nn.Module | None,
    trust_code: bool,
    weights: dict[str, Tensor],
    probe: dict[str, Tensor],
    shape: tuple[int, ...],
) -> Frozen:
    """A saved run's fallback: the caller's `model`, or the one that `reading` names if that is trusted."""
    transform = None
    if model is None:
        if not (reading.model and trust_code):
            targets = " and ".join(
                re.findall(r"'_target_': '([^']*)'", str([reading.model, reading.transform]))
            )
            trust = f", or set trust_code=true to import and call {targets}" if reading.model else ""
            raise NeedsModelError(f"This run has a custom fallback. Pass the model to neuroevo.load{trust}.")
        model, transform = build_model(reading.model), build_transform(reading.transform)
        fit_weights(model, weights, "the run")
    elif reading.transformed and type(model) is nn.Sequential and len(model) == 2:
        transform, model = model  # apart, as each may have its own device and dtype
    check_probe(frozen := Frozen(model, transform, reading), probe, shape)
    return frozen


def cost_of(module: nn.Module, x: Tensor) -> tuple[int, str | None]:
    """MACs per sample, and a note if they are in doubt."""
    rows = max(module.feed.least, 2) if isinstance(module, Frozen) else 2
    try:
        macs, missed = counted(module, x, rows)
        cause = f"there is no formula for {listing(missed, 4)}" if missed else "it multiplies no matrices"
    except Exception as error:  # the user's code may raise anything
        macs, missed, cause = 0, [], one_line(error)
    fix = "State them, per sample, in fallback.macs."
    if not macs:
        macs = max(sum(one.numel() for one in module.weights()) if isinstance(module, Frozen) else 0, 1)
        return (
            macs,
            f"The fallback's MACs could not be counted ({cause}), so one per weight is assumed. {fix}",
        )
    return macs, f"The fallback's MACs leave out the work of {listing(missed, 4)}. {fix}" if missed else None


def check_scores(scores: Tensor, labels: Tensor) -> None:
    if broken := int((~scores.isfinite().all(1)).sum()):
        raise InputError(
            f"The fallback gives NaN or infinite scores on {broken:,} validation rows. "
            "Check fallback.weights and fallback.transform."
        )
    if verdict := chance_verdict(scores, labels):
        raise InputError(
            f"{verdict} Check fallback.weights, fallback.transform and the order in fallback.classes."
        )


def chance_verdict(scores: Tensor, labels: Tensor) -> str | None:
    """By mean recall, on which any guess scores 1 / classes, however uneven they are."""
    truth, counts = labels.cpu().numpy(), labels.bincount().cpu().numpy()
    recalls = np.bincount(truth, scores.argmax(1).cpu().numpy() == truth)[counts > 0] / counts[counts > 0]
    chance = 1 / len(recalls)
    doubt = math.sqrt(chance * (1 - chance) * np.sum(1 / counts[counts > 0])) / len(recalls)
    if len(recalls) == 1 or recalls.mean() > chance + 2 * doubt:
        return None
    return (
        "The fallback is no better than chance on the validation rows "
        f"(mean recall {recalls.mean():.1%}, chance {chance:.1%})."
    )


def order_note(scores: Tensor, labels: Tensor, classes: Sequence[str]) -> str | None:
    """Two swapped classes out of ten leave a model far above chance, so the best order is looked for."""
    from scipy.optimize import linear_sum_assignment  # slow to import, and loading a model needs none of it

    predicted, truth = scores.argmax(1).cpu().numpy(), labels.cpu().numpy()
    confusion = np.zeros((len(classes), len(classes)))
    np.add.at(confusion, (predicted, truth), 1)
    _, meant = linear_sum_assignment(confusion + np.eye(len(classes)) / 2, maximize=True)
    before, after = predicted == truth, meant[predicted] == truth
    # A sign test at three standard deviations, as the order was picked on these same rows.
    if after.sum() - before.sum() <= 3 * math.sqrt((after != before).sum()):
        return None
    moves = [f"{classes[now]!r} as {classes[then]!r}" for now, then in enumerate(meant) if now != then]
    return (
        f"The fallback would be {after.mean():.2%} right, not {before.mean():.2%}, if its outputs were read "
        f"in another order ({listing(moves, 4)}). List the class of each output in fallback.classes."
    )
