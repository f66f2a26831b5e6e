"""Finding the columns of a table that hold the text, or the pair of texts, for a model."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from neuroevo.data.tables.names import fold, match_names

PAIR_KEYS = ("text", "text_pair")  # as the transformers pipeline names them
ID_NAMES = ("id", "idx", "uuid", "guid")
NOT_TEXT_NAMES = (*ID_NAMES, "label", "labels")
A_WORD = re.compile(r"[^\W\d_]{2}")
# Two words, or a run of a script that is written without spaces.
SEVERAL_WORDS = re.compile(r"[^\W\d_]\S*\s+\S*[^\W\d_]|[\u0e00-\u0eff\u3040-\u9fff]{5}")

Records = Sequence[Mapping[Any, Any]]


def column_names(records: Records) -> list[Any]:
    """Return every key of the records, in the order of first appearance."""
    return list(dict.fromkeys(name for record in records for name in record))


def text_candidates(records: Records) -> list[Any]:
    """Return the columns that could hold the texts: those with several words, or else with any word."""
    names = column_names(records)
    if len(names) == 1:
        return names
    names = [name for name in names if fold(name) not in NOT_TEXT_NAMES]
    several = [name for name in names if _share_matching(records, name, SEVERAL_WORDS) > 0.5]
    # Search queries and the like are often single words, so a column that is called text always counts.
    called_text = [name for name in names if fold(name) in PAIR_KEYS]
    found = [name for name in names if name in several or name in called_text]
    return found or [name for name in names if _share_matching(records, name, A_WORD) > 0.5]


def default_columns(records: Records, usual: Sequence[str] = ()) -> list[Any] | None:
    """Return the `usual` columns if the records have them, or else the only candidate, or else None."""
    names = {str(name): name for name in column_names(records)}
    candidates = text_candidates(records)
    for wanted in filter(None, (usual, PAIR_KEYS)):
        found = [names[name] for name in match_names(wanted, list(names)).values()]
        # Without a header, the same position may hold something else in another file.
        if len(found) == len(wanted) and all(name in candidates for name in found if str(name).isdecimal()):
            return found
    return candidates if len(candidates) == 1 else None


def _share_matching(records: Records, name: Any, pattern: re.Pattern[str]) -> float:
    """Return the share of the column's non-empty cells that match the pattern."""
    cells = [cell for record in records if (cell := record.get(name)) is not None and str(cell).strip()]
    matching = sum(isinstance(cell, str) and bool(pattern.search(cell[:1000])) for cell in cells)
    return matching / max(len(cells), 1)
