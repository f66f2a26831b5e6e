"""Writing a run's history to history.csv and to TensorBoard.

The files grow while the run goes on, and are written again as a whole at its end. A record is a dict of
figures with a `step` and a `part`, which names the search or the training that it belongs to.
"""

import csv
import io
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from neuroevo.core.errors import InputError, check_choice
from neuroevo.core.files import write_whole

CSV = "history.csv"
EVENTS = "tensorboard/events.out.tfevents.neuroevo"
Records = Sequence[Mapping[str, Any]]


def check_logger(logger: str) -> None:
    """Raise an InputError if the setting `logger` is unknown, or its package is not installed."""
    check_choice("logger", logger, ("csv", "tensorboard"))
    if logger == "tensorboard" and not (find_spec("tensorboard") or find_spec("tensorboardX")):
        raise InputError("logger=tensorboard needs TensorBoard. Install it: pip install tensorboard.")


def history_files(history: Records, logger: str) -> dict[str, bytes]:
    """Return the history's files by name. The CSV is always written, as TensorBoard drops text."""
    files = {CSV: _csv(history, _columns(history), first=True)}
    return files | ({EVENTS: _events(history, first=True)} if logger == "tensorboard" else {})


class HistoryLog:
    """Appends new records to the history's files during a run.

    Its first write replaces the files. A continued run passes its restored records again, so none appears
    twice.
    """

    def __init__(self, folder: Path, logger: str) -> None:
        self._folder = folder
        self._logger = logger
        self._rows: list[Mapping[str, Any]] = []
        self._columns: list[str] = []
        self._written = Counter[str]()

    def __call__(self, rows: Records) -> None:
        """Write the records that are new among `rows`, which are all records of one part so far."""
        if not rows or not (new := rows[self._written[part := rows[0]["part"]] :]):
            return
        first = not self._rows
        columns = _columns([dict.fromkeys(self._columns), *new])
        self._rows += new
        self._written[part] = len(rows)
        if columns == self._columns:
            with (self._folder / CSV).open("ab") as file:
                file.write(_csv(new, columns, first=False))
        else:
            write_whole(self._folder / CSV, _csv(self._rows, columns, first=True))
            self._columns = columns
        if self._logger == "tensorboard":
            (self._folder / EVENTS).parent.mkdir(exist_ok=True)
            # The file is not replaced by a new one, because TensorBoard keeps it open.
            with (self._folder / EVENTS).open("wb" if first else "ab") as file:
                file.write(_events(new, first))


def _columns(rows: Records) -> list[str]:
    return sorted({"part", "step"}.union(*rows))


def _csv(rows: Records, columns: list[str], first: bool) -> bytes:
    writer = csv.DictWriter(text := io.StringIO(), columns)
    if first:
        writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def _events(rows: Records, first: bool) -> bytes:
    # Imported here, because TensorBoard is optional.
    from tensorboard.compat.proto.event_pb2 import Event  # type: ignore[import-untyped]
    from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]
    from torch.utils.tensorboard.summary import scalar

    writer = RecordWriter(content := io.BytesIO())
    now = time.time()
    if first:
        writer.write(Event(wall_time=now, file_version="brain.Event:2").SerializeToString())
    for row in rows:
        for name, value in row.items():
            if name != "step" and isinstance(value, int | float):
                summary = scalar(f"{row['part']}/{name}", value)
                writer.write(Event(wall_time=now, step=row["step"], summary=summary).SerializeToString())
    return content.getvalue()
