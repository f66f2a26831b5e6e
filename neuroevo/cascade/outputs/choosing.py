"""Making the `OutputSpec` that a user asks for, and saving it with a run."""

import json
import math
from contextlib import suppress
from dataclasses import asdict, is_dataclass
from numbers import Integral
from typing import Any

from neuroevo.cascade.models.settings import OwnModelError
from neuroevo.cascade.outputs import Embedding, MultiLabel, OutputSpec, Ranking, Regression, Tagging
from neuroevo.core.errors import InputError
from neuroevo.core.targets import build

BUILT_IN: dict[str, Any] = {spec.kind: spec for spec in (MultiLabel, Tagging, Regression, Embedding, Ranking)}
EMBEDDING_TOLERANCE = 0.01
MAX_TOP_K = 10_000


def spec_for(kind: Any, tolerance: Any = None, top_k: Any = None) -> OutputSpec | None:
    """Return the spec of a fallback's outputs, or None if its answer is its top class.

    `kind` is the name of a kind, an `OutputSpec`, or the `{_target_, arguments}` that make one.
    """
    if tolerance is not None and kind not in ("regression", "embedding"):
        raise InputError(f"{_setting('tolerance')} needs the kind regression or embedding. Set task.kind.")
    if top_k is not None and kind != "ranking":
        raise InputError(f"{_setting('top_k')} needs the kind ranking. Set task.kind.")
    if kind == "ranking":
        if not isinstance(top_k, Integral) or isinstance(top_k, bool) or not 1 <= int(top_k) <= MAX_TOP_K:
            raise InputError(
                f"A ranking needs {_setting('top_k')}: how many of the best documents you use, from 1 to "
                f"{MAX_TOP_K:,}."
            )
        return Ranking(int(top_k))
    if kind == "regression":
        return Regression(_checked(tolerance, math.inf, "how far off a value may be, in its own units"))
    if kind == "embedding":
        tolerance = EMBEDDING_TOLERANCE if tolerance is None else tolerance
        return Embedding(_checked(tolerance, 2, "the cosine distance that is allowed, below 2"))
    if kind is None or isinstance(kind, str):
        return BUILT_IN[kind]() if kind in BUILT_IN else None
    if not isinstance(spec := build(kind, "task.kind"), OutputSpec):
        found = f"the class {spec.__name__} itself" if isinstance(spec, type) else type(spec).__name__
        raise InputError(f"{_setting('kind')} is a name, or an object of a neuroevo.OutputSpec, not {found}.")
    return spec


def _setting(name: str) -> str:
    return f"task.{name} ({name}= in Python)"


def _checked(tolerance: Any, limit: float, meaning: str) -> float:
    with suppress(TypeError):
        if not isinstance(tolerance, bool) and 0 < tolerance < limit:
            return float(tolerance)
    raise InputError(f"This kind needs {_setting('tolerance')}, a number above 0: {meaning}.")


def to_json(spec: OutputSpec) -> dict[str, Any]:
    """Return what a run folder stores of a spec. Its `settings` are None unless they are plain data."""
    kind = type(spec)
    settings = None
    with suppress(TypeError, ValueError):
        own = asdict(spec) if is_dataclass(spec) else vars(spec)
        settings = json.loads(json.dumps({key: own[key] for key in own if key not in ("n_scores", "field")}))
    name = spec.kind if kind in BUILT_IN.values() else f"{kind.__module__}:{kind.__qualname__}"
    return {"kind": name, "settings": settings, "n_scores": spec.n_scores}


def from_json(data: dict[str, Any], given: Any = None, trust_code: bool = False) -> OutputSpec:
    """Rebuild the spec that `to_json` described. One of the user's own is `given`, or needs `trust_code`."""
    name, settings = data["kind"], data["settings"]
    own_name = name.rpartition(":")[2]
    if name in BUILT_IN:
        spec = BUILT_IN[name](**settings)
    elif given is not None:
        found = to_json(spec := given) if isinstance(given, OutputSpec) else {"kind": ""}
        if found["kind"].rpartition(":")[2] != own_name or found["settings"] != settings:
            raise OwnModelError(f"This run was certified for {own_name} with {settings}. Pass that in kind=.")
    elif trust_code and settings is not None:
        try:
            spec = build({"_target_": name, **settings}, "task.kind")
        except InputError as error:
            raise OwnModelError(f"{error} Pass the run's {own_name} to neuroevo.load in kind=.") from error
    else:
        trust = f", or set trust_code=true to import and call {name}" if settings is not None else ""
        raise OwnModelError(
            f"This run has its own kind, {own_name}. Pass it to neuroevo.load in kind={trust}."
        )
    return spec.sized(int(data["n_scores"]))
