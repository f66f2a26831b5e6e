"""`Encoder`: a user's transformer as embeddings, a stack of our own layers, and a head.

The shapes are those of `layers.py`.
"""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from neuroevo.cascade.models.reading import Reading
from neuroevo.cascade.outputs.labels import without_padding
from neuroevo.compress.encoders.layers import EncoderLayer
from neuroevo.core.batches import Batch, mapped, tensors_of


class MaskRule(NamedTuple):
    """How to find the real tokens of a batch.

    Attributes:
        name: the tensor of the batch that shows them.
        test: "differs" or "equals" compares that `[N, T]` tensor with `value`. With "length", it is `[N]`.
        value: the number to compare with.
    """

    name: str
    test: Literal["differs", "equals", "length"]
    value: int = 0

    def mask(self, batch: Batch, n_tokens: int) -> Tensor:
        """Return the `[N, n_tokens]` mask. Tokens that the model adds in front of the inputs are real."""
        tensors = tensors_of(batch)
        given = tensors[self.name]
        if self.test == "length":
            width = next(tensor.shape[1] for tensor in tensors.values() if tensor.ndim > 1)
            mask = torch.arange(width, device=given.device) < given[:, None]
        else:
            mask = given != self.value if self.test == "differs" else given == self.value
        return F.pad(mask, (n_tokens - mask.shape[1], 0), value=True)


class _Embedded(Exception):
    """Stops the user's model, and carries its embeddings out."""


def stop_before(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
    """A forward pre-hook for the module whose input is the embeddings."""
    raise _Embedded(first_tensor((*args, *kwargs.values())))


def stop_after(module: nn.Module, args: tuple, output: Any) -> None:
    """A forward hook for the module whose output is the embeddings."""
    raise _Embedded(first_tensor(output))


def first_tensor(value: Any) -> Tensor | None:
    """Return `value` if it is a tensor, or else the first tensor in a tuple or list."""
    items = value if isinstance(value, tuple | list) else [value]
    return next((item for item in items if isinstance(item, Tensor)), None)


class Embeddings(nn.Module):
    """The user's own code, up to the first layer. It maps a batch to `[N, T, W]` states and their mask.

    Attributes:
        source: the user's model without the weights of its layers. One of the hooks above stops it.
        mask_rule: how to find the padding, or None if every token is real.
        tokens_first: whether the user's layers take `[T, N, W]`.
    """

    def __init__(self, source: nn.Module, mask_rule: MaskRule | None, tokens_first: bool) -> None:
        super().__init__()
        self.source = source
        self.mask_rule = mask_rule
        self.tokens_first = tokens_first

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        dtype = next(self.parameters()).dtype
        if dtype != torch.float32:
            batch = mapped(batch, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)
        try:
            self.source(batch)
        except _Embedded as stop:
            states = stop.args[0].to(dtype)
        else:
            raise ValueError("the model did not call its first encoder layer")
        if self.tokens_first:
            states = states.transpose(0, 1)
        return states, self.mask_rule.mask(batch, states.shape[1]) if self.mask_rule else None


class Head(nn.Module):
    """Maps the last layer's `[N, T, W]` states and their mask to `[N, classes]` scores.

    Attributes:
        per_token: the layers that come before the pooling, such as a ViT's last norm.
        n_leading: the tokens at the start of a row that are read, side by side. With 0, their mean is read.
        n_skipped: the tokens at the start of a row that the mean leaves out.
        pooled: the layers that come after the pooling.
    """

    def __init__(
        self,
        per_token: Iterable[nn.Module],
        n_leading: int,
        pooled: Iterable[nn.Module] = (),
        n_skipped: int = 0,
    ) -> None:
        super().__init__()
        self.per_token: Any = nn.Sequential(*per_token)
        self.n_leading = n_leading
        self.n_skipped = n_skipped
        self.pooled = nn.Sequential(*pooled)

    def followed_by(self, *layers: nn.Module) -> "Head":
        """Return a head with these further layers after the pooling."""
        return Head(self.per_token, self.n_leading, [*self.pooled, *layers], self.n_skipped)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        if self.n_leading:
            return self.pooled(self.per_token(x[:, : self.n_leading]).flatten(1))
        x = self.per_token(x[:, self.n_skipped :])
        if mask is None:
            return self.pooled(x.mean(1))
        is_real = mask[:, self.n_skipped :, None].to(x.dtype)
        return self.pooled((x * (is_real / is_real.sum(1, keepdim=True).clamp(min=1))).sum(1))


class TokenHead(Head):
    """The head of a tagger. It pools nothing, so its `pooled` layers read each token."""

    def __init__(self, per_token: Iterable[nn.Module], pooled: Iterable[nn.Module] = ()) -> None:
        super().__init__(per_token, 0, pooled)

    def followed_by(self, *layers: nn.Module) -> "TokenHead":
        return TokenHead(self.per_token, [*self.pooled, *layers])

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        scores = self.pooled(self.per_token(x))
        return scores if mask is None else without_padding(scores, mask)


class UnitLength(nn.Module):
    """Scales each row to length 1, as many embedding models do."""

    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x.float())


class Shortcut(nn.Module):
    """An exit that finishes the model in a cheaper way: with its remaining `layers`, which merge tokens.

    The rows that it defers go on from the state at which it began, so the earlier layers run only once.
    """

    def __init__(self, layers: Iterable[EncoderLayer], head: Head) -> None:
        super().__init__()
        self.layers: Any = nn.ModuleList(layers)
        self.head = head

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        for layer in self.layers:
            x, mask = layer(x, mask)
        return self.head(x, mask)


class Logits(nn.Module):
    """Converts a model's outputs to the logits of the task's classes."""

    def __init__(self, reading: Reading) -> None:
        super().__init__()
        self.reading = reading

    def forward(self, outputs: Tensor) -> Tensor:
        return self.reading.logits(outputs)


class Encoder(nn.Module):
    """A transformer encoder that maps a batch to `[N, classes]` scores. `recognise.py` makes one.

    Attributes:
        exits: each `Head` or `Shortcut` that answers early, by the number of layers that have run, as a text.
            `forward` ignores them. A runtime that can cut the model into a chain makes a part for each. No
            layer before an exit merges tokens.
    """

    def __init__(self, embeddings: Embeddings, layers: Iterable[EncoderLayer], head: Head) -> None:
        super().__init__()
        self.embeddings = embeddings
        self.layers: Any = nn.ModuleList(layers)
        self.head = head
        self.exits: Any = nn.ModuleDict()
        self.eval()

    def scores_from(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """Return the scores for the result of `embeddings`."""
        for layer in self.layers:
            x, mask = layer(x, mask)
        return self.head(x, mask)

    def forward(self, batch: Batch) -> Tensor:
        return self.scores_from(*self.embeddings(batch)).float()
