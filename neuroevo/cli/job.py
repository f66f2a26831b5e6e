"""Running one job: from its config to its run folder and printed summary."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from omegaconf import DictConfig, OmegaConf
from rich.console import Console

from neuroevo.cli.config import RunConfig, is_gym, record_of, settings_of, task_of
from neuroevo.cli.control import prepared
from neuroevo.core.checkpoints import Checkpoints
from neuroevo.core.process_group import joined, kept
from neuroevo.core.progress import Progress
from neuroevo.core.ranks import Ranks
from neuroevo.data.task import Task
from neuroevo.pipeline import control, flow
from neuroevo.pipeline.api import lead, lead_run
from neuroevo.runs.folder import new_folder
from neuroevo.runs.storage import REPORT

CERTIFYING_KEYS = ("max_added_error", "max_class_loss", "confidence", "max_stages", "split.calibration")


def run(config: DictConfig, overrides: list[str], arguments: list[str]) -> None:
    """Run the job that `config` describes. Under torchrun, every rank calls this.

    Args:
        overrides: the overrides of this job.
        arguments: the arguments of the whole command, for the message that says how to continue.
    """
    with joined() as ranks:
        if is_gym(config):
            return _control(config, overrides, arguments, ranks)
        settings = settings_of(config)
        settings.torch_device(ranks.local_rank)
        if ranks.leads:
            _lead(config, settings, overrides, arguments, ranks)
        else:
            flow.assist(_task(config, ranks), settings, ranks)


def _control(config: DictConfig, overrides: list[str], arguments: list[str], ranks: Ranks) -> None:
    """Evolve a policy for `task=gym`."""
    setup = prepared(config, overrides)
    work = partial(control.run, setup, ranks=ranks)
    if not ranks.leads:
        work(Progress(), Checkpoints())
        return
    with _folder(config.run_dir, setup.task.name, arguments) as folder:
        lead_run(work, config.logger, folder, record_of(config))


def _task(config: DictConfig, ranks: Ranks) -> Task:
    """Load the task. If it downloads files, the ranks take turns, so that none reads a partial file."""
    keys = ("task.download", "task.dataset.download")
    downloads = any(ranks.gather(lambda: any(OmegaConf.select(config, key) for key in keys)))
    return ranks.in_turn(lambda: task_of(config)) if downloads else task_of(config)


def _lead(
    config: DictConfig, settings: RunConfig, overrides: list[str], arguments: list[str], ranks: Ranks
) -> None:
    """Do the part of rank 0, which alone writes the run folder and prints."""
    progress = Progress(Console(stderr=True))
    if not settings.certified:
        for key in sorted({override.partition("=")[0] for override in overrides} & set(CERTIFYING_KEYS)):
            progress.say(f"Note: {key} has no effect, because this run certifies nothing.")

    with progress.waiting("Reading"):
        task = _task(config, ranks)
    with _folder(settings.run_dir, task.name, arguments) as folder:
        lead(task, settings, ranks, folder, record_of(config))


@contextmanager
def _folder(run_dir: str | None, name: str, arguments: list[str]) -> Iterator[Path]:
    """Yield the run's folder. Afterwards, print where the run is saved, or how to continue it."""
    folder = Path(run_dir or kept("run_dir", str(new_folder(name)))).expanduser()
    try:
        yield folder
    except (KeyboardInterrupt, SystemExit, OSError, MemoryError):
        again = arguments if run_dir else [*arguments, f"run_dir={folder}"]
        if not (folder / REPORT).exists():
            Progress(Console(stderr=True)).say(f"To continue: neuroevo run {shlex.join(again)}")
        raise
    Progress(Console()).say(f"Saved in {folder}")
