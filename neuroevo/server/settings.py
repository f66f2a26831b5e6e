"""The settings of the server."""

from dataclasses import dataclass

from neuroevo.core.errors import InputError, check_range


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """Each field is a setting of `neuroevo serve`. The limits hold for each worker."""

    bundle: str
    host: str = "127.0.0.1"
    port: int = 8000  # with 0, the system chooses a free one
    workers: int = 1  # processes
    threads: int | None = None  # of each worker's models. By default the workers share the processors
    audit: float = 0.0  # the share of the stages' answers that the fallback checks
    max_disagreement: float | None = None  # the audit's budget. The default is that of the run
    max_body_bytes: int = 10_000_000
    max_rows: int = 1024  # in one request. In a ranking, each document is a row
    max_queue: int = 128  # the requests that are being read, wait or are being answered

    def __post_init__(self) -> None:
        check_range("port", self.port, 0, 65535)
        for name in ("workers", "threads", "max_body_bytes", "max_rows", "max_queue"):
            check_range(name, getattr(self, name), 1)
        if self.max_disagreement is not None and not self.audit:
            raise InputError("max_disagreement is the budget of an audit. Add audit=0.02.")
