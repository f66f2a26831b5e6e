"""Reading the records of a JSON or JSON Lines file."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from neuroevo.core.errors import InputError
from neuroevo.data.tables.delimited import read_lines

MAX_JSON_BYTES = 500_000_000  # of a document that is parsed whole
MAX_FIELDS = 20  # an object with more fields is read as a map from ids to texts

Record = dict[str, Any]  # the cells of a row, by column name


def json_records(path: Path, encoding: str) -> Iterator[Record]:
    """Return the records. A bare string gets the name "text", and the items of a list get their positions."""
    return map(_record_of, _json_values(path, encoding))


def starts_as_json(path: Path, encoding: str) -> bool:
    """Return whether the file begins with a JSON object, or a list of them, whatever its name."""
    start = "".join(islice(read_lines(path, encoding, MAX_JSON_BYTES), 5))
    return bool(re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', start))


def _json_values(path: Path, encoding: str) -> Iterator[Any]:
    """Yield one JSON value for each record, from JSON Lines or from a single document."""
    numbered = enumerate(read_lines(path, encoding, MAX_JSON_BYTES), 1)
    lines = ((number, line) for number, line in numbered if line.strip())
    head = list(islice(lines, 2))
    if len(head) == 2 and _is_json(head[0][1]):
        yield from (_parse(path, line, number) for number, line in chain(head, lines))
        return
    if path.stat().st_size > MAX_JSON_BYTES:
        raise InputError(f"{path.name} has over {MAX_JSON_BYTES:,} bytes, the limit. Save it as JSON Lines.")
    if head:
        yield from _records_in(_parse(path, "".join(read_lines(path, encoding, MAX_JSON_BYTES)), 1))


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _parse(path: Path, text: str, first_line: int) -> Any:
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise InputError(f"Line {line:,} of {path.name} is not valid JSON: {error.msg}.") from None
    except RecursionError:
        raise InputError(f"The JSON of {path.name} is nested too deeply to read.") from None


def _records_in(document: Any) -> Iterable[Any]:
    """Return the records of a list, of an object that holds one such list, or of a layout of pandas."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    if {"columns", "data"} <= document.keys():
        return (dict(zip(document["columns"], row, strict=False)) for row in document["data"])
    values = list(document.values())
    lists = {name: value for name, value in document.items() if isinstance(value, list)}
    tables = [value for value in lists.values() if value and isinstance(value[0], dict)]
    if len(tables) == 1:
        return tables[0]
    if lists and len(lists) == len(values) and len(set(map(len, values))) == 1:
        return (dict(zip(lists, row, strict=True)) for row in zip(*values, strict=True))
    if values and all(isinstance(value, dict) for value in values):
        if len(values) > len(values[0]) and not all(key.isdecimal() for key in values[0]):
            return values  # the outer keys are the rows, and the inner keys are the columns
        return ({name: column.get(row) for name, column in document.items()} for row in values[0])
    if len(values) > MAX_FIELDS:
        return ({"id": key, "text": value} for key, value in document.items())
    return [document]


def _record_of(value: Any) -> Record:
    if isinstance(value, list):
        return {str(position): cell for position, cell in enumerate(value)}
    return flattened(value) if isinstance(value, dict) else {"text": value}


def flattened(record: dict[Any, Any]) -> Record:
    """Return the record with each nested field at the top, named as in `review.body`."""
    flat: Record = {}
    for name, value in record.items():
        if isinstance(value, dict):
            flat |= {f"{name}.{inner}": cell for inner, cell in flattened(value).items()}
        else:
            flat[str(name)] = value
    return flat
