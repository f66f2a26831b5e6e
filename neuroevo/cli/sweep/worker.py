"""Running one job of a sweep, in this process or in another."""

import sys
import traceback
from contextlib import ExitStack, chdir, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from neuroevo.cli.flags import environment
from neuroevo.cli.job import run
from neuroevo.cli.sweep.plan import ConfiguredJob
from neuroevo.core.errors import InputError
from neuroevo.runs.sweep_folder import printable


@dataclass(frozen=True)
class Worker:
    """Runs jobs. It is pickled for other processes, so it carries the command's folder and environment."""

    arguments: list[str]  # of the whole command
    to_log: bool  # whether the output goes to the job's log file
    variables: dict[str, str | None] = field(default_factory=dict)  # environment variables for the job
    working_folder: Path = field(default_factory=Path.cwd)

    def __call__(self, job: ConfiguredJob) -> ConfiguredJob:
        """Run the job, and return it. A failure is recorded in the sweep's folder, and is not raised."""
        if "" not in sys.path:
            sys.path.append("")  # for the user's modules
        hydra = job.composed.hydra
        stack = ExitStack()
        with chdir(self.working_folder), environment({**self.variables, **hydra.job.env_set}), stack:
            if job.finished:  # it was requeued at its very end, or submitted twice
                return job
            if self.to_log:
                log = stack.enter_context(job.log.open("a", 1, "utf-8", "backslashreplace"))
                stack.enter_context(redirect_stdout(log))
                stack.enter_context(redirect_stderr(log))
            print(job.title, flush=True)
            try:
                run(job.config(), list(hydra.overrides.task), self.arguments)
            except Exception as error:
                cause = str(error)
                if not isinstance(error, InputError | OSError):
                    traceback.print_exc()
                    cause = f"{type(error).__name__}: {cause}"
                job.fail(cause)
                print(f"Job {job.number} failed: {printable(cause)}", file=sys.stderr)
        return job

    def checkpoint(self, job: ConfiguredJob) -> Any:
        """Tell submitit to queue the job again at its time limit. The run continues from its folder."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, job)
