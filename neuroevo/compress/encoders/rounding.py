"""Rounding the layers of an `Encoder` to int8, from the statistics of their inputs on some training rows.

Each token is rounded on a grid for its own range, so no value is ever clipped. Transformers have a few huge
features, which would make that grid coarse. So the features are centred, and as in SmoothQuant, part of the
difference between their sizes moves into the weights.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import reduce

import torch
from torch import Tensor, nn

from neuroevo.compress.encoders.layers import EncoderLayer
from neuroevo.compress.encoders.model import Encoder, Head, Shortcut
from neuroevo.core.batches import Batch
from neuroevo.kernels.encoder_weights import KEEP_STEPS, Dense, Int8Layer, Norm
from neuroevo.runtimes.runtime import NotApplicable

SMOOTHING = 0.3  # the exponent of the ratio of sizes that moves into the weights
SIZE_FLOOR = 0.05  # of the mean size, so that a feature that was never active gets no huge factor
LARGEST_LEVEL = 127
ACTIVATIONS = {nn.Identity: "identity", nn.ReLU: "relu", nn.GELU: "gelu", nn.SiLU: "silu", nn.Tanh: "tanh"}


class InputMoments:
    """The moments of each feature that a dense layer has read. Without any, all features count alike."""

    def __init__(self) -> None:
        self._count = 0
        self._sums = torch.zeros(())
        self._fourth_powers = torch.zeros(())

    def add(self, x: Tensor) -> None:
        """Add `[tokens, features]` inputs."""
        self._count += len(x)
        self._sums = self._sums + x.sum(0)
        self._fourth_powers = self._fourth_powers + (x - self.mean).square_().square_().sum(0)

    @property
    def mean(self) -> Tensor:
        return self._sums / max(self._count, 1)

    @property
    def size(self) -> Tensor:
        """The typical distance from the mean, with most weight on the large ones that decide the grid."""
        return (self._fourth_powers / max(self._count, 1)) ** 0.25


Statistics = dict[nn.Module, InputMoments]


@torch.no_grad()
def observe(encoder: Encoder, batches: Iterable[Batch]) -> Statistics:
    """Return what each dense layer of the encoder and of its heads reads, at the real tokens."""
    statistics: Statistics = defaultdict(InputMoments)
    seen: dict[nn.Module, Tensor] = {}
    modules = [module for part in (encoder.layers, encoder.head, encoder.exits) for module in part.modules()]
    hooks = [
        module.register_forward_pre_hook(lambda module, inputs: seen.__setitem__(module, inputs[0]))
        for module in modules
        if isinstance(module, nn.Linear)
    ]

    def add(modules: Iterable[nn.Module], mask: Tensor | None) -> None:
        for module in modules:
            if module in seen:
                x = seen[module]
                statistics[module].add(x.flatten(0, -2) if mask is None else x[mask > 0])
                del seen[module]

    def run(layer: EncoderLayer, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        x, kept = layer(x, mask)
        add([layer.attention.key], mask)
        add([layer.attention.output, layer.feed_forward.up, layer.feed_forward.down], kept)
        seen.clear()
        return x, kept

    try:
        for batch in batches:
            tokens = encoder.embeddings(batch)
            for number, layer in enumerate(encoder.layers, 1):
                tokens = run(layer, *tokens)
                if ending := ending_after(encoder, number):
                    ending.head(*reduce(lambda before, layer: run(layer, *before), ending.layers, tokens))
                    add(ending.head.pooled, None)
    finally:
        for hook in hooks:
            hook.remove()
    return statistics


def ending_after(encoder: Encoder, n_layers: int) -> Shortcut | None:
    """Return the head or the exit that answers after this many layers, if there is one, as a `Shortcut`."""
    ending = encoder.head if n_layers == len(encoder.layers) else dict(encoder.exits).get(str(n_layers))
    return Shortcut([], ending) if isinstance(ending, Head) else ending


def activation_name(module: nn.Module) -> str | None:
    """Return the module's key in `encoder_weights.ACTIVATIONS`, if it has one."""
    name = ACTIVATIONS.get(type(module))
    return "gelu_tanh" if name == "gelu" and module.approximate == "tanh" else name


def plain_norm(norm: nn.LayerNorm) -> Norm:
    weights = torch.ones(norm.normalized_shape) if norm.weight is None else norm.weight
    biases = torch.zeros_like(weights) if norm.bias is None else norm.bias
    return Norm(weights.numpy(force=True), biases.numpy(force=True), norm.eps)


@torch.no_grad()
def rounded_dense(layers: Sequence[nn.Linear], inputs: InputMoments) -> Dense:
    """Round dense layers that read the same `inputs`, as one layer with all their outputs."""
    weights = torch.cat([layer.weight for layer in layers])
    biases = torch.cat([layer.bias for layer in layers])
    mean = inputs.mean.expand(weights.shape[1])
    factors = torch.ones_like(mean)
    scales = torch.ones_like(biases)
    if weights.numel():
        weight_size = weights.square().square_().mean(0) ** 0.25
        factors = (_relative(weight_size) / _relative(inputs.size)) ** SMOOTHING
        scales = (weights / factors).abs().amax(1).clamp(min=1e-20) / LARGEST_LEVEL
    levels = (weights / factors / scales[:, None]).round_().to(torch.int8)
    # The mean input passes through the exact weights, so their rounding shifts no output on average.
    arrays = factors, -mean * factors, levels.T.contiguous(), scales, biases + weights @ mean
    return Dense(*(array.numpy() for array in arrays))


def _relative(sizes: Tensor) -> Tensor:
    return sizes / sizes.mean().clamp(min=1e-20) + SIZE_FLOOR


def rounded_layer(layer: EncoderLayer, statistics: Statistics) -> Int8Layer:
    """Return the layer in int8.

    Raises:
        NotApplicable: if it has an unknown activation.
    """
    attention = layer.attention
    feed_forward = layer.feed_forward
    activation = activation_name(feed_forward.activation)
    if activation is None:
        raise NotApplicable(f"the kernel for encoders has no {feed_forward.activation}")
    projections = [attention.query, attention.key, attention.value]
    factors, shifts, *by_output = rounded_dense(projections, statistics[attention.key])
    n_queries = attention.query.out_features
    levels, scales, biases = (array[..., :n_queries] for array in by_output)
    sharpness = attention.head_size**-0.5
    output, up, down = (
        rounded_dense([dense], statistics[dense])
        for dense in (attention.output, feed_forward.up, feed_forward.down)
    )
    return Int8Layer(
        query=Dense(factors, shifts, levels, scales * sharpness, biases * sharpness),
        key_value=Dense(factors, shifts, *(array[..., n_queries:] for array in by_output)),
        output=output,
        attention_norm=plain_norm(layer.attention_norm),
        up=up,
        down=down,
        feed_forward_norm=plain_norm(layer.feed_forward_norm),
        activation=activation,
        head_size=attention.head_size,
        pre_norm=layer.pre_norm,
        n_leading=layer.n_leading,
        keep_steps=round(layer.keep * KEEP_STEPS),
    )
