"""The pipeline from Python, without Hydra."""

from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any

from rich.console import Console
from torch import Tensor, nn
from torch.utils.data import Dataset

from neuroevo import pipeline
from neuroevo.baselines.settings import FallbackSettings
from neuroevo.cascade.module import Cascade
from neuroevo.data.datasets import task_from_datasets
from neuroevo.errors import InputError
from neuroevo.progress import Progress
from neuroevo.runs import summary
from neuroevo.runs.folder import claimed, write_run
from neuroevo.settings import Settings


def fit_cascade(
    train_set: Dataset,
    held_out: Dataset | None = None,
    fallback: nn.Module | None = None,
    max_added_error: float | None = None,
    *,
    transform: Callable[[Tensor], Tensor] | None = None,
    classes: Sequence[Any] | None = None,
    threshold: float | None = None,
    settings: Settings | None = None,
    run_dir: str | Path | None = None,
    verbose: bool = True,
) -> Cascade:
    """Evolve stages in front of `fallback` or, without one, in front of a built-in network trained here.

    Args:
        held_out: rows that `fallback` never trained on; validation, calibration and test all come from them.
        max_added_error: 0.005 unless `settings` has another.
        transform, classes, threshold: how to feed and read `fallback`, as in `FallbackSettings`.
        settings: everything else that `neuroevo run` can set.
        run_dir: where to save the run, which the same call continues if it is interrupted.

    Returns:
        The cascade. Its `report` holds the guarantee and the test figures.
    """
    settings = settings or Settings()
    if max_added_error is not None:
        settings = replace(settings, max_added_error=max_added_error)
    given = {"transform": transform, "classes": classes and list(classes), "threshold": threshold}
    given = {name: value for name, value in given.items() if value is not None}
    if fallback is not None:
        custom = settings.fallback if settings.fallback.kind == "custom" else FallbackSettings(kind="custom")
        settings = replace(settings, fallback=replace(custom, model=fallback, **given))  # type: ignore[arg-type]
    elif given:
        raise InputError(f"{next(iter(given))} describes your own fallback, and none was passed.")

    task, progress = (
        task_from_datasets(train_set, held_out=held_out),
        Progress(Console(stderr=True, quiet=not verbose)),
    )
    if run_dir is None:
        result = pipeline.run(task, settings, progress)
    else:
        with claimed(folder := Path(run_dir).expanduser(), _record(settings)) as checkpoints:
            write_run(folder, result := pipeline.run(task, settings, progress, checkpoints))
    summary.show(result.report, Console(quiet=not verbose))
    return result.cascade


def _record(value: Any) -> Any:
    """Settings as plain data, in which any other object is known by its type."""
    if is_dataclass(value):
        return {field.name: _record(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, dict):
        return {str(key): _record(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_record(item) for item in value]
    return value if type(value) in (str, int, float, bool, type(None)) else type(value).__name__
