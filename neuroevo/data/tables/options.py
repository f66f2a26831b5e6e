"""The settings for reading a table, and the cells that mean a missing value."""

from collections.abc import Sequence
from dataclasses import dataclass

from neuroevo.core.errors import InputError, check_choice, check_range

# Cells that mean a missing value in any column, in lower case.
MISSING_MARKERS = frozenset({"", "?", "na", "n/a", "n.a.", "nan", "nat", "null", "<na>", "#n/a", "\\n"})
# In a column of numbers or dates, these mean it too. Among words, they may be real categories.
VALUE_MARKERS = MISSING_MARKERS | {"none", "nil", "missing", "unknown", "-", "--", "\u2013", "\u2014", "."}
VALUE_MARKERS |= {"#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!", "#na", "#n/a n/a", "-nan"}
VALUE_MARKERS |= {"1.#ind", "-1.#ind", "1.#qnan", "-1.#qnan"}


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How to read a table. A setting of None is detected from the file, and an unclear file is refused."""

    # Whether the first row holds the column names. Without them, the columns are named 0, 1 and so on.
    header: bool | None = None
    skip_rows: int | None = None  # the number of lines above the table
    separator: str | None = None  # the separator between cells: one character, tab or space
    # The text encoding, such as cp1252. The default reads UTF-8, UTF-16 and UTF-32. No other is guessed.
    encoding: str = "utf-8-sig"
    sheet: str | None = None  # the name of a workbook's sheet. None: the only sheet that holds a table
    decimal: str | None = None  # the decimal mark: point or comma
    day_first: bool | None = None  # whether 01/02/2024 is 1 February
    # Cells that mean a missing value, such as [-999]. In columns of text they replace the usual markers, so
    # that NA can be the name of a region.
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
    """Return the value as a list, so that `task.ignore=name` means `task.ignore=[name]`. None gives []."""
    if value is None:
        return []
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str) else [value]
