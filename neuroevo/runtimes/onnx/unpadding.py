"""Skipping padding: a batch runs as groups of rows of similar length, each cut to its own longest row."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from neuroevo.core.batches import Batch, tensors_of
from neuroevo.data.layout import Layout

Arrays = dict[str, np.ndarray]


def marked(mask: np.ndarray, width: int) -> np.ndarray:
    """Return the `[N, width]` mask of the real tokens, from a `[N, width]` mask or from `[N]` lengths."""
    return mask != 0 if mask.ndim > 1 else np.arange(width) < mask[:, None]


class Padding(NamedTuple):
    """How a model's token sequences are padded.

    Attributes:
        name: the input that holds the tokens.
        token: the id of the padding.
        masks: the inputs that hold masks or lengths. They matter because a real token may have that id too.
        call_tokens: the number of tokens that take as long as one more call of the model.
    """

    name: str
    token: int
    masks: tuple[str, ...] = ()
    call_tokens: float = 0

    def lengths(self, raw: Arrays) -> np.ndarray:
        """Return the `[N]` lengths up to the last real token. Cutting on the left would shift positions."""
        real = raw[self.name] != self.token
        for mask in self.masks:
            real |= marked(raw[mask], real.shape[1])
        return real.shape[1] - real[:, ::-1].argmax(1)

    def groups(self, lengths: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the rows of each group, longest first. A group ends when its padding costs one more call."""
        order = np.argsort(-lengths, kind="stable")
        while len(order):
            waste = (lengths[order[0]] - lengths[order]).cumsum()
            group, order = np.split(order, [max(waste.searchsorted(self.call_tokens, "right"), 1)])
            yield group


def padding_in(example: Batch, layout: Layout | None, tokens: tuple[str, int] | None) -> Padding | None:
    """Describe the padding of a batch, if only its token axis is ragged.

    `tokens` is the name of the input that holds them, and the id of the padding.
    """
    if not (tokens and layout):
        return None
    name, padding_id = tokens
    tensors = tensors_of(example)
    ragged = [field for field in layout.fields if None in field.shape]
    follow_tokens = all(tensors[field.name].shape[:2] == tensors[name].shape for field in ragged)
    if not follow_tokens or any(None in field.shape[1:] or field.shape[0] for field in ragged):
        return None
    is_real = (tensors[name] != padding_id).numpy(force=True)
    masks = [
        field.name
        for field in layout.fields
        if field.name != name and field.shape in ((), (None,))
        if marked(tensors[field.name].numpy(force=True), is_real.shape[1])[is_real].all()
    ]
    return Padding(name, padding_id, tuple(masks))


def in_groups(
    run: Callable[[Arrays], list[np.ndarray]],
    feeds: Arrays,
    ragged: list[str],
    lengths: np.ndarray,
    padding: Padding,
) -> list[np.ndarray]:
    """Call `run` on each group of rows, and return its outputs for the whole batch.

    Args:
        run: maps the inputs to the outputs. A hidden state among those may be `[N, tokens, features]`.
        feeds: the inputs by name.
        ragged: the names of the inputs whose second axis is the token.
        lengths: the `[N]` length of each row.
        padding: decides the groups.
    """
    outputs: list[np.ndarray] = []
    for rows in padding.groups(lengths):
        length = lengths[rows[0]]
        cut = {name: array[rows, :length] if name in ragged else array[rows] for name, array in feeds.items()}
        for number, part in enumerate(run(cut)):
            if number == len(outputs):  # the first group is the longest
                outputs.append(np.zeros((len(lengths), *part.shape[1:]), part.dtype))
            outputs[number][(rows, slice(part.shape[1])) if part.ndim == 3 else rows] = part
    return outputs
