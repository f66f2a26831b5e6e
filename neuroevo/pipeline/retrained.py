"""Getting the fallback for a recalibration: the run's own, or a retrained one that replaces it."""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from neuroevo.cascade.models import custom, hub
from neuroevo.cascade.models.dense import DenseNetwork
from neuroevo.cascade.models.frozen import Frozen
from neuroevo.cascade.models.reading import Reading
from neuroevo.cascade.models.settings import FALLBACK, FallbackSettings, OwnModelError, model_settings
from neuroevo.cascade.models.weights import load_weights
from neuroevo.cascade.module import Cascade
from neuroevo.core.errors import InputError
from neuroevo.core.targets import build
from neuroevo.data.log import Inputs
from neuroevo.pipeline.purpose import preprocessor_for
from neuroevo.runtimes.model import Saved

Say = Callable[[str], None]
WEIGHTS = {"weights", "weights_key"}  # the settings that load new weights into the same model


def fallback_for(
    cascade: Cascade, saved: Saved, given: Mapping[str, Any], trust_code: bool, x: Inputs, say: Say
) -> tuple[Any, bool]:
    """Return the fallback to certify against, and whether it differs from the run's.

    Args:
        cascade: the run's cascade, perhaps without its fallback.
        saved: what the run stored of its fallback.
        given: the fields of `FallbackSettings` that the user has set.
        trust_code: whether the code that the run folder names may be imported and called.
        x: some rows on which to try the model.
        say: shows a note to the user.
    """
    spec = cascade.signature.spec
    if "name" in given:
        settings = FallbackSettings(kind="hub", **given)
        if preprocessor_for(hub.pretrained(str(given["name"])), spec) != cascade.signature.preprocessor:
            raise InputError(
                f"fallback.name={given['name']} has another tokenizer or transform than the one whose output "
                "the stages read. Fit a new cascade."
            )
        return custom.prepare(settings, cascade.classes, x, (), say, spec=spec), True
    if isinstance(cascade.fallback, DenseNetwork) and "model" not in given:
        return _built_in(cascade.fallback, given, say), bool(given)
    if "reading" not in saved.data:
        return custom.prepare(model_settings(given, FALLBACK), cascade.classes, x, (), say), True
    return _own(cascade, saved, given, trust_code, x, say)


def _built_in(network: DenseNetwork, given: Mapping[str, Any], say: Say) -> DenseNetwork:
    if stray := sorted(given.keys() - WEIGHTS):
        raise InputError(
            f"fallback.{stray[0]} describes your own model, and this run's fallback is built in."
        )
    if "weights" in given:
        network = copy.deepcopy(network)
        path = Path(given["weights"]).expanduser()
        network.trained_on = ""  # its training rows are unknown, so no later run may reuse it
        if note := load_weights(network, path, given.get("weights_key")):
            say(f"Note: {note}")
    return network


def _own(
    cascade: Cascade, saved: Saved, given: Mapping[str, Any], trust_code: bool, x: Inputs, say: Say
) -> tuple[Frozen, bool]:
    """Return a user's fallback. It may have been trained since, so it is compared with the saved one."""
    old = cascade.fallback
    reading = Reading(**saved.data["reading"])
    parts = dict(given)
    if isinstance(old, Frozen) and "model" not in given:
        parts["model"] = copy.deepcopy(old.model) if "weights" in given else old.model
    model, transform = custom.built(model_settings(parts, FALLBACK), FALLBACK, say)
    specs = {name: given.get(name, getattr(reading, name)) for name in ("model", "transform")}
    if reading.transformed and transform is None:
        if "model" in given and type(model) is nn.Sequential and len(model) == 2:  # as `load` takes them
            transform, model = model
            specs = dict.fromkeys(specs)
        elif isinstance(old, Frozen):
            transform = old.transform
        elif trust_code and reading.transform:
            transform = build(reading.transform, "fallback.transform", takes_batch=True)
        else:
            raise InputError("This run's fallback had a transform. Pass it too, in transform=.")
    parts |= {"model": model, "transform": transform, "weights": None}

    same = None
    if given.keys() <= {"model", "transform", *WEIGHTS}:
        with suppress(OwnModelError):
            same = custom.restore(saved, parts, False, cascade.signature)
    inherited = _read_as(reading, cascade.classes)
    if "model" not in given:  # the same code, whose cost the user may have stated
        inherited |= {"macs": saved.data["macs"], "probabilities": reading.probabilities}
    lacking = [name for name, column in zip(cascade.classes, reading.columns, strict=False) if column < 0]
    frozen = same or custom.prepare(
        model_settings(inherited | parts, FALLBACK),
        cascade.classes,
        x,
        lacking,
        say,
        spec=cascade.signature.spec,
    )
    named: Any = {name: spec if isinstance(spec, dict) else None for name, spec in specs.items()}
    recipe = None if "model" in given else reading.hub
    frozen.reading = replace(frozen.reading, **named, hub=recipe, transformed=transform is not None)
    return frozen, same is None


def _read_as(reading: Reading, classes: tuple[str, ...]) -> dict[str, Any]:
    """Return the settings under which a new model's outputs mean what the old model's did."""
    names = dict(zip(reading.columns, classes, strict=False))
    in_order = [names.get(column, f"unused output {column}") for column in range(max(names, default=0) + 1)]
    return {
        "classes": in_order if reading.kind == "classification" else None,
        "output": reading.output,
        "threshold": None if reading.threshold == 0.5 else reading.threshold,
    }
