"""The cost of running a model, split into a part for each row and a part for each call."""

from typing import NamedTuple

NS = 1e-9  # one nanosecond


class Cost(NamedTuple):
    """The cost of a model, in seconds or in MACs.

    Attributes:
        row: paid for each row that reaches the model.
        call: paid once for each batch in which at least one row reaches it.
    """

    row: float
    call: float = 0.0

    def mean(self, share: float, batch_size: int) -> float:
        """Return the mean cost per input row, if this `share` of the rows reaches the model."""
        return self.row * share + self.call * (1 - (1 - share) ** batch_size) / batch_size

    def marginal(self, share: float, batch_size: int) -> float:
        """Return the expected cost of sending the model one more row, if this `share` already reaches it."""
        return self.row + self.call * (1 - share) ** (batch_size - 1)
