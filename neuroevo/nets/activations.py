"""The activation functions in PyTorch, in the order of their codes."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from neuroevo.core.errors import InputError, one_line
from neuroevo.nets.activation_codes import FIRST_OWN, OWN, SIGMOID, own_code
from neuroevo.nets.operations import NAMES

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
# A net that runs alone uses `torch.sigmoid`. It is one call in place of four, which matters on a single row.
LONE_SIGMOID = len(ACTIVATIONS)


class _Kernels(dict[int, Activation]):
    def __missing__(self, code: int) -> Activation:
        raise InputError("This net has an activation of your own. Call neuroevo.add_activation for it first.")


KERNELS = _Kernels(enumerate(ACTIVATIONS))
KERNELS[LONE_SIGMOID] = ACTIVATIONS[SIGMOID]._replace(apply=lambda z, out: torch.sigmoid(z, out=out))


def add_activation(name: str, function: Callable[[Tensor], Tensor]) -> None:
    """Make `function` an activation that `NeatDesigner(activations=[name])` and `Graph.from_edges` accept.

    It must map a tensor to one of the same shape, value by value. Nets that use it run, train and are saved
    like others, but they cannot be exported or passed to `step_one`. Add it again before you load them.
    """
    if not isinstance(name, str) or not name.isidentifier() or name in NAMES:
        raise InputError(f"An activation needs a name of one word that is not built in, unlike {name!r}.")
    code = own_code(name)
    if clash := [other for other in OWN if other != name and own_code(other) == code]:
        raise InputError(f"The name {name} would be stored as {clash[0]} is. Choose another.")
    z = torch.linspace(-2, 2, 12, device="cpu").view(3, 4)
    try:
        alone = torch.stack([function(value.view(1, 1).clone()) for value in z.flatten()]).view(3, 4)
        torch.testing.assert_close(function(z.clone()), alone, equal_nan=True)
    except Exception as error:  # the user's function may raise anything
        raise InputError(
            f"The activation {name} must map a tensor to one of the same shape, value by value "
            f"({one_line(error)})."
        ) from None

    def on_copy(z: Tensor) -> Tensor:  # the backward pass still needs `z`, so `function` must not change it
        return function(z.clone())

    def chain(gradient: Tensor, z: Tensor, a: Tensor, out: Tensor) -> Tensor:
        return out.copy_(torch.autograd.functional.vjp(on_copy, z, gradient)[1])

    OWN[name] = function
    KERNELS[code] = Activation(name, lambda z, out: out.copy_(on_copy(z).detach()), chain)


def name_of_code(code: int) -> str:
    """Return the name of the activation with this code."""
    return KERNELS[code].name


def require_built_in(codes: Iterable[int], user: str) -> None:
    """Raise an `InputError` if one of the codes is that of a user's activation. `user` is what needs this."""
    if (code := max(codes, default=0)) >= FIRST_OWN:
        raise InputError(f"{user} supports only the built-in activations, and not {name_of_code(code)}.")
