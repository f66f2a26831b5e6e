"""Handing a sweep's unfinished jobs to Hydra's launcher, and waiting for all of them."""

import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from hydra._internal.callbacks import Callbacks  # every launcher needs one, and it has no public name
from hydra.core.plugins import Plugins
from hydra.types import HydraContext

from neuroevo.cli.config import plain_errors
from neuroevo.cli.sweep.plan import Job, Sweep
from neuroevo.cli.sweep.resources import Resources
from neuroevo.cli.sweep.worker import Worker
from neuroevo.core.errors import InputError
from neuroevo.runs.sweep_folder import LOGS, SweepJob

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
POLL_SECONDS = 2


def launch(plan: Sweep, resources: Resources) -> None:
    pending, callbacks = plan.pending, Callbacks(plan.config)
    for job in plan.jobs:
        if job not in pending:
            print(f"{job.folder} is already finished.")
    if not pending:
        return
    for job in pending:
        job.prepare(shared=resources.remote or min(resources.at_once, len(pending)) > 1)
    with plain_errors():
        launcher = Plugins.instance().instantiate_launcher(
            HydraContext(plan.loader, callbacks), _worker(plan, resources), plan.config
        )
    callbacks.on_multirun_start(config=plan.config, config_name=plan.config.hydra.job.config_name)
    with ExitStack() as stack:
        if resources.launcher != "basic":
            print(_announcement(plan, resources), file=sys.stderr)
            stack.enter_context(mock.patch.dict(os.environ, _thread_limits(resources)))
            stack.enter_context(_watching(pending))
        if resources.launcher.startswith("submitit"):
            stack.enter_context(_outliving_lost_jobs(resources))
        for start in range(0, len(pending), resources.batch):
            batch = pending[start : start + resources.batch]
            try:
                results: Sequence[Any] = launcher.launch([job.overrides for job in batch], batch[0].number)
            except (BrokenExecutor, TimeoutError) as error:
                cause = "timed out" if isinstance(error, TimeoutError) else "was killed, perhaps for memory"
                raise InputError(f"One of joblib's workers {cause}, which stops them all.") from None
            for job, result in zip(batch, results, strict=True):
                if isinstance(result, str) and job.status == "unfinished":
                    job.fail(result)
    callbacks.on_multirun_end(config=plan.config, config_name=plan.config.hydra.job.config_name)


def _worker(plan: Sweep, resources: Resources) -> Worker:
    environment = {}
    if resources.launcher == "submitit_local" and plan.config.hydra.launcher.gpus_per_node is None:
        # submitit would hide every card from the job.
        environment["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES")
    jobs = {str(job.folder): SweepJob(job.number, job.root, job.folder, job.swept) for job in plan.pending}
    return Worker(jobs, plan.arguments, resources.launcher != "basic", environment)


def _thread_limits(resources: Resources) -> dict[str, str]:
    """The libraries read these as they load, which is before a job's own code runs."""
    return dict.fromkeys(THREAD_VARIABLES, str(resources.threads)) if resources.threads else {}


def _announcement(plan: Sweep, resources: Resources) -> str:
    jobs = len(plan.pending)
    how = f"{min(jobs, resources.at_once)} at a time, with {resources.threads} thread(s) each"
    return (
        f"{f'Submitting {jobs} job(s) to Slurm' if resources.remote else f'Running {jobs} job(s), {how}'}. "
        f"Their output goes to {plan.root / LOGS}."
    )


@contextmanager
def _watching(jobs: list[Job]) -> Iterator[None]:
    """One line as each job ends. This process alone writes to the terminal."""
    over, terminal = threading.Event(), sys.stderr

    def watch() -> None:
        left, last = jobs, False
        while not last:
            last = over.wait(POLL_SECONDS)
            statuses = [(job, job.status) for job in left]
            left = [job for job, status in statuses if status == "unfinished"]
            for job, status in statuses:
                if status != "unfinished":
                    print(f"{job.title}: {status}", file=terminal, flush=True)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        over.set()
        watcher.join()


@contextmanager
def _outliving_lost_jobs(resources: Resources) -> Iterator[None]:
    """The launcher would raise at the first job that dies, with others still queued.

    Here the result of such a job is the cause, as text. Local jobs end with the command.
    """
    import submitit
    from submitit.core.utils import FailedJobError, UncompletedJobError

    results, construct, jobs = submitit.Job.results, submitit.Job.__init__, []

    def noted(job: Any, *arguments: Any, **options: Any) -> None:
        construct(job, *arguments, **options)
        jobs.append(job)

    def result_or_cause(job: Any) -> list[Any]:
        try:
            return results(job)
        except UncompletedJobError:
            state = f" (Slurm says {job.state})" * resources.remote
            return [f"Its process ended without a result{state}. See {job.paths.folder}."]

    # A job is cancelled by SIGINT. Started from a shell's background, it would inherit deafness to that.
    if deaf := signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda *_: None)
    try:
        with mock.patch.multiple(submitit.Job, results=result_or_cause, __init__=noted):
            yield
    except FailedJobError as error:
        raise InputError(f"The jobs were not accepted: {' '.join(str(error).split())[:500]}") from None
    except (KeyboardInterrupt, SystemExit):
        if resources.remote:
            print("Slurm keeps the submitted jobs; `scancel` stops them.", file=sys.stderr)
        else:
            for job in jobs:
                job.cancel()
        raise
    finally:
        if deaf:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
