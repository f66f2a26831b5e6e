"""Checking that all the ranks of a distributed run were given the same settings and data."""

import re
from dataclasses import fields
from importlib.metadata import version
from typing import Any

from neuroevo.cascade.models.vetting import digest_of
from neuroevo.core.errors import InputError
from neuroevo.core.ranks import Ranks
from neuroevo.data.splits import Splits
from neuroevo.pipeline.settings import Settings, recorded
from neuroevo.runs.folder import flattened

# Paths and devices may differ between machines. What is loaded from the paths is compared instead.
LOCAL_KEYS = re.compile(
    r"device|serve\.latency_table|fallback\.(weights|reuse|name)|candidates\.[^.]+\.weights"
)


def check_agreement(splits: Splits, settings: Settings, ranks: Ranks) -> None:
    """Raise an InputError that names the first difference between the ranks, if there is one."""
    if ranks.size == 1:
        return
    named = flattened({field.name: recorded(getattr(settings, field.name)) for field in fields(Settings)})
    own = {
        "the version of neuroevo": version("neuroevo"),
        **{key: value for key, value in named.items() if not LOCAL_KEYS.fullmatch(key)},
        "the kind of device": splits.train.x.device.type,
        "whether the fallback is reused": bool(settings.fallback.reuse),
    }
    first, *others = ranks.gather(lambda: own)
    for rank, other in enumerate(others, 1):
        for key in first | other:
            if first.get(key) != other.get(key):
                raise InputError(
                    f"The ranks differ in {key}: {first.get(key)} on rank 0, and {other.get(key)} on "
                    f"rank {rank}. Start them all alike."
                )
    parts = (splits.train, splits.validation, splits.calibration, splits.test)
    digests = [digest_of(rows.x, rows.y) for rows in parts]
    check_same("data", (splits.task.classes, splits.train.x.shape, digests), ranks)


def check_same(name: str, value: Any, ranks: Ranks) -> None:
    """Raise an InputError unless every rank has the same `value`. `name` says what that value stands for."""
    values = ranks.gather(lambda: value)
    for rank, other in enumerate(values):
        if other != values[0]:
            raise InputError(f"Rank {rank} read other {name} than rank 0. Give every machine the same files.")
