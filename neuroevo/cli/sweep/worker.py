"""What a launcher calls for each job, in this process or in another."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from neuroevo.cli.job import run
from neuroevo.core.errors import InputError
from neuroevo.runs.sweep_folder import SweepJob, printable


@dataclass(frozen=True)
class Worker:
    """It is pickled, and brings along what a plain run takes from the command's process."""

    jobs: dict[str, SweepJob]  # by run_dir
    arguments: list[str]
    to_log: bool
    environment: dict[str, str | None]  # None unsets a variable
    working_folder: Path = field(default_factory=Path.cwd)

    def __call__(self, config: DictConfig) -> None:
        """A failure is recorded in the sweep's folder, and does not stop the other jobs."""
        self._settle()
        job = self.jobs[config.run_dir]
        if job.finished:  # it was requeued at its very end, or submitted twice
            return
        with self._output(job):
            print(job.title, flush=True)
            try:
                run(config, list(HydraConfig.get().overrides.task), self.arguments)
            except Exception as error:
                expected = isinstance(error, InputError | OSError)
                if not expected:
                    traceback.print_exc()
                job.fail(cause := str(error) if expected else f"{type(error).__name__}: {error}")
                print(f"Job {job.number} failed: {printable(cause)}", file=sys.stderr)

    def _settle(self) -> None:
        os.chdir(self.working_folder)
        if "" not in sys.path:
            sys.path.append("")
        for name, value in self.environment.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    @contextmanager
    def _output(self, job: SweepJob) -> Iterator[None]:
        if not self.to_log:
            yield
            return
        with (
            job.log.open("a", buffering=1, encoding="utf-8", errors="backslashreplace") as log,
            redirect_stdout(log),
            redirect_stderr(log),
        ):
            yield
