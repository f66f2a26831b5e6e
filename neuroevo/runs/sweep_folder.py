"""A sweep's folder: a run folder for each job, and beside them what is known of how each job went."""

from dataclasses import dataclass
from pathlib import Path

from neuroevo.core.files import write_whole
from neuroevo.runs.folder import UNFINISHED
from neuroevo.runs.storage import REPORT

SWEEP_RECORD, TABLE, LOGS = "multirun.yaml", "sweep.csv", "logs"
FAILED, SHARED = ".failed", ".shared"  # suffixes of the files beside a job's log
MAX_CAUSE = 500


def printable(text: str) -> str:
    """One line that a terminal shows, and does not obey."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


@dataclass(frozen=True)
class SweepJob:
    number: int
    root: Path
    folder: Path
    swept: dict[str, str]  # its values of the settings that differ among the jobs

    @property
    def settings(self) -> list[str]:
        return [printable(f"{key}={value}") for key, value in self.swept.items()]

    @property
    def title(self) -> str:
        return " ".join([f"Job {self.number}", *self.settings])

    @property
    def log(self) -> Path:
        return self.root / LOGS / f"{self.number}.log"

    @property
    def finished(self) -> bool:
        return (self.folder / REPORT).exists()

    @property
    def begun(self) -> bool:
        return self.finished or any((self.folder / UNFINISHED).glob("*.safetensors"))

    @property
    def status(self) -> str:
        failed = self.log.with_suffix(FAILED).exists()
        return "finished" if self.finished else "failed" if failed else "unfinished"

    @property
    def cause(self) -> str | None:
        return self.log.with_suffix(FAILED).read_text(encoding="utf-8") if self.status == "failed" else None

    @property
    def shared(self) -> bool:
        """Whether other jobs may have run on its machine while it measured time and energy."""
        return self.log.with_suffix(SHARED).exists()

    def prepare(self, shared: bool) -> None:
        self.log.with_suffix(FAILED).unlink(missing_ok=True)
        if shared:
            self.log.with_suffix(SHARED).touch()

    def fail(self, cause: str) -> None:
        line = " ".join(cause.split())[:MAX_CAUSE]
        write_whole(self.log.with_suffix(FAILED), line.encode(errors="backslashreplace"))
