"""The activation functions in PyTorch. A graph stores each as a code: its position in `ACTIVATIONS`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from neuroevo.core.errors import check_choice

Chain = Callable[[Tensor, Tensor, Tensor, Tensor], object]
ONE = torch.ones((), device="cpu")  # quicker to add than a Python number


class Activation(NamedTuple):
    """An activation function and its backward pass. Both write into `out`, to avoid allocating memory.

    Attributes:
        name: the name that users give.
        apply: `apply(z, out)` computes the value `a` from the node's weighted sum `z`.
        chain: `chain(gradient, z, a, out)` turns the gradient at `a` into the gradient at `z`.
    """

    name: str
    apply: Callable[[Tensor, Tensor], object]
    chain: Chain


def _chain(derivative: Callable[[Tensor, Tensor], Tensor]) -> Chain:
    """Build an `Activation.chain` from the function `derivative(z, a)`."""
    return lambda gradient, z, a, out: torch.mul(gradient, derivative(z, a), out=out)


def sigmoid(z: Tensor, out: Tensor | None = None) -> Tensor:
    """Compute the sigmoid so that each result is independent of its position in the tensor.

    On a CPU, `torch.sigmoid` rounds the last few elements differently from the rest. A net's outputs would
    then depend on the other nets in its population.
    """
    if z.is_cpu and not z.requires_grad:
        return torch.neg(z, out=out).exp_().add_(ONE).reciprocal_()
    return torch.sigmoid(z, out=out)


def _relu_backward(gradient: Tensor, z: Tensor, a: Tensor, out: Tensor) -> Tensor:
    return torch.ops.aten.threshold_backward.grad_input(gradient, a, 0, grad_input=out)


def _gaussian(z: Tensor, out: Tensor) -> Tensor:
    return torch.square(z, out=out).mul_(-0.5).exp_()


def _gaussian_complement(z: Tensor, out: Tensor) -> Tensor:
    return _gaussian(z, out).neg_().add_(1)


def _ramp(z: Tensor, out: Tensor) -> Tensor:
    return torch.clamp(z, 0, 1, out=out)


def _clip(z: Tensor, out: Tensor) -> Tensor:
    return torch.clamp(z, -1, 1, out=out)


ACTIVATIONS = (
    Activation("identity", lambda z, out: out.copy_(z), lambda g, z, a, out: out.copy_(g)),
    Activation("relu", lambda z, out: torch.clamp_min(z, 0, out=out), _relu_backward),
    Activation("sigmoid", sigmoid, _chain(lambda z, a: a * (1 - a))),
    Activation(
        "bipolar_sigmoid",
        lambda z, out: torch.tanh(z / 2, out=out),
        _chain(lambda z, a: (1 - a * a) / 2),
    ),
    Activation("tanh", lambda z, out: torch.tanh(z, out=out), _chain(lambda z, a: 1 - a * a)),
    Activation("gaussian", _gaussian, _chain(lambda z, a: -z * a)),
    Activation("gaussian_complement", _gaussian_complement, _chain(lambda z, a: z * (1 - a))),
    Activation("step", lambda z, out: _ramp(z, out).ceil_(), _chain(lambda z, a: torch.zeros_like(z))),
    Activation("sine", lambda z, out: torch.sin(z, out=out), _chain(lambda z, a: torch.cos(z))),
    Activation("abs", lambda z, out: torch.abs(z, out=out), _chain(lambda z, a: torch.sign(z))),
    Activation("ramp", _ramp, _chain(lambda z, a: (z > 0) & (z < 1))),
    Activation("bipolar_ramp", _clip, _chain(lambda z, a: z.abs() < 1)),
    Activation("square", lambda z, out: _clip(z, out).square_(), _chain(lambda z, a: 2 * z * (z.abs() < 1))),
    Activation("cube", lambda z, out: _clip(z, out).pow_(3), _chain(lambda z, a: 3 * z * z * (z.abs() < 1))),
    Activation("exp", lambda z, out: torch.clamp(z, max=1, out=out).exp_(), _chain(lambda z, a: a * (z < 1))),
)
NAMES = tuple(activation.name for activation in ACTIVATIONS)
IDENTITY = NAMES.index("identity")
SIGMOID = NAMES.index("sigmoid")
# A net that runs alone uses `torch.sigmoid`. It is one call in place of four, which matters on a single row.
KERNELS = (*ACTIVATIONS, ACTIVATIONS[SIGMOID]._replace(apply=lambda z, out: torch.sigmoid(z, out=out)))
LONE_SIGMOID = len(ACTIVATIONS)


def code_of(name: str) -> int:
    """Return the code of the activation with this name, or raise `InputError`."""
    check_choice("An activation", name, NAMES)
    return NAMES.index(name)
