"""The folder of a sweep. It holds a run folder for each job, and the jobs' logs and status."""

from dataclasses import dataclass
from pathlib import Path

from neuroevo.core.files import write_whole
from neuroevo.runs.folder import UNFINISHED
from neuroevo.runs.storage import REPORT

SWEEP_RECORD = "multirun.yaml"
TABLE = "sweep.csv"
LOGS = "logs"
# The suffixes of the marker files beside a job's log.
FAILED = ".failed"
SHARED = ".shared"
MAX_CAUSE = 500  # characters


def printable(text: str) -> str:
    """Return the text as one line, with control characters escaped so that a terminal only shows them."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


@dataclass(frozen=True)
class SweepJob:
    """One job of the sweep in the folder `root`. Its status is read from files, so any process can see it."""

    number: int
    root: Path
    folder: Path
    swept: dict[str, str]  # this job's values for the settings that differ between the jobs

    @property
    def settings(self) -> list[str]:
        """The swept settings, as KEY=VALUE."""
        return [printable(f"{key}={value}") for key, value in self.swept.items()]

    @property
    def title(self) -> str:
        """The job's number and swept settings, for messages."""
        return " ".join([f"Job {self.number}", *self.settings])

    @property
    def log(self) -> Path:
        """The file for the job's output."""
        return self.root / LOGS / f"{self.number}.log"

    @property
    def finished(self) -> bool:
        """Whether the job has written its report."""
        return (self.folder / REPORT).exists()

    @property
    def begun(self) -> bool:
        """Whether the job has a report or a checkpoint."""
        return self.finished or any((self.folder / UNFINISHED).glob("*.safetensors"))

    @property
    def status(self) -> str:
        """One of "finished", "failed" and "unfinished"."""
        failed = self.log.with_suffix(FAILED).exists()
        return "finished" if self.finished else "failed" if failed else "unfinished"

    @property
    def cause(self) -> str | None:
        """Why the job failed, or None if it did not."""
        return self.log.with_suffix(FAILED).read_text(encoding="utf-8") if self.status == "failed" else None

    @property
    def shared(self) -> bool:
        """Whether other jobs may have run on its machine while it measured time and energy."""
        return self.log.with_suffix(SHARED).exists()

    def prepare(self, shared: bool) -> None:
        """Clear an earlier failure before the job starts, and record whether it will share its machine."""
        self.log.with_suffix(FAILED).unlink(missing_ok=True)
        if shared:
            self.log.with_suffix(SHARED).touch()

    def fail(self, cause: str) -> None:
        """Record that the job failed, and why."""
        line = " ".join(cause.split())[:MAX_CAUSE]
        write_whole(self.log.with_suffix(FAILED), line.encode(errors="backslashreplace"))
