"""Writing a model's answers to a CSV file, and summarising them for the user."""

import csv
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from neuroevo.cascade.audit import BudgetWarning
from neuroevo.cascade.module import Cascade
from neuroevo.cascade.outputs import Ranking
from neuroevo.core.batches import Batch, n_rows, take, tensors_of
from neuroevo.core.files import as_text, replacing
from neuroevo.serve.inputs import InputBatch

COLUMNS = ("id", "prediction", "stage", "margin")
FALSE_ALARMS = 0.001  # the highest chance of a drift warning for inputs that are like the calibration rows


@dataclass
class Tally:
    """Counts of what happened to the rows of a prediction."""

    by_stage: np.ndarray  # [stages + 1]: the rows that each stage answered, and then the fallback
    unanswered: int = 0
    odd_length: int = 0  # the rows that skipped the stages because of their length or padding
    outside: int = 0  # the other rows that failed the range check, and so skipped the stages
    broken_at: int | None = None  # the first row of the batch in which the audit found the budget exceeded

    @property
    def rows(self) -> int:
        """The number of all rows, with or without an answer."""
        return int(self.by_stage.sum()) + self.unanswered


def write_predictions(cascade: Cascade, batches: Iterable[InputBatch], path: Path) -> Tally:
    """Write the cascade's answer for each row to a CSV file, and return the counts.

    The rows go to a temporary file, which replaces `path` only after the last one.
    """
    output = cascade.signature.output
    names: Any = list(map(as_text, cascade.signature.top_classes)) or cascade.classes
    last = len(cascade.stages)
    tally = Tally(np.zeros(last + 1, dtype=np.int64))
    # An id may be a file name that is not valid UTF-8, so such characters are escaped.
    with (
        warnings.catch_warnings(action="ignore", category=BudgetWarning),  # the tally records it
        replacing(path) as partial,
        partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(COLUMNS)
        for ids, x in batches:
            out = cascade.predict(x)
            if cascade.auditor and cascade.auditor.broken and tally.broken_at is None:
                tally.broken_at = tally.rows
            cells = output.cells(getattr(out, output.field), names)
            answers = [
                cell if answered else "" for cell, answered in zip(cells, out.answered.tolist(), strict=True)
            ]
            columns = (map(as_text, ids), answers, out.stage.tolist(), _cells(out.margin))
            writer.writerows(zip(*columns, strict=True))
            tally.by_stage += np.bincount(out.stage[out.answered].numpy(), minlength=last + 1)
            tally.unanswered += int((~out.answered).sum())
            if isinstance(output, Ranking):  # there, single documents fail the range check
                continue
            deferred = take(x, (out.stage == last).nonzero()[:, 0])
            if (encoding := cascade.signature.encoding) and encoding.source.lags:
                # These rows are gaps in the series, which get a warning of their own.
                deferred = deferred[~deferred.isnan().all(1)]
            rejected = take(deferred, (~cascade.admits(deferred)).nonzero()[:, 0])
            odd_length = _has_odd_length(cascade, rejected)
            tally.odd_length += int(odd_length.sum())
            tally.outside += int((~odd_length).sum())
    return tally


def _has_odd_length(cascade: Cascade, x: Batch) -> Tensor:
    """Return the `[N]` mask of the rows with a length or padding on which the stages were not certified."""
    odd = torch.zeros(n_rows(x), dtype=torch.bool)
    featurizer = cascade.signature.featurizer
    for lengths in featurizer.lengths if featurizer else ():
        odd |= ~lengths.admits(tensors_of(x)).cpu()
    return odd


def _cells(values: Tensor) -> list[str]:
    """Return each value with the fewest digits that give the same number. NaN gives an empty cell."""
    return np.where(values.isnan().numpy(), "", values.numpy().astype(str)).tolist()


def audit_line(counters: Mapping[str, Any]) -> str:
    """Return a sentence that reports an auditor's counters."""
    return (
        f"The fallback checked {counters['audited']:,} of the stages' answers in "
        f"{counters['audit_seconds']:.2f} s, and disagreed with {counters['disagreements']:,}."
    )


def range_warnings(tally: Tally) -> Iterator[str]:
    """Yield a warning for each reason why rows failed the range check."""
    if tally.odd_length:
        yield (
            f"{tally.odd_length:,} of the rows were shorter or longer than those on which the stages were "
            "certified, or padded differently, so no stage answered them."
        )
    if tally.outside:
        yield (
            f"{tally.outside:,} of the rows held values far outside the training range, "
            "or not finite, so no stage answered them. Check their units and scaling."
        )


def drift_warning(tally: Tally, guarantee: Mapping[str, Any] | None) -> str | None:
    """Return a warning if the share of deferred rows differs from calibration by more than chance."""
    deferred = int(tally.by_stage[-1])
    rows = int(tally.by_stage.sum())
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
    """Return the one-sided p-value of Fisher's exact test, for `count / rows` against the other share.

    A normal approximation would raise false alarms on a few rows. scipy.stats is not used, because it takes
    longer to import than most predictions take to run.
    """
    total = count + other_count
    possible = torch.arange(max(0, total - other_rows), min(total, rows) + 1, dtype=torch.float64)
    cells = torch.stack([possible, rows - possible, total - possible, other_rows - total + possible])
    chance = (-(cells + 1).lgamma().sum(0)).softmax(0)
    return float(min(chance[possible <= count].sum(), chance[possible >= count].sum()))
