"""Running a sweep's unfinished jobs: here, through joblib or through submitit, as `hydra.launcher` says."""

import multiprocessing
import os
import shutil
import signal
import sys
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor
from typing import Any, NamedTuple

import joblib
import torch

from neuroevo.cli.config import plain_errors, record_of
from neuroevo.cli.flags import environment
from neuroevo.cli.sweep.plan import ConfiguredJob, Sweep
from neuroevo.cli.sweep.worker import Worker
from neuroevo.core.errors import InputError, check_range
from neuroevo.runs.sweep_folder import LOGS

LAUNCHERS = {
    "BasicLauncher": "basic",
    "JoblibLauncher": "joblib",
    "LocalLauncher": "submitit_local",
    "SlurmLauncher": "submitit_slurm",
}
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# submitit takes these for any cluster, and all other settings under the cluster's name.
COMMON = {"name", "timeout_min", "mem_gb", "stderr_to_stdout"}
COMMON |= {"nodes", "tasks_per_node", "cpus_per_task", "gpus_per_node"}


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


def launch(plan: Sweep, resources: Resources) -> None:
    at_once = min(resources.at_once, len(pending := plan.pending))
    for job in plan.jobs:
        if job.finished:
            print(f"{job.folder} is already finished.")
        else:
            job.prepare(shared=resources.remote or at_once > 1)
    if resources.launcher == "basic" or not pending:
        for job in pending:
            Worker(plan.arguments, to_log=False)(job)
        return
    here = f"Running {len(pending)} job(s), {at_once} at a time, with {resources.threads} thread(s) each"
    start = f"Submitting {len(pending)} job(s) to Slurm" if resources.remote else here
    print(f"{start}. Their output goes to {plan.root / LOGS}.", file=sys.stderr)
    # The libraries read these as they load, which is before a job's own code runs.
    with environment(dict.fromkeys(THREAD_VARIABLES, str(resources.threads)) if resources.threads else {}):
        for job in (_by_joblib if resources.launcher == "joblib" else _by_submitit)(plan, resources):
            print(f"{job.title}: {job.status}", file=sys.stderr, flush=True)


def _by_joblib(plan: Sweep, resources: Resources) -> Iterator[ConfiguredJob]:
    """The jobs as they end."""
    # Hydra's schema types some numbers as text. Threads would share one terminal and one Hydra.
    options = {key: int(one) if str(one).isdecimal() else one for key, one in resources.options.items()}
    options |= {"n_jobs": resources.at_once, "backend": "loky", "return_as": "generator_unordered"}
    try:
        yield from joblib.Parallel(**options)(map(joblib.delayed(Worker(plan.arguments, True)), plan.pending))
    except (BrokenExecutor, multiprocessing.TimeoutError) as error:
        cause = "was killed, perhaps for memory" if isinstance(error, BrokenExecutor) else "timed out"
        raise InputError(f"One of joblib's workers {cause}, which stops them all.") from None


def _by_submitit(plan: Sweep, resources: Resources) -> Iterator[ConfiguredJob]:
    """The jobs as they end. Local ones end with the command."""
    import submitit  # it needs the extra
    from submitit.core.utils import FailedJobError

    cluster, pending = resources.launcher.removeprefix("submitit_"), plan.pending
    options = {key if key in COMMON else f"{cluster}_{key}": one for key, one in resources.options.items()}
    retries = {key: options.pop(key) for key in options.keys() & {"slurm_max_num_timeout"}}
    executor = submitit.AutoExecutor(options.pop(f"{cluster}_submitit_folder"), cluster, **retries)
    executor.update_parameters(**options)
    hides_cards = not resources.remote and "gpus_per_node" not in options
    cards = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES")} if hides_cards else {}
    # A job is cancelled by SIGINT. Started from a shell's background, it would inherit deafness to that.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda *_: None)
    worker, running = Worker(plan.arguments, True, cards), {}
    try:
        for start in range(0, len(pending), resources.at_once):
            wave = pending[start : start + resources.at_once]
            running = dict(zip(executor.map_array(worker, wave), wave, strict=True))
            for ended in submitit.helpers.as_completed(list(running), poll_frequency=1):
                job = running.pop(ended)
                if ended.exception() and job.status == "unfinished":
                    state = f" (Slurm says {ended.state})" if resources.remote else ""
                    job.fail(f"Its process ended without a result{state}. See {ended.paths.folder}.")
                yield job
    except FailedJobError as error:
        raise InputError(f"The jobs were not accepted: {' '.join(str(error).split())[:500]}") from None
    finally:
        if not resources.remote:
            for left in running:
                left.cancel()
        elif running:
            print("Slurm keeps the submitted jobs; `scancel` stops them.", file=sys.stderr)
