"""A run's history, as a CSV file and as TensorBoard's events."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

CSV, EVENTS = "history.csv", "tensorboard/events.out.tfevents.neuroevo"


def history_files(history: Sequence[Mapping[str, Any]], logger: str) -> dict[str, bytes]:
    """The CSV is always among them, as TensorBoard holds only the numbers."""
    writer = csv.DictWriter(text := io.StringIO(), sorted({"part", "step"}.union(*history)))
    writer.writeheader()
    writer.writerows(history)
    return {CSV: text.getvalue().encode()} | ({EVENTS: _events(history)} if logger == "tensorboard" else {})


def _events(history: Sequence[Mapping[str, Any]]) -> bytes:
    from torch.utils.tensorboard import SummaryWriter  # it needs the extra

    # The writer takes only a folder, and the file must reach the run folder whole, like all its others.
    with TemporaryDirectory() as scratch:
        with SummaryWriter(scratch) as writer:
            for row in history:
                for name, value in row.items():
                    if name != "step" and isinstance(value, int | float):
                        writer.add_scalar(f"{row['part']}/{name}", value, row["step"])
        return next(Path(scratch).iterdir()).read_bytes()
