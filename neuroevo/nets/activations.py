"""The activation functions. A graph stores each node's as its position in `ACTIVATIONS`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from neuroevo.core.errors import check_choice

Chain = Callable[[Tensor, Tensor, Tensor, Tensor], object]
ONE = torch.ones((), device="cpu")  # quicker to add than a Python number


class Activation(NamedTuple):
    name: str
    apply: Callable[[Tensor, Tensor], object]  # writes the value into its second argument
    chain: Chain  # given the gradient at the value, the argument and the value, writes that at the argument


def _slope(derivative: Callable[[Tensor, Tensor], Tensor]) -> Chain:
    """The chain rule for a derivative in terms of the argument and the value."""
    return lambda gradient, z, a, out: torch.mul(gradient, derivative(z, a), out=out)


def sigmoid(z: Tensor, out: Tensor | None = None) -> Tensor:
    """The same bits wherever a value stands, so that a net's results do not depend on its neighbours.

    On a CPU `torch.sigmoid` rounds the last few values of a tensor otherwise than the rest.
    """
    if z.is_cpu and not z.requires_grad:
        return torch.neg(z, out=out).exp_().add_(ONE).reciprocal_()
    return torch.sigmoid(z, out=out)


def _where_active(gradient: Tensor, z: Tensor, a: Tensor, out: Tensor) -> Tensor:
    return torch.ops.aten.threshold_backward.grad_input(gradient, a, 0, grad_input=out)


def _bell(z: Tensor, out: Tensor) -> Tensor:
    return torch.square(z, out=out).mul_(-0.5).exp_()


def _unit(z: Tensor, out: Tensor) -> Tensor:
    return torch.clamp(z, -1, 1, out=out)


ACTIVATIONS = (
    Activation("identity", lambda z, out: out.copy_(z), lambda g, z, a, out: out.copy_(g)),
    Activation("relu", lambda z, out: torch.clamp_min(z, 0, out=out), _where_active),
    Activation("sigmoid", sigmoid, _slope(lambda z, a: a * (1 - a))),
    Activation(
        "bipolar_sigmoid", lambda z, out: torch.tanh(z / 2, out=out), _slope(lambda z, a: (1 - a * a) / 2)
    ),
    Activation("tanh", lambda z, out: torch.tanh(z, out=out), _slope(lambda z, a: 1 - a * a)),
    Activation("gaussian", _bell, _slope(lambda z, a: -z * a)),
    Activation(
        "gaussian_complement", lambda z, out: _bell(z, out).neg_().add_(1), _slope(lambda z, a: z * (1 - a))
    ),
    Activation(
        "step", lambda z, out: torch.clamp(z, 0, 1, out=out).ceil_(), _slope(lambda z, a: torch.zeros_like(z))
    ),
    Activation("sine", lambda z, out: torch.sin(z, out=out), _slope(lambda z, a: torch.cos(z))),
    Activation("abs", lambda z, out: torch.abs(z, out=out), _slope(lambda z, a: torch.sign(z))),
    Activation("ramp", lambda z, out: torch.clamp(z, 0, 1, out=out), _slope(lambda z, a: (z > 0) & (z < 1))),
    Activation("bipolar_ramp", _unit, _slope(lambda z, a: z.abs() < 1)),
    Activation("square", lambda z, out: _unit(z, out).square_(), _slope(lambda z, a: 2 * z * (z.abs() < 1))),
    Activation("cube", lambda z, out: _unit(z, out).pow_(3), _slope(lambda z, a: 3 * z * z * (z.abs() < 1))),
    Activation("exp", lambda z, out: torch.clamp(z, max=1, out=out).exp_(), _slope(lambda z, a: a * (z < 1))),
)
NAMES = tuple(activation.name for activation in ACTIVATIONS)
IDENTITY, SIGMOID = NAMES.index("identity"), NAMES.index("sigmoid")
# A net without neighbours takes torch's own sigmoid, since on a single row each call counts.
KERNELS = (*ACTIVATIONS, ACTIVATIONS[SIGMOID]._replace(apply=lambda z, out: torch.sigmoid(z, out=out)))
LONE_SIGMOID = len(ACTIVATIONS)


def code_of(name: str) -> int:
    check_choice("An activation", name, NAMES)
    return NAMES.index(name)
