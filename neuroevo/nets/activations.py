"""The activation functions. A graph stores each node's as its position in `ACTIVATIONS`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from neuroevo.errors import check_choice


class Activation(NamedTuple):
    name: str
    apply: Callable[[Tensor, Tensor], object]  # writes the value into its second argument
    slope: Callable[[Tensor, Tensor], Tensor]  # the derivative, given the argument and the value


def _bell(z: Tensor, out: Tensor) -> Tensor:
    return torch.square(z, out=out).mul_(-0.5).exp_()


def _unit(z: Tensor, out: Tensor) -> Tensor:
    return torch.clamp(z, -1, 1, out=out)


ACTIVATIONS = (
    Activation("identity", lambda z, out: out.copy_(z), lambda z, a: torch.ones_like(z)),
    Activation("relu", lambda z, out: torch.clamp_min(z, 0, out=out), lambda z, a: torch.sign(a)),
    Activation("sigmoid", lambda z, out: torch.sigmoid(z, out=out), lambda z, a: a * (1 - a)),
    Activation("bipolar_sigmoid", lambda z, out: torch.tanh(z / 2, out=out), lambda z, a: (1 - a * a) / 2),
    Activation("tanh", lambda z, out: torch.tanh(z, out=out), lambda z, a: 1 - a * a),
    Activation("gaussian", _bell, lambda z, a: -z * a),
    Activation("gaussian_complement", lambda z, out: _bell(z, out).neg_().add_(1), lambda z, a: z * (1 - a)),
    Activation(
        "step", lambda z, out: torch.clamp(z, 0, 1, out=out).ceil_(), lambda z, a: torch.zeros_like(z)
    ),
    Activation("sine", lambda z, out: torch.sin(z, out=out), lambda z, a: torch.cos(z)),
    Activation("abs", lambda z, out: torch.abs(z, out=out), lambda z, a: torch.sign(z)),
    Activation("ramp", lambda z, out: torch.clamp(z, 0, 1, out=out), lambda z, a: (z > 0) & (z < 1)),
    Activation("bipolar_ramp", _unit, lambda z, a: z.abs() < 1),
    Activation("square", lambda z, out: _unit(z, out).square_(), lambda z, a: 2 * z * (z.abs() < 1)),
    Activation("cube", lambda z, out: _unit(z, out).pow_(3), lambda z, a: 3 * z * z * (z.abs() < 1)),
    Activation("exp", lambda z, out: torch.clamp(z, max=1, out=out).exp_(), lambda z, a: a * (z < 1)),
)
NAMES = tuple(activation.name for activation in ACTIVATIONS)
IDENTITY = NAMES.index("identity")


def code_of(name: str) -> int:
    check_choice("An activation", name, NAMES)
    return NAMES.index(name)
