"""Numbers that are no measurements: infinities, and codes such as -999 for a missing value."""

import re

import numpy as np
import pandas as pd

from neuroevo.core.errors import InputError
from neuroevo.data.tables.columns import place

# Nines, 7777 and 8888, the ends of integer types, and netCDF's fill values.
_CODE = re.compile(r"-9|-?(9+[89](\.9+|\.25)?|7{3,}|8{3,}|3276[78]|65535|214748364[78]|.*e\+[23]\d)")


def check_numbers(column: pd.Series, codes: bool = False, accepted: pd.Series | None = None) -> None:
    """Refuses what float32 cannot hold and, with `codes`, a code-like value that lies apart from the rest."""
    values = column.to_numpy()
    if (beyond := np.abs(values) > np.finfo(np.float32).max).any():
        raise InputError(
            f"{place(column, beyond.argmax())}: {values[beyond][0]:g} is infinite or too large for float32. "
            "Correct it, or list it in task.missing."
        )
    if not codes:
        return
    distinct = np.unique(values[~np.isnan(values)])
    ends = [*distinct[:3], *distinct[-3:]]
    usual = [value for value in ends if _CODE.fullmatch(f"{value:.10g}") or _CODE.fullmatch(f"{value:.7g}")]
    for value in ends[:1] + ends[-1:]:
        rest = distinct[~np.isin(distinct, [value, *usual])]
        if len(rest) < 2 or (accepted is not None and accepted.eq(value).any()):
            continue
        far, count = abs(value) > 4 * np.abs(rest).max(), np.count_nonzero(values == value)
        below = value < 0 <= rest[0] or value < min(rest[0] - np.ptp(rest), -9)
        if value in usual:
            prices = value > 0 and np.mean([f"{one:.7g}".endswith("9") for one in rest]) >= 0.5
            # A stray -9 or 98 is as likely to be real.
            stray = -99 < value < 100 and count <= max(2, len(values) / 100)
            suspect = (far or (below and count > 1)) and not prices and not stray
        else:  # such as -200, again and again among readings that are never negative
            suspect = (
                far and value <= -100 and value % 1 == 0 and rest[0] >= 0 and count > 2 and len(rest) > 4
            )
        if suspect:
            raise InputError(
                f"{place(column, int((values == value).argmax()))}: {value:.10g} looks like a code for a "
                f"missing value, as the others run from {rest[0]:g} to {rest[-1]:g}. Set "
                f"task.missing=[{value:.10g}] or, if it is a real value, add the column to task.keep."
            )
