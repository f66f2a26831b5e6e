"""A run's history, through Lightning's loggers.

They write into a scratch folder, so that the files reach the run folder whole, like all its others.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

CSV, EVENTS = "history.csv", "tensorboard/events.out.tfevents.neuroevo"


def history_files(history: Sequence[Mapping[str, Any]], logger: str) -> dict[str, bytes]:
    """The CSV is always among them, as TensorBoard holds only the numbers."""
    from lightning_fabric.loggers import CSVLogger, TensorBoardLogger  # slow to import

    with TemporaryDirectory() as scratch, _as_first_rank():
        table = CSVLogger(scratch, name="", version="csv", flush_logs_every_n_steps=2**31)
        for row in history:
            table.log_metrics(dict(row), row["step"])
        table.finalize("success")
        files = {CSV: Path(table.log_dir, "metrics.csv").read_bytes()}
        if logger == "tensorboard":
            board = TensorBoardLogger(scratch, name="", version="board")
            for row in history:
                numbers = {name: value for name, value in row.items() if isinstance(value, int | float)}
                step = numbers.pop("step")
                board.log_metrics({f"{row['part']}/{name}": numbers[name] for name in numbers}, int(step))
            board.finalize("success")
            files[EVENTS] = next(Path(board.log_dir).glob("*tfevents*")).read_bytes()
    return files


@contextmanager
def _as_first_rank() -> Iterator[None]:
    """Lightning's loggers drop everything in a process that Slurm gave a rank above 0, even a lone run."""
    from lightning_fabric.utilities.rank_zero import rank_zero_only

    gate: Any = rank_zero_only
    rank, gate.rank = gate.rank, 0
    try:
        yield
    finally:
        gate.rank = rank
