"""How many jobs of a sweep run at once, and with how many threads."""

import shutil
from dataclasses import dataclass

import joblib
import torch
from omegaconf import DictConfig

from neuroevo.cli.sweep.plan import Sweep
from neuroevo.core.errors import InputError, check_range

KINDS = {
    "BasicLauncher": "basic",
    "JoblibLauncher": "joblib",
    "LocalLauncher": "submitit_local",
    "SlurmLauncher": "submitit_slurm",
}
GPU_REQUESTS = ("gpus_per_node", "gpus_per_task", "gres")


@dataclass(frozen=True)
class Resources:
    launcher: str
    at_once: int
    batch: int  # the jobs that the launcher gets in one call
    threads: int | None = None  # None: as PyTorch chooses

    @property
    def remote(self) -> bool:
        return self.launcher == "submitit_slurm"


def resources_for(plan: Sweep) -> Resources:
    """Also fits the launcher's settings in `plan.config` to the jobs.

    Finished jobs count too, since a continued run gives the same model only with the same threads.
    """
    settings, jobs = plan.config.hydra.launcher, len(plan.jobs)
    kind, limit = KINDS.get(settings._target_.rpartition(".")[2]), plan.config.hydra.sweeper.max_batch_size
    if kind is None:
        raise InputError(f"hydra/launcher must be one of {', '.join(KINDS.values())}.")
    limit = None if limit == -1 else limit
    check_range("hydra.sweeper.max_batch_size", limit, 1)
    batch, cores = min(jobs, limit or jobs), joblib.cpu_count(only_physical_cores=True)

    def share(at_once: int) -> int:
        return max(1, min(torch.get_num_threads(), cores // at_once))

    if kind == "basic":
        return Resources(kind, 1, batch)
    if kind == "joblib":
        if settings.n_jobs == 0:
            raise InputError("hydra.launcher.n_jobs must be a number of jobs, or -1 for one on each core.")
        wanted = settings.n_jobs if settings.n_jobs > 0 else max(1, cores + 1 + settings.n_jobs)
        settings.n_jobs = at_once = min(batch, wanted)
        return Resources(kind, at_once, batch, share(at_once))

    for key in ("cpus_per_task", "timeout_min"):
        check_range(f"hydra.launcher.{key}", settings[key], 1)
    for key in ("nodes", "tasks_per_node"):
        if settings[key] != 1:
            raise InputError(f"A sweep's job is one process. Drop hydra.launcher.{key}.")
    # Hydra resolves it twice on its way to the launcher, so a `${` in the path is escaped twice.
    settings.submitit_folder = settings.submitit_folder.replace("${", r"\\\${")
    if kind == "submitit_local":  # it starts all that it is given at once
        at_once = batch if limit else min(jobs, max(1, cores // (settings.cpus_per_task or 1)))
        return Resources(kind, at_once, at_once, settings.cpus_per_task or share(at_once))
    if plan.pending and not (shutil.which("sbatch") and shutil.which("srun")):
        raise InputError("Slurm's sbatch and srun are not on PATH. Here, use hydra/launcher=submitit_local.")
    _fit_request(settings, needs_card=any(str(job.config.device).startswith("cuda") for job in plan.pending))
    return Resources(kind, batch, batch, settings.cpus_per_task)


def _fit_request(settings: DictConfig, needs_card: bool) -> None:
    """sbatch refuses memory or cores that are asked for in two ways, so our defaults give way."""
    if settings.mem_per_cpu or settings.mem_per_gpu:
        settings.mem_gb = None
    if settings.cpus_per_gpu:
        settings.cpus_per_task = None
    asked = any(settings[key] is not None for key in GPU_REQUESTS) or any(
        key.startswith(("gpus", "gres")) for key in settings.additional_parameters
    )
    if needs_card and not asked:
        settings.gpus_per_node = 1
