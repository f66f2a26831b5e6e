"""Checking every job of a sweep before the first one trains."""

from neuroevo.cli.config import record_of, settings_of, task_of
from neuroevo.cli.sweep.plan import ConfiguredJob, Sweep
from neuroevo.core.errors import InputError
from neuroevo.data.splits import Splitter
from neuroevo.pipeline.checks import check as check_run
from neuroevo.pipeline.context import Context
from neuroevo.runs.folder import differences
from neuroevo.runs.sweep_folder import SWEEP_RECORD


def check(plan: Sweep, here: bool) -> None:
    """`here` says that the jobs run on this machine; a login node lacks the cards that they will have."""
    root = plan.root
    if not (root / SWEEP_RECORD).exists() and root.exists() and any(root.iterdir()):
        raise InputError(f"{root} holds other files than a sweep's. Set run_dir to a new or empty folder.")
    for job in plan.jobs:
        settings = settings_of(config := job.config())
        if here and not job.finished:
            settings.torch_device()
        if job.begun and (changed := differences(job.folder, record_of(config))):
            kind = "a finished" if job.finished else "an unfinished"
            raise InputError(f"{job.folder} holds {kind} run in which {changed[0]}. Set another run_dir.")
    if (root / str(len(plan.jobs))).exists():
        raise InputError(
            f"{root} holds more jobs than these {len(plan.jobs)}, and its table would lose them. "
            "Repeat all its values, or set another run_dir."
        )
    _check_data(plan.pending)


def _check_data(jobs: list[ConfiguredJob]) -> None:
    """What a run refuses before it trains. Each task is read once, and all seeds count as one job."""
    by_task: dict[str, dict[str, ConfiguredJob]] = {}
    for job in jobs:
        record = record_of(job.config()) | {"seed": None, "run_dir": None}
        by_task.setdefault(repr(record["task"]), {}).setdefault(repr(record), job)
    for alike in by_task.values():
        task = task_of(next(iter(alike.values())).config())
        for job in alike.values():
            settings = settings_of(job.config())
            try:
                check_run(Context(Splitter(task, settings.split).whole(settings.certified), settings))
            except InputError as error:
                raise InputError(f"{job.title}: {error}") from None
