"""Texts that come as Python objects: strings, pairs, dicts and pandas rows, with or without labels."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from neuroevo.core.errors import InputError
from neuroevo.data.records import LABEL_KEYS, records_of
from neuroevo.data.tables.names import fold, listing
from neuroevo.data.texts.columns import PAIR_KEYS, column_names, default_columns, text_candidates

SAMPLE_ITEMS = 1000  # the form of all items is detected from this many
MAX_LABELS = 20  # strings with more different values do not look like labels
MAX_LABEL_WORDS = 2  # nor do strings with more words
LONGEST_CLASS_NAME = 5  # in words
ADVICE = 'Write each item as {"text": ..., "text_pair": ...} or {"text": ..., "label": ...}.'


class TextForm(NamedTuple):
    """How the items of a dataset are split into their texts and labels."""

    # Given an item, it returns the text or the pair of texts, and the label or None.
    parts: Callable[[Any], tuple[Any, Any]]
    columns: tuple[str, ...] = ()  # the keys that are read from dicts; `PAIR_KEYS` for other pairs
    notes: tuple[str, ...] = ()


def form_of(
    sample: Sequence[Any],
    classes: Sequence[str] = (),
    usual: Sequence[str] = (),
    *,
    needs_labels: bool = False,
) -> TextForm | None:
    """Return how to take apart items like those of `sample`, or None if they hold no text.

    Args:
        sample: some of the items.
        classes: the model's class names. They separate `(text, label)` from `(premise, hypothesis)`.
        usual: the columns that a run was fitted on. They are the default for dicts.
        needs_labels: whether every item must have a label.
    """
    if not any(map(_holds_text, sample)):
        return None
    if records := [item for item in sample if isinstance(item, Mapping)]:
        keys = _text_keys(records, usual)
        return TextForm(partial(_parts, keys, False), tuple(map(str, keys)))
    second_is_label, notes = _second_is_label(sample, classes, needs_labels)
    parts = partial(_parts, (), second_is_label)
    has_pairs = any(isinstance(parts(item)[0], list) for item in sample)
    return TextForm(parts, PAIR_KEYS if has_pairs else (), notes)


def texts_of(inputs: Any, usual: Sequence[str] = ()) -> list[Any]:
    """Return the texts or pairs in one item, or in a list, Series or DataFrame.

    An item of two strings is a pair. `usual` holds the columns that a run was fitted on.
    """
    inputs = records_of(inputs)
    single = isinstance(inputs, str | bytes | Mapping) or not isinstance(inputs, Iterable)
    items = [inputs] if single else list(inputs)
    if all(isinstance(item, str) for item in items) or not (form := form_of(items, usual=usual)):
        return items
    return [form.parts(item)[0] for item in items]


def _second_is_label(
    sample: Sequence[Any], classes: Sequence[str], needs_labels: bool
) -> tuple[bool, tuple[str, ...]]:
    """Decide whether an item of two strings is a text with its label, and not a pair of texts.

    Returns:
        The decision, and a note for the user if it is only likely.
    """
    pairs = [item for item in map(_as_list, sample) if isinstance(item, list) and len(item) == 2]
    seconds = [second for _, second in pairs if isinstance(second, str)]
    distinct = set(seconds)
    if not (seconds and classes):
        return needs_labels, ()
    labels = {*map(fold, classes), *map(str, range(len(classes)))}
    if all(fold(second) in labels for second in distinct):
        return True, ()
    if all(fold(first) in labels for first, _ in pairs):
        raise InputError(f"The first part of each item is a class, but the text must come first. {ADVICE}")
    max_words = max(len(text.split()) for text in distinct)
    if needs_labels and len(distinct) <= len(classes):
        return True, ()
    if len(distinct) > min(MAX_LABELS, len(seconds) / 2) or max_words > MAX_LABEL_WORDS:
        return False, ()
    found = f"The second part of each item is one of {listing(sorted(distinct), 6)}"
    if len(distinct) > len(classes) or max_words > 1:
        raise InputError(f"{found}, which could be labels or the second texts of pairs. {ADVICE}")
    return True, (f"{found}, so it is read as a label. {ADVICE}",)


def _as_list(item: Any) -> Any:
    """Return a tuple or an array as a list, and any other item unchanged."""
    if isinstance(item, np.ndarray):
        return item.tolist()
    return list(item) if isinstance(item, tuple) else item


def _holds_text(item: Any) -> bool:
    if isinstance(item, Mapping):
        return any(isinstance(value, str) for key, value in item.items() if key not in LABEL_KEYS)
    if isinstance(item, tuple | list) or (isinstance(item, np.ndarray) and item.ndim):
        return len(item) > 0 and _holds_text(item[0])
    return isinstance(item, str | bytes)


def _text_keys(records: Sequence[Mapping[Any, Any]], usual: Sequence[str]) -> list[Any]:
    """Return the key of the text in these dicts, or the two keys of a pair."""
    if keys := default_columns(records, usual):
        return keys
    names = [name for name in column_names(records) if name not in LABEL_KEYS]
    candidates = text_candidates(records)
    if len(names) == 2 and candidates == names:
        return names
    raise InputError(
        f"Which of {listing(candidates or names)} holds the texts? Pass just that column, or just the two "
        "columns of a pair."
    )


def _parts(keys: Sequence[Any], second_is_label: bool, item: Any) -> tuple[Any, Any]:
    """Return the item's text or pair of texts, and its label or None. `keys` find the texts in a dict."""
    if isinstance(item, Mapping):
        label = next((item[key] for key in LABEL_KEYS if key in item), None)
        # The pipeline takes a dict without the second text, too.
        texts = [(item.get(key) or "") if key == "text_pair" else item.get(key) for key in keys or ["text"]]
        return (texts[0] if len(texts) == 1 else texts), label
    if not isinstance(item := _as_list(item), list) or len(item) not in (1, 2, 3):
        return item, None
    if len(item) == 3:
        is_text = isinstance(item[2], str) and len(item[2].split()) > LONGEST_CLASS_NAME
        return (item, None) if is_text else (item[:2], item[2])  # the tokenizer refuses three texts
    if len(item) == 1:
        return _parts(keys, second_is_label, item[0])
    if isinstance(item[0], str) and isinstance(item[1], str) and not second_is_label:
        return item, None
    return _parts(keys, False, item[0])[0], item[1]
