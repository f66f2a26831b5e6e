"""Running a padded batch as groups of rows of like length, each without the padding that it does not need."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

Arrays = dict[str, np.ndarray]


def marked(mask: np.ndarray, width: int) -> np.ndarray:
    """`[N, width]`: the tokens that a mask, or each row's length, calls real."""
    return mask != 0 if mask.ndim > 1 else np.arange(width) < mask[:, None]


class Padding(NamedTuple):
    """Of a ragged input of tokens."""

    name: str
    token: int
    masks: tuple[str, ...] = ()  # masks or lengths, as a real token may be the same as the padding
    call_tokens: float = 0  # the tokens that take as long as one more call

    def lengths(self, raw: Arrays) -> np.ndarray:
        """`[N]`: up to the last real token, as only padding on the right can be cut without moving any."""
        real = raw[self.name] != self.token
        for mask in self.masks:
            real |= marked(raw[mask], real.shape[1])
        return real.shape[1] - real[:, ::-1].argmax(1)

    def groups(self, lengths: np.ndarray) -> Iterator[np.ndarray]:
        """A group ends when its padding has come to cost as much as another call."""
        order = np.argsort(-lengths, kind="stable")
        while len(order):
            waste = (lengths[order[0]] - lengths[order]).cumsum()
            group, order = np.split(order, [max(waste.searchsorted(self.call_tokens, "right"), 1)])
            yield group


def in_groups(
    run: Callable[[Arrays], list[np.ndarray]],
    feeds: Arrays,
    ragged: list[str],
    lengths: np.ndarray,
    padding: Padding,
) -> list[np.ndarray]:
    """The outputs of `run`. The second axis of the `ragged` feeds, and of any handed state, is the token."""
    outputs: list[np.ndarray] = []
    for rows in padding.groups(lengths):
        length = lengths[rows[0]]
        own = {name: array[rows, :length] if name in ragged else array[rows] for name, array in feeds.items()}
        for number, part in enumerate(run(own)):
            by_token = part.ndim == 3 and part.shape[1] == length
            if number == len(outputs):  # the first group is the longest
                outputs.append(np.zeros((len(lengths), *part.shape[1:]), part.dtype))
            outputs[number][(rows, slice(length)) if by_token else rows] = part
    return outputs
