"""Running the unfinished jobs of a sweep: in this process, through joblib, or through submitit.

Hydra's launcher plugins give only the settings. Their own code stops the whole sweep when one job is killed,
and reports no job until all have ended.
"""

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
# submitit takes these settings for any cluster. All others need the cluster's name as a prefix.
COMMON = {"name", "timeout_min", "mem_gb", "stderr_to_stdout"}
COMMON |= {"nodes", "tasks_per_node", "cpus_per_task", "gpus_per_node"}


class Resources(NamedTuple):
    """How the jobs of a sweep are launched, and what each may use."""

    launcher: str  # a value of `LAUNCHERS`
    options: dict[str, Any]  # the settings under hydra.launcher that are not null
    at_once: int  # the most jobs that run at the same time
    threads: int | None  # for each job; with None, PyTorch chooses

    @property
    def remote(self) -> bool:
        """Whether the jobs run on other machines."""
        return self.launcher == "submitit_slurm"


def resources_for(plan: Sweep) -> Resources:
    """Check the launcher's settings, and divide the cores among the jobs.

    Finished jobs count too, because a continued run gives the same model only with the same thread count.
    """
    with plain_errors():
        record = record_of(plan.config.hydra.launcher)
    options = {key: value for key, value in record.items() if value is not None}
    if not (launcher := LAUNCHERS.get(options.pop("_target_").rpartition(".")[2])):
        raise InputError(f"hydra/launcher must be one of {', '.join(LAUNCHERS.values())}.")
    limit = None if (size := plan.config.hydra.sweeper.max_batch_size) == -1 else size
    check_range("hydra.sweeper.max_batch_size", limit, 1)
    for key in ("cpus_per_task", "timeout_min"):
        check_range(f"hydra.launcher.{key}", options.get(key), 1)
    for key in ("nodes", "tasks_per_node"):
        if options.get(key, 1) != 1:
            raise InputError(f"A sweep's job is one process. Remove hydra.launcher.{key}.")
    if (n_jobs := options.get("n_jobs", 1)) == 0:
        raise InputError("hydra.launcher.n_jobs must be a number of jobs, or -1 for one on each core.")

    max_jobs = min(len(plan.jobs), limit or len(plan.jobs))
    cores = joblib.cpu_count(only_physical_cores=True)
    if launcher == "submitit_slurm":
        _adjust_slurm_request(options, plan)
        return Resources(launcher, options, max_jobs, options.get("cpus_per_task"))
    if launcher == "submitit_local":
        n_jobs = limit or cores // options.get("cpus_per_task", 1)
    at_once = max(1, min(max_jobs, cores + 1 + n_jobs if n_jobs < 0 else n_jobs))
    share = max(1, min(torch.get_num_threads(), cores // at_once))
    return Resources(launcher, options, at_once, options.get("cpus_per_task", share))


def _adjust_slurm_request(options: dict[str, Any], plan: Sweep) -> None:
    """Add a GPU to `options` if a job needs one, and remove defaults that conflict with the user's settings.

    sbatch refuses memory or cores that are requested in two ways.
    """
    if plan.pending and not (shutil.which("sbatch") and shutil.which("srun")):
        raise InputError(
            "Slurm's sbatch and srun are not on PATH. Without Slurm, use hydra/launcher=submitit_local."
        )
    if options.keys() & {"mem_per_cpu", "mem_per_gpu"}:
        options.pop("mem_gb", None)
    if "cpus_per_gpu" in options:
        options.pop("cpus_per_task", None)
    asks_for_gpus = any(
        key.startswith(("gpus", "gres")) for key in (*options, *options["additional_parameters"])
    )
    if not asks_for_gpus and any(str(job.config().device).startswith("cuda") for job in plan.pending):
        options["gpus_per_node"] = 1


def launch(plan: Sweep, resources: Resources) -> None:
    """Run the unfinished jobs, and return when they have ended."""
    pending = plan.pending
    at_once = min(resources.at_once, len(pending))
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
    # The numeric libraries read these variables when they load, before a job's own code runs.
    with environment(dict.fromkeys(THREAD_VARIABLES, str(resources.threads)) if resources.threads else {}):
        run_jobs = _by_joblib if resources.launcher == "joblib" else _by_submitit
        for job in run_jobs(plan, resources):
            print(f"{job.title}: {job.status}", file=sys.stderr, flush=True)


def _by_joblib(plan: Sweep, resources: Resources) -> Iterator[ConfiguredJob]:
    """Run the jobs in worker processes, and yield each as it ends."""
    # Hydra's schema holds some numbers as text. The workers must be processes, as Hydra's state is global.
    options = {key: int(raw) if str(raw).isdecimal() else raw for key, raw in resources.options.items()}
    options |= {"n_jobs": resources.at_once, "backend": "loky", "return_as": "generator_unordered"}
    try:
        yield from joblib.Parallel(**options)(map(joblib.delayed(Worker(plan.arguments, True)), plan.pending))
    except (BrokenExecutor, multiprocessing.TimeoutError) as error:
        cause = "was killed, perhaps for lack of memory" if isinstance(error, BrokenExecutor) else "timed out"
        raise InputError(f"One of joblib's workers {cause}, which stops them all.") from None


def _by_submitit(plan: Sweep, resources: Resources) -> Iterator[ConfiguredJob]:
    """Submit the jobs, and yield each as it ends. Local jobs are cancelled if the command ends first."""
    import submitit  # an optional dependency
    from submitit.core.utils import FailedJobError

    cluster = resources.launcher.removeprefix("submitit_")
    pending = plan.pending
    options = {
        key if key in COMMON else f"{cluster}_{key}": value for key, value in resources.options.items()
    }
    retries = {key: options.pop(key) for key in options.keys() & {"slurm_max_num_timeout"}}
    executor = submitit.AutoExecutor(options.pop(f"{cluster}_submitit_folder"), cluster, **retries)
    executor.update_parameters(**options)
    # Unless GPUs are requested, submitit hides them from a local job.
    hides_gpus = not resources.remote and "gpus_per_node" not in options
    variables = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES")} if hides_gpus else {}
    # Jobs are cancelled by SIGINT. A background command ignores that signal, and its jobs would inherit this.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda *_: None)
    worker = Worker(plan.arguments, to_log=True, variables=variables)
    running = {}
    try:
        for start in range(0, len(pending), resources.at_once):
            batch = pending[start : start + resources.at_once]
            running = dict(zip(executor.map_array(worker, batch), batch, strict=True))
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
            for submitted in running:
                submitted.cancel()
        elif running:
            print("Slurm keeps the submitted jobs; `scancel` stops them.", file=sys.stderr)
