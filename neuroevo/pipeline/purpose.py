"""Telling the readers of the data what the rows will be used for, and what the fallback's outputs mean."""

from dataclasses import asdict
from functools import partial
from typing import Any

from neuroevo.cascade.models import hub
from neuroevo.cascade.models.hub_check import check_against_library
from neuroevo.cascade.outputs import OutputSpec, Ranking
from neuroevo.cascade.outputs.choosing import spec_for
from neuroevo.core.errors import InputError
from neuroevo.data.preprocessors import Preprocessor, QueryTokenizer, Tokenizer
from neuroevo.data.task import CLASS_KINDS, OTHER_KINDS, Purpose, check_kind
from neuroevo.evolve.objectives import ObjectiveSettings
from neuroevo.pipeline.settings import Settings
from neuroevo.runtimes.functions import Estimator, as_module


def purpose_of(settings: Settings, kind: Any = None, tolerance: Any = None, top_k: Any = None) -> Purpose:
    """Return how to read the rows, given the user's `task.kind`, `task.tolerance` and `task.top_k`.

    A hub model is loaded now, so that one which cannot work is refused before any row is read.
    """
    fallback = settings.fallback
    if not fallback.is_own:
        if tolerance is not None or top_k is not None or not isinstance(kind, str | None):
            raise InputError("That kind of output describes a trained model of your own, and none was given.")
        return Purpose(stated_kind=kind)
    if isinstance(kind, str) and kind not in OTHER_KINDS:
        check_kind(kind)
    model = hub.pretrained(fallback.name) if fallback.name else None
    if model:
        _check_suits(kind, model, str(fallback.name))
    shown = model or (own if isinstance(own := as_module(fallback.model), Estimator) else None)
    if kind is None and shown and shown.kind not in CLASS_KINDS:
        kind = shown.kind
    spec = spec_for(kind, tolerance, top_k)
    if spec:
        _check_settings(spec, settings)
    purpose = Purpose(True, bool(settings.max_disagreement), stated_kind=None if spec else kind, spec=spec)
    if not model:
        return purpose
    return purpose._replace(
        preprocessor=preprocessor_for(model, spec),
        classes=tuple(
            map(str, fallback.classes or (model.classes if len(model.classes) > 1 else ("0", "1")))
        ),
        check=partial(check_against_library, str(fallback.name)),
    )


def preprocessor_for(model: hub.Pretrained, spec: OutputSpec | None) -> Preprocessor:
    """Return what turns one input into the tensors of a hub model with this kind of output."""
    if not isinstance(spec, Ranking):
        return model.preprocessor
    if not isinstance(model.preprocessor, Tokenizer):
        raise InputError("A hub model in a ranking must read texts, and this one reads images.")
    return QueryTokenizer(**asdict(model.preprocessor))


def _check_suits(kind: Any, model: hub.Pretrained, name: str) -> None:
    is_named = isinstance(kind, str)
    wrong_shape = kind is not None and (kind == "tagging") != (model.kind == "tagging")
    if wrong_shape or (is_named and model.kind == "embedding" and kind not in ("embedding", "regression")):
        found = f"of the kind {model.kind}" if model.kind else "one score"
        raise InputError(
            f"The outputs of {name} are {found}, so the kind {kind} does not suit it. Remove it."
        )


def _check_settings(spec: OutputSpec, settings: Settings) -> None:
    if not settings.max_disagreement:
        raise InputError(
            f"The kind {spec.kind} is certified against the model's own answers, and not against labels. "
            "Set max_disagreement, such as 0.01."
        )
    for_classes = {
        "rivals=true": settings.rivals,
        "The objective setting": settings.objective != ObjectiveSettings(),
        "fallback.classes": settings.fallback.classes and spec.kind not in ("multilabel", "tagging"),
    }
    if stray := [name for name, is_set in for_classes.items() if is_set]:
        raise InputError(f"{stray[0]} does not apply to the kind {spec.kind}. Remove it.")
