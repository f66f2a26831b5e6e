"""The settings that settle what a file leaves open."""

from collections.abc import Sequence
from dataclasses import dataclass

from neuroevo.core.errors import InputError, check_choice, check_range


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """None means that the file decides, and that an ambiguous file is refused."""

    # Whether the first row has names; without them, the columns are 0, 1 and so on.
    header: bool | None = None
    skip_rows: int | None = None  # the number of lines above the table
    separator: str | None = None  # one character, tab or space
    # A Python codec, such as cp1252. The default also reads UTF-16 and UTF-32; no other is guessed.
    encoding: str = "utf-8-sig"
    sheet: str | None = None  # the name of a workbook's sheet; None: the only one with a table
    decimal: str | None = None  # point or comma
    day_first: bool | None = None  # whether 01/02/2024 is 1 February
    # Markers of a missing value, such as [-999]. In columns of text they replace the usual ones, so that NA
    # can be a region.
    missing: Sequence[str | float] | None = None

    def __post_init__(self) -> None:
        for name in ("header", "day_first"):
            if not isinstance(getattr(self, name), bool | None):
                raise InputError(f"task.{name} must be true or false, not {getattr(self, name)!r}.")
        check_range("task.skip_rows", self.skip_rows, 0)
        if self.decimal is not None:
            check_choice("task.decimal", self.decimal, ("point", "comma"))
        if self.separator not in (None, "tab", "space") and len(str(self.separator)) != 1:
            raise InputError(f"task.separator must be one character, tab or space, not {self.separator!r}.")
        if self.missing is not None:
            object.__setattr__(self, "missing", tuple(str(marker) for marker in as_list(self.missing)))


def as_list(value: object) -> list:
    """Lets `task.ignore=name` stand for `task.ignore=[name]`."""
    if value is None:
        return []
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str) else [value]
