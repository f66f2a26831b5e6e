"""A model's answers as a CSV file, and what is worth saying about them."""

import csv
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from neuroevo.cascade.audit import BudgetWarning
from neuroevo.cascade.module import Cascade
from neuroevo.core.batches import take
from neuroevo.core.files import as_text, replacing
from neuroevo.serve.inputs import InputBatch

COLUMNS = ("id", "prediction", "stage", "margin")
FALSE_ALARMS = 0.001  # at most this share of inputs drawn like the calibration rows get the warning


@dataclass
class Tally:
    by_stage: np.ndarray  # [stages + 1]: the rows that each stage answered, and then the fallback
    unanswered: int = 0
    outside: int = 0  # rows that the guard kept from the stages
    broken_at: int | None = None  # the first row of the batch in which an audit showed the budget broken

    @property
    def rows(self) -> int:
        return int(self.by_stage.sum()) + self.unanswered


def write_predictions(cascade: Cascade, batches: Iterable[InputBatch], path: Path) -> Tally:
    """Rows are written as they come, beside `path`, which changes only once all are done."""
    names, last = [*map(as_text, cascade.classes), ""], len(cascade.stages)
    tally = Tally(np.zeros(last + 1, dtype=np.int64))
    # A file's name need not be valid UTF-8.
    with (
        warnings.catch_warnings(action="ignore", category=BudgetWarning),  # the tally tells of it
        replacing(path) as partial,
        partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(COLUMNS)
        for ids, x in batches:
            out = cascade.predict(x)
            if cascade.auditor and cascade.auditor.broken and tally.broken_at is None:
                tally.broken_at = tally.rows
            answers = [names[label] for label in out.label.tolist()] if cascade.classes else _cells(out.value)
            writer.writerows(
                zip(map(as_text, ids), answers, out.stage.tolist(), _cells(out.margin), strict=True)
            )
            tally.by_stage += np.bincount(out.stage[out.answered].numpy(), minlength=last + 1)
            tally.unanswered += int((~out.answered).sum())
            left = take(x, (out.stage == last).nonzero()[:, 0])
            if (encoding := cascade.signature.encoding) and encoding.source.lags:
                left = left[~left.isnan().all(1)]  # the series' own gaps, for which the reader names a cause
            tally.outside += int((~cascade.admits(left)).sum())
    return tally


def _cells(values: Tensor) -> list[str]:
    """The shortest digits that give the same number, and an empty cell for NaN."""
    return np.where(values.isnan().numpy(), "", values.numpy().astype(str)).tolist()


def audit_line(counters: Mapping[str, Any]) -> str:
    return (
        f"The fallback checked {counters['audited']:,} of the stages' answers in "
        f"{counters['audit_seconds']:.2f} s, and disagreed with {counters['disagreements']:,}."
    )


def departure(tally: Tally, guarantee: Mapping[str, Any] | None) -> str | None:
    """A warning if the share deferred differs from calibration's by more than sampling explains."""
    deferred, rows = int(tally.by_stage[-1]), int(tally.by_stage.sum())
    if not rows or not guarantee or (share := guarantee["deferred_share"]) is None:
        return None
    samples = guarantee["calibration_samples"]
    if smaller_tail(deferred, rows, round(share * samples), samples) > FALSE_ALARMS / 2:
        return None
    return (
        f"{deferred / rows:.1%} of these rows went to the fallback, against {share:.1%} of the calibration "
        "rows. They seem to come from another distribution, on which the error guarantee does not hold."
    )


def smaller_tail(count: int, rows: int, other_count: int, other_rows: int) -> float:
    """Fisher's exact test of two shares, in the direction observed.

    Both shares are estimates, and a normal approximation would raise false alarms on a few rows.
    It is written out because scipy.stats takes longer to import than most predictions take to run.
    """
    total = count + other_count
    here = torch.arange(max(0, total - other_rows), min(total, rows) + 1, dtype=torch.float64)
    cells = torch.stack([here, rows - here, total - here, other_rows - total + here])
    chance = (-(cells + 1).lgamma().sum(0)).softmax(0)
    return float(min(chance[here <= count].sum(), chance[here >= count].sum()))
