"""Rows that stand in more than one part, and so make a model look better on them than on new data."""

import math
from collections import Counter

from torch import Tensor

from neuroevo.data.splits import Parts, Splits

_CHUNK_VALUES = 1 << 22


def count_duplicates(splits: Splits) -> dict[str, int]:
    """For validation, calibration and test: the rows whose input equals one in a part listed before it."""
    seen = set(_fingerprints(splits.train.x))
    counts = {}
    for name in Parts._fields[1:]:
        own = _fingerprints(getattr(splits, name).x)
        counts[name] = sum(row in seen for row in own)
        seen.update(own)
    return counts


def duplicates_note(splits: Splits) -> str | None:
    found = [
        f"{count:,} of {len(getattr(splits, name)):,} {name} rows"
        for name, count in count_duplicates(splits).items()
        if count
    ]
    if not found:
        return None
    return (
        f"Duplicates across the splits: {', '.join(found)} have the inputs of a row in an earlier part. "
        "If they are copies, remove them, or the scores will be too good."
    )


def copied_share(splits: Splits) -> float:
    """The share of validation and calibration rows that equal a training row, beyond what chance explains.

    Where inputs take few values, a new row has a twin in training as often as a training row has one.
    Oversampling gives training rows twins too, so chance is also bounded by how often held-out rows collide.
    """
    train = Counter(_fingerprints(splits.train.x))
    held = _fingerprints(splits.validation.x) + _fingerprints(splits.calibration.x)
    by_chance = sum(count for count in train.values() if count > 1) / train.total()
    pairs = sum(math.comb(count, 2) for count in Counter(held).values())
    collision = (pairs + 1) / max(math.comb(len(held), 2), 1)
    by_chance = min(by_chance, 1 - math.exp(-collision * train.total()))
    return sum(row in train for row in held) / len(held) - by_chance


def _fingerprints(x: Tensor) -> list[int]:
    flat = x.flatten(1)
    # Adding zero gives -0.0 the bytes of 0.0.
    chunks = ((chunk + 0.0).cpu().numpy() for chunk in flat.split(max(1, _CHUNK_VALUES // flat.shape[1])))
    return [hash(row.tobytes()) for chunk in chunks for row in chunk]
