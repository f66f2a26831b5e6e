"""Checking every job of a sweep before the first one trains."""

from omegaconf import OmegaConf

from neuroevo.cli.config import record_of, settings_of, task_of
from neuroevo.cli.sweep.plan import Plan
from neuroevo.errors import InputError
from neuroevo.runs.folder import differences
from neuroevo.runs.sweep_folder import SWEEP_RECORD


def check(plan: Plan, here: bool) -> None:
    """`here` says that the jobs run on this machine; a login node lacks the cards that they will have."""
    root = plan.root
    if not (root / SWEEP_RECORD).exists() and root.exists() and any(root.iterdir()):
        raise InputError(f"{root} holds other files than a sweep's. Set run_dir to a new or empty folder.")
    for job in plan.jobs:
        settings = settings_of(job.config)
        if here and not job.finished:
            settings.torch_device()
        if job.begun and (changed := differences(job.folder, record_of(job.config))):
            kind = "a finished" if job.finished else "an unfinished"
            raise InputError(f"{job.folder} holds {kind} run in which {changed[0]}. Set another run_dir.")
    tasks = {OmegaConf.to_yaml(job.config.task, resolve=True): job.config for job in plan.pending}
    for config in tasks.values():
        task_of(config)
