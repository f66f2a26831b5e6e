"""history.csv and the TensorBoard events, which grow as the run goes and are written whole at its end."""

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

CSV, EVENTS = "history.csv", "tensorboard/events.out.tfevents.neuroevo"
Records = Sequence[Mapping[str, Any]]


def check_logger(logger: str) -> None:
    check_choice("logger", logger, ("csv", "tensorboard"))
    if logger == "tensorboard" and not (find_spec("tensorboard") or find_spec("tensorboardX")):
        raise InputError("logger=tensorboard needs TensorBoard. Install it: pip install tensorboard.")


def history_files(history: Records, logger: str) -> dict[str, bytes]:
    """The CSV is always among them, as TensorBoard holds only the numbers."""
    files = {CSV: _csv(history, _columns(history), first=True)}
    return files | ({EVENTS: _events(history, first=True)} if logger == "tensorboard" else {})


class HistoryLog:
    """It begins its files anew, from the rows that a continued run has restored, so none is doubled."""

    def __init__(self, folder: Path, logger: str) -> None:
        self._folder, self._logger = folder, logger
        self._rows: list[Mapping[str, Any]] = []
        self._columns: list[str] = []
        self._written = Counter[str]()

    def __call__(self, rows: Records) -> None:
        """`rows` are all that one part has so far."""
        if not rows or not (new := rows[self._written[part := rows[0]["part"]] :]):
            return
        first, columns = not self._rows, _columns([dict.fromkeys(self._columns), *new])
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
            # In place, as TensorBoard keeps the file open.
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
    # They need the extra.
    from tensorboard.compat.proto.event_pb2 import Event  # type: ignore[import-untyped]
    from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]
    from torch.utils.tensorboard.summary import scalar

    writer, now = RecordWriter(content := io.BytesIO()), time.time()
    if first:
        writer.write(Event(wall_time=now, file_version="brain.Event:2").SerializeToString())
    for row in rows:
        for name, value in row.items():
            if name != "step" and isinstance(value, int | float):
                summary = scalar(f"{row['part']}/{name}", value)
                writer.write(Event(wall_time=now, step=row["step"], summary=summary).SerializeToString())
    return content.getvalue()
