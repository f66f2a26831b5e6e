"""A launcher's settings: how many jobs of a sweep run at once, and with how many threads."""

import shutil
from typing import Any, NamedTuple

import joblib
import torch

from neuroevo.cli.config import plain_errors, record_of
from neuroevo.cli.sweep.plan import Sweep
from neuroevo.core.errors import InputError, check_range

LAUNCHERS = {
    "BasicLauncher": "basic",
    "JoblibLauncher": "joblib",
    "LocalLauncher": "submitit_local",
    "SlurmLauncher": "submitit_slurm",
}


class Resources(NamedTuple):
    launcher: str
    options: dict[str, Any]  # those of hydra.launcher that are set
    at_once: int
    threads: int | None  # None: as PyTorch chooses

    @property
    def remote(self) -> bool:
        return self.launcher == "submitit_slurm"


def resources_for(plan: Sweep) -> Resources:
    """Finished jobs count too, since a continued run gives the same model only with the same threads."""
    with plain_errors():
        options = {key: one for key, one in record_of(plan.config.hydra.launcher).items() if one is not None}
    if not (launcher := LAUNCHERS.get(options.pop("_target_").rpartition(".")[2])):
        raise InputError(f"hydra/launcher must be one of {', '.join(LAUNCHERS.values())}.")
    limit = None if (size := plan.config.hydra.sweeper.max_batch_size) == -1 else size
    check_range("hydra.sweeper.max_batch_size", limit, 1)
    for key in ("cpus_per_task", "timeout_min"):
        check_range(f"hydra.launcher.{key}", options.get(key), 1)
    for key in ("nodes", "tasks_per_node"):
        if options.get(key, 1) != 1:
            raise InputError(f"A sweep's job is one process. Drop hydra.launcher.{key}.")
    if (n_jobs := options.get("n_jobs", 1)) == 0:
        raise InputError("hydra.launcher.n_jobs must be a number of jobs, or -1 for one on each core.")

    most, cores = min(len(plan.jobs), limit or len(plan.jobs)), joblib.cpu_count(only_physical_cores=True)
    if launcher == "submitit_slurm":
        _fit_request(options, plan)
        return Resources(launcher, options, most, options.get("cpus_per_task"))
    if launcher == "submitit_local":
        n_jobs = limit or cores // options.get("cpus_per_task", 1)
    at_once = max(1, min(most, cores + 1 + n_jobs if n_jobs < 0 else n_jobs))
    share = max(1, min(torch.get_num_threads(), cores // at_once))
    return Resources(launcher, options, at_once, options.get("cpus_per_task", share))


def _fit_request(options: dict[str, Any], plan: Sweep) -> None:
    """sbatch refuses memory or cores that are asked for in two ways, so our defaults give way."""
    if plan.pending and not (shutil.which("sbatch") and shutil.which("srun")):
        raise InputError("Slurm's sbatch and srun are not on PATH. Here, use hydra/launcher=submitit_local.")
    if options.keys() & {"mem_per_cpu", "mem_per_gpu"}:
        options.pop("mem_gb", None)
    if "cpus_per_gpu" in options:
        options.pop("cpus_per_task", None)
    asked = any(key.startswith(("gpus", "gres")) for key in (*options, *options["additional_parameters"]))
    if not asked and any(str(job.config().device).startswith("cuda") for job in plan.pending):
        options["gpus_per_node"] = 1
