"""The layers of a transformer encoder, in the one form that pruning, training and serving work on.

Shapes: `N` rows, `T` tokens, and `W` features of a token. A *mask* is `[N, T]`, and True at the real tokens.
It is None if no row has padding. Once tokens have been merged, it is in float32 and holds their *sizes*: how
many tokens each stands for, and 0 for padding. Attention counts a token so many times.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from neuroevo.kernels.encoder_weights import KEEP_STEPS, LEAST_IMPORTANCE, NEVER

Count = TypeVar("Count", int, Tensor)


def linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    """Return a frozen dense layer with this `[outputs, inputs]` weight. It may share the tensors' memory."""
    layer = nn.Linear(1, 1, device="meta")
    layer.out_features, layer.in_features = weight.shape
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    layer.weight = nn.Parameter(weight.detach().contiguous(), requires_grad=False)
    layer.bias = nn.Parameter(bias.detach().contiguous(), requires_grad=False)
    return layer


class Attention(nn.Module):
    """The weights of self-attention. With no heads, its result is the bias of `output`.

    Attributes:
        query, key, value: map `W` to `n_heads * head_size` features, one head after the other.
        output: maps those back to `W`.
    """

    def __init__(
        self, query: nn.Linear, key: nn.Linear, value: nn.Linear, output: nn.Linear, head_size: int
    ) -> None:
        super().__init__()
        self.query = query
        self.key = key
        self.value = value
        self.output = output
        self.head_size = head_size
        self.n_heads = query.out_features // head_size

    def by_head(self, x: Tensor) -> Tensor:
        """Turn `[N, T, n_heads * head_size]` into `[N, n_heads, T, head_size]`."""
        return x.unflatten(2, (self.n_heads, self.head_size)).transpose(1, 2)

    def importance(self, x: Tensor, keys: Tensor, mask: Tensor | None) -> Tensor:
        """Return the `[N, T]` attention that the first token of `x` pays to each token, over all heads."""
        logits = self.by_head(self.query(x[:, :1])) @ keys.transpose(2, 3) * self.head_size**-0.5
        if mask is not None:
            logits = logits + mask[:, None, None].float().log()
        return logits.float().softmax(3).sum((1, 2))

    def forward(self, x: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        """Return the `[N, K, W]` result for the `[N, K, W]` tokens `x`. `mask` belongs to the keys."""
        queries = self.by_head(self.query(x))
        if queries.requires_grad and queries.is_cpu:
            with torch.autocast("cpu", enabled=False):  # its backward pass is many times slower in bfloat16
                mixed = _attended(queries.float(), keys.float(), values.float(), mask)
        else:
            mixed = _attended(queries, keys, values, mask)
        return self.output(mixed.transpose(1, 2).flatten(2))


def _attended(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    if mask is not None:
        mask = (mask.log().to(queries.dtype) if mask.is_floating_point() else mask)[:, None, None]
    return F.scaled_dot_product_attention(queries, keys, values, mask)


class FeedForward(nn.Module):
    """Two dense layers with an activation between them. With no neurons, its result is the second bias."""

    def __init__(self, up: nn.Linear, activation: nn.Module, down: nn.Linear) -> None:
        super().__init__()
        self.up = up
        self.activation = activation
        self.down = down
        self.n_neurons = up.out_features

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.up(x))) if self.n_neurons else self.down.bias


class EncoderLayer(nn.Module):
    """Attention and then a feed-forward network, each with a residual connection and a layer norm.

    A layer may merge tokens. All of them still give keys and values, but only the merged ones get a query and
    go on. The number that a row keeps depends on its own length, and never on its batch or its padding.

    Attributes:
        pre_norm: whether each norm comes before its sublayer, as in a ViT, or after the sum, as in BERT.
        n_leading: the tokens at the start of a row that the head reads. They are always kept.
        keep: the share of the other tokens that are kept. The rest are merged into them. With 0, the rest are
            dropped, which in the last layer skips only work that is never read. A layer without heads cannot
            rank tokens, so its share is 0 or 1.
    """

    def __init__(
        self,
        attention: Attention,
        attention_norm: nn.LayerNorm,
        feed_forward: FeedForward,
        feed_forward_norm: nn.LayerNorm,
        pre_norm: bool,
        n_leading: int = 1,
        keep: float = 1.0,
    ) -> None:
        super().__init__()
        self.attention = attention
        self.attention_norm = attention_norm
        self.feed_forward = feed_forward
        self.feed_forward_norm = feed_forward_norm
        self.pre_norm = pre_norm
        self.n_leading = n_leading
        self.keep = keep

    @property
    def shape(self) -> str:
        """All that its time depends on, in words."""
        heads = f"{self.attention.n_heads} heads of {self.attention.head_size}"
        neurons = f"{self.feed_forward.n_neurons} {self.feed_forward.activation}"
        return f"({heads}, {neurons}, keeps {self.keep})"

    def n_kept(self, n_tokens: Count) -> Count:
        """Return how many of a row's `n_tokens` real tokens are kept. The share is rounded up."""
        steps = round(self.keep * KEEP_STEPS)
        return self.n_leading + ((n_tokens - self.n_leading) * steps + KEEP_STEPS - 1) // KEEP_STEPS

    def forward(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return the `[N, K, W]` states of the kept tokens and their mask, from `[N, T, W]` states."""
        x, mask, _ = self.with_positions(x, mask)
        return x, mask

    def with_positions(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Like `forward`, but also return the `[N, K]` positions of the kept tokens, if any were merged."""
        attention = self.attention
        kept_mask = mask if self.keep else None
        positions = None
        if attention.n_heads:
            inputs = self._normed(x)
            keys = attention.by_head(attention.key(inputs))
            values = attention.by_head(attention.value(inputs))
            if 0 < self.keep < 1:
                importance = attention.importance(inputs, keys, mask)
                x, kept_mask, positions = self._merged(x, mask, inputs, importance)
            elif not self.keep:
                x = x[:, : self.n_leading]
            x = x + attention(inputs if self.keep == 1 else self._normed(x), keys, values, mask)
        else:
            x = (x if self.keep else x[:, : self.n_leading]) + attention.output.bias

        if self.pre_norm:
            x = x + self.feed_forward(self.feed_forward_norm(x))
        else:
            x = self.attention_norm(x)
            x = self.feed_forward_norm(x + self.feed_forward(x))
        return x, kept_mask, positions

    def _normed(self, x: Tensor) -> Tensor:
        return self.attention_norm(x) if self.pre_norm else x

    def _merged(
        self, x: Tensor, mask: Tensor | None, inputs: Tensor, importance: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the `[N, K, W]` merged tokens, their sizes, and the positions of those that were kept.

        Merging two tokens costs their squared distance in `inputs`, times half the harmonic mean of their
        weights. A token is kept if merging it into any heavier one would cost much. Each of the others joins
        the kept token that costs least, and the group becomes its mean, weighted by `importance`.
        """
        n_tokens = x.shape[1]
        places = torch.arange(n_tokens, device=x.device)
        sizes = torch.ones_like(importance) if mask is None else mask.float()
        can_merge = (sizes > 0) & (places >= self.n_leading)
        importance = importance + LEAST_IMPORTANCE
        with torch.no_grad(), _without_autocast(x):
            weights = (importance * sizes.clamp(min=1)).sqrt()
            products = inputs.float() @ inputs.float().transpose(1, 2)
            squares = inputs.float().square().sum(2)
            distances = (squares[:, :, None] + squares[:, None] - 2 * products).clamp(min=0)
            costs = distances / (1 / weights[:, :, None] + 1 / weights[:, None])
            costs = costs.masked_fill(~can_merge[:, None], NEVER)  # [N, from, into]
            least_costs = costs.masked_fill(weights[:, None] <= weights[:, :, None], NEVER).amin(2)

            above_all = NEVER * (2 + self.n_leading - places)  # so the leading tokens stay in their order
            ranks = torch.where(places < self.n_leading, above_all, least_costs.masked_fill(~can_merge, -1))
            positions = ranks.topk(self.n_kept(n_tokens), dim=1).indices
            slots = places[: positions.shape[1]]
            is_used = slots < self.n_kept((sizes > 0).sum(1, keepdim=True))

            to_kept = at_positions(costs.transpose(1, 2), positions)  # [N, K, T]
            to_kept = to_kept.masked_fill(positions[:, :, None] == places, -1)  # a kept token joins itself
            to_kept = to_kept.masked_fill(~is_used[:, :, None], 2 * NEVER)
            joins = (to_kept.argmin(1, keepdim=True) == slots[:, None]) & (sizes > 0)[:, None]
        shares = joins * importance[:, None]
        shares = shares / shares.sum(2, keepdim=True).clamp(min=LEAST_IMPORTANCE)
        with _without_autocast(x):
            return shares.to(x.dtype) @ x, (joins * sizes[:, None]).sum(2), positions


def _without_autocast(x: Tensor) -> AbstractContextManager:
    """Return a context without autocast. An exported program could not hold one that changes nothing."""
    is_on = torch.amp.is_autocast_available(x.device.type) and torch.is_autocast_enabled(x.device.type)
    return torch.autocast(x.device.type, enabled=False) if is_on else nullcontext()


def at_positions(x: Tensor, positions: Tensor) -> Tensor:
    """Return the `[N, K, W]` tokens of `[N, T, W]` states that are at the `[N, K]` positions."""
    starts = torch.arange(x.shape[0], device=x.device)[:, None] * x.shape[1]
    return F.embedding(positions + starts, x.flatten(0, 1))  # copies whole tokens, unlike `gather`
