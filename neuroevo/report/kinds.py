"""The test figures of a cascade whose answer is not a top class."""

import json
from typing import Any

import numpy as np
import pandas as pd
import torch

from neuroevo.cascade.module import Cascade, predict_batched
from neuroevo.cascade.outputs import MultiLabel
from neuroevo.cascade.outputs.values import Tolerant
from neuroevo.data.rows import Rows

QUANTILES = {"median": 0.5, "99%": 0.99, "largest": 1.0}


def kind_outcomes(cascade: Cascade, test: Rows) -> pd.DataFrame:
    """Return the outcome of each test input. The answers are left out, as they may give away the inputs.

    `differs` says whether the answer differs from the fallback's. Where the kind has them, `distance` is how
    far off it is, and `lost` lists the labels or tags that only the fallback gives.
    """
    spec = cascade.signature.output
    test = test.by_input()
    assert test.scores is not None
    predicted = predict_batched(cascade, test.x)
    answers, scores = getattr(predicted, spec.field), test.scores.cpu()
    columns: dict[str, Any] = {
        "id": test.ids,
        "cluster": np.arange(len(test)) if test.cluster is None else test.cluster,
        "stage": predicted.stage.numpy(),
        "margin": predicted.margin.numpy(),
        "macs": predicted.macs.numpy(),
        "differs": spec.differing(answers, scores).numpy(),
    }
    if isinstance(spec, Tolerant):
        columns["distance"] = spec.distance(answers, spec.decode(scores)).numpy()
    if test.holds is not None and (kept := spec.classes_in(answers)) is not None:
        columns["lost"] = MultiLabel().cells(torch.from_numpy(test.holds.T) & ~kept, cascade.classes)
    return pd.DataFrame(columns)


def by_held_class(cascade: Cascade, test: Rows, outcomes: pd.DataFrame) -> pd.DataFrame:
    """Return a line for each label or tag that the fallback gives, by its number, on how often it is lost."""
    lines = {}
    lost = list(map(json.loads, outcomes.get("lost", ())))
    for number, holds in enumerate(() if test.holds is None else test.holds):
        if len(rows := np.flatnonzero(holds)):
            count = sum(cascade.classes[number] in lost[row] for row in rows)
            deferred = (outcomes["stage"].to_numpy()[rows] == len(cascade.stages)).mean()
            lines[number] = {
                "rows": len(rows),
                "differed": count,
                "differing": count / len(rows),
                "deferred": deferred,
            }
    return pd.DataFrame.from_dict(
        lines, orient="index", columns=["rows", "differed", "differing", "deferred"]
    )


def distance_figures(outcomes: pd.DataFrame) -> dict[str, Any] | None:
    """Return some quantiles of how far the answers are off, if the kind measures that."""
    if "distance" not in outcomes:
        return None
    return {name: float(outcomes["distance"].quantile(share)) for name, share in QUANTILES.items()}
