"""Turning a user's model into a `Network`, by recording the operators that it calls."""

from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.proxy_tensor import make_fx

from neuroevo.compress.convolutions.network import Call, Layer, Network, Slot, layer_with, rescale
from neuroevo.core.batches import Batch
from neuroevo.core.failures import tolerating_errors
from neuroevo.core.torch_state import without_tf32
from neuroevo.runtimes.runtime import NotApplicable

aten = torch.ops.aten

RECORDED_ROWS = 3
TOLERANCE = 1e-3  # the largest error of the scores, as a share of their spread
# These pass on their first argument, if the result has its shape and dtype.
COPIES = ("to", "contiguous", "clone", "detach", "alias", "type_as", "dropout", "feature_dropout")
RESHAPES = ("view", "reshape", "_unsafe_view", "flatten", "squeeze", "unsqueeze")


@torch.no_grad()
def recognised(model: nn.Module, sample: Batch) -> Network:
    """Return a network with the model's scores, in which batch norm is folded into the layers.

    Raises:
        NotApplicable: unless the network gives the model's scores for the `sample` and for a single row.
    """
    if isinstance(sample, Tensor) and sample.dtype == torch.float32 and len(sample) > RECORDED_ROWS:
        with tolerating_errors():  # the model may branch on its data, or call code that cannot be recorded
            network = _Recorder(model, sample[:RECORDED_ROWS]).network.eval()
            with without_tf32():
                expected = model(sample)
                errors = [network(sample) - expected, network(sample[-1:]) - expected[-1:]]
            if torch.cat(errors).abs().max() <= TOLERANCE * expected.std():
                return network
    raise NotApplicable


class _Recorder(fx.Interpreter):
    """Runs the model's graph once, and adds a step for each operator that depends on the input."""

    def __init__(self, model: nn.Module, x: Tensor) -> None:
        super().__init__(make_fx(model, pre_dispatch=True)(x.clone()), garbage_collect_values=False)
        self.network = Network()
        self._numbers: dict[fx.Node, int] = {}
        self._weight_names = {id(weight): name for name, weight in model.named_parameters()}
        self.graph.eliminate_dead_code()
        self.run(x.clone())

    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)
        if node.op == "placeholder":
            self._numbers[node] = 0
        elif node.op == "call_function" and any(source in self._numbers for source in node.all_input_nodes):
            self._numbers[node] = self._number_of(node, result)
        return result

    def _number_of(self, node: fx.Node, result: Tensor) -> int:
        """Return the step that gives the node's result, which is a new one unless the node is not needed."""
        inputs: list[int] = []

        def slot_or_constant(source: fx.Node) -> Any:
            if source not in self._numbers:
                return self.env[source]
            inputs.append(self._numbers[source])
            return Slot()

        arguments = _as_lists(fx.node.map_arg(node.args, slot_or_constant))
        call = Call(_out_of_place(node.target), arguments, dict(node.kwargs))
        first: Any = node.args[0]
        if not isinstance(arguments[0], Slot):
            return self.network.add(call, inputs)
        x = self.env[first]
        if call.name in COPIES + RESHAPES and (x.shape, x.dtype) == (result.shape, result.dtype):
            return inputs[0]
        if call.name == "batch_norm" and len(first.users) == 1 and self._ends_with_layer(first):
            scale, shift, mean, variance = arguments[1:5]
            _fold(self.network.steps[inputs[0]], scale, shift, mean, variance, epsilon=arguments[7])
            return inputs[0]
        step = _layer(call, arguments, x) if len(inputs) == 1 else None
        number = self.network.add(step or _for_any_size(call, x, result), inputs)
        if step:
            name = self._weight_names.get(id(arguments[1]), node.name)
            self.network.labels[number] = name.removeprefix("model.").removesuffix(".weight")
        return number

    def _ends_with_layer(self, node: fx.Node) -> bool:
        """Return whether the node gives a layer's output, which no other node stands for."""
        number = self._numbers[node]
        return (
            isinstance(self.network.steps[number], Layer) and list(self._numbers.values()).count(number) == 1
        )


def _as_lists(arguments: Any) -> Any:
    return [_as_lists(item) for item in arguments] if isinstance(arguments, list | tuple) else arguments


def _out_of_place(operator: Any) -> Any:
    """Return `relu` for `relu_`, and so on, because the result of every step must stay readable."""
    name, _, overload = operator.__name__.partition(".")
    return getattr(getattr(aten, name[:-1]), overload) if name.endswith("_") else operator


def _fold(layer: Any, weight: Any, bias: Any, mean: Tensor, variance: Tensor, epsilon: float) -> None:
    gain = (variance + epsilon).rsqrt() * (1 if weight is None else weight)
    rescale(layer, gain, (0 if bias is None else bias) - gain * mean)


def _layer(call: Call, arguments: list[Any], x: Tensor) -> Layer | None:
    """Return the call as a layer, if it is one that works on the channels of `x`."""
    if call.name == "pad":
        return _channel_padding(x, *arguments[1:])
    if {"linear": 2, "conv1d": 3, "conv2d": 4}.get(call.name) != x.ndim:
        return None
    weight = arguments[1]
    options = dict(zip(("bias", "stride", "padding", "dilation", "groups"), arguments[2:], strict=False))
    bias = options.pop("bias", None)
    geometry = {
        name: value[0] if isinstance(value, list) and len(value) == 1 else value
        for name, value in options.items()
    }
    return layer_with(weight, weight.new_zeros(len(weight)) if bias is None else bias, **geometry)


def _channel_padding(x: Tensor, sizes: list[int], mode: str = "constant", value: float = 0) -> Layer | None:
    """Return a 1 x 1 convolution for a shortcut that adds channels of zeros, so that it can be pruned."""
    *others, before, after = sizes
    if x.ndim not in (3, 4) or len(others) != 2 * (x.ndim - 2) or any(others) or mode != "constant" or value:
        return None
    weight = nn.functional.pad(torch.eye(x.shape[1], device=x.device), (0, 0, before, after))
    return layer_with(weight.view(*weight.shape, *[1] * (x.ndim - 2)), weight.new_zeros(len(weight)))


def _for_any_size(call: Call, x: Tensor, result: Tensor) -> Call:
    """Return a call with the same result that fixes fewer sizes: the recorded code holds them as numbers."""
    is_one_pixel = result.ndim > 2 and result.shape[2:].numel() == 1
    if call.name in ("avg_pool1d", "avg_pool2d") and is_one_pixel:
        pool = aten.adaptive_avg_pool1d if x.ndim == 3 else aten.adaptive_avg_pool2d
        over_all = Call(pool.default, [Slot(), list(result.shape[2:])], {})
        return over_all if torch.allclose(over_all(x), result, atol=1e-5) else call
    if call.name not in ("view", "reshape", "_unsafe_view") or len(result) != len(x):
        return call
    if result.ndim == 2:
        return Call(aten.flatten.using_ints, [Slot(), 1], {})
    if x.ndim == 2 and is_one_pixel:
        return Call(aten.unflatten.int, [Slot(), 1, [-1, *result.shape[2:]]], {})
    return Call(aten.reshape.default, [Slot(), [-1, *result.shape[1:]]], {})
