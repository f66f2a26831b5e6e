"""`TorchProgram`: a module as plain data: a list of PyTorch's operators, and the tensors that they read.

`torch.export` finds the operators. Its own file format is not used, because loading that may unpickle objects
and run code. A program can only call the operators that `operator_named` accepts.
"""

import json
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, fx, nn

from neuroevo.data.layout import Layout
from neuroevo.runtimes.model import under

ON_SIZES = "getitem add sub mul floordiv truediv mod neg eq ne lt le gt ge and_ or_"
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ON_SIZES.split()},
    **{name: getattr(math, name) for name in ("ceil", "floor", "trunc")},
    **{name: getattr(torch, name) for name in ("sym_max", "sym_min", "sym_float", "sym_int")},
}
# An operator with any other text argument is refused, because such a text could name a file.
TEXT_ARGUMENTS = {"approximate", "equation", "indexing", "mode", "padding", "reduce", "rounding_mode"}
PRIVATE_OPERATORS = {"_to_copy", "_softmax", "_log_softmax"}  # the other private ones may skip safety checks
NAMED_TYPES = (torch.dtype, torch.layout, torch.memory_format)

Step = tuple[str, list[Any], dict[str, Any]]  # the name of an operator, and its `encoded` arguments


def operator_named(name: str) -> Any:
    """Return the function for a name such as "relu.default", or raise a ValueError if it is not allowed."""
    if name in FUNCTIONS:
        return FUNCTIONS[name]
    base, _, overload = name.partition(".")
    is_private = base.startswith("_") and not base.endswith("__") and base not in PRIVATE_OPERATORS
    found = getattr(getattr(torch.ops.aten, base, None), overload, None)
    if is_private or not isinstance(found, torch._ops.OpOverload):
        raise ValueError(f"it calls {name}, which is not a standard operator")
    if any(
        "str" in str(given.type) and given.name not in TEXT_ARGUMENTS for given in found._schema.arguments
    ):
        raise ValueError(f"it calls {name}, which may use files")
    return found


def encoded(value: Any, numbers: dict[fx.Node, int]) -> Any:
    """Return an argument of an operator as JSON. `numbers` gives the position of each earlier value."""
    if isinstance(value, fx.Node):
        return {"value": numbers[value]}
    if isinstance(value, list | tuple):
        return [encoded(item, numbers) for item in value]
    if isinstance(value, NAMED_TYPES):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": None}  # the device on which the program runs
    if value is None or isinstance(value, int | float | str):
        return value
    raise ValueError(f"one of its operators takes a {type(value).__name__}")


class TorchProgram(NamedTuple):
    """A function from tensors to tensors. Its values are numbered: the inputs, the constants, then the steps.

    Attributes:
        inputs: the name, dtype and shape of each input.
        constants: the weights, on the CPU and in float32.
        steps: the operators, in the order in which they run.
        outputs: the number of each result, by name.
    """

    inputs: Layout
    constants: list[Tensor]
    steps: list[Step]
    outputs: dict[str, int]

    def module(
        self,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
        convert: Callable[[Tensor], Tensor] | None = None,
    ) -> nn.Module:
        """Return a plain module that takes the inputs in order, and returns a tuple of the outputs.

        Args:
            device: where it runs.
            dtype: replaces float32 wherever an operator names that.
            convert: gives the form of a constant to use. The default only moves it to the device.
        """
        root = nn.Module()
        graph = fx.Graph()
        values = [graph.placeholder(f"input{number}") for number in range(len(self.inputs.fields))]
        weights = {}
        for number, constant in enumerate(self.constants):
            weight = nn.Parameter(convert(constant) if convert else constant.to(device), requires_grad=False)
            root.register_parameter(f"constant{number}", weight)
            values.append(graph.get_attr(f"constant{number}"))
            weights[values[-1]] = weight

        def decoded(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(decoded, value))
            if isinstance(value, dict):
                return values[value["value"]] if "value" in value else _named(value, device, dtype)
            is_too_large = isinstance(value, float) and torch.finfo(dtype).max < abs(value) < math.inf
            return math.copysign(torch.finfo(dtype).max, value) if is_too_large else value

        for name, arguments, keywords in self.steps:
            function = operator_named(name)
            if keywords and not keywords.keys() <= {given.name for given in function._schema.arguments}:
                raise ValueError(f"{name} has no such argument")  # fx would write the name into its code
            args = tuple(map(decoded, arguments))
            if name == "linear.default" and all(arg is None or arg in weights for arg in args[1:]):
                layer = f"linear{len(values)}"  # as a module, it can be replaced with an int8 layer
                root.add_module(layer, _linear(*map(weights.get, args[1:])))
                values.append(graph.call_module(layer, args[:1]))
            else:
                values.append(
                    graph.call_function(function, args, {k: decoded(v) for k, v in keywords.items()})
                )
        graph.output(tuple(values[number] for number in self.outputs.values()))
        for node in [node for node in weights if not node.users]:
            graph.erase_node(node)
        return fx.GraphModule(root, graph).eval()

    def outline(self) -> list[Any]:
        """Return all that the program's time depends on, which leaves out the weights."""
        return [self.steps, [list(constant.shape) for constant in self.constants]]


def _named(value: dict[str, Any], device: torch.device, dtype: torch.dtype) -> Any:
    if "device" in value:
        return device
    if not isinstance(found := vars(torch).get(value["torch"]), NAMED_TYPES):
        raise ValueError(f"torch.{value['torch']} is not a dtype or a layout")
    return dtype if found is torch.float32 else found


def _linear(weight: Any, bias: Any = None) -> nn.Linear:
    layer = nn.Linear(weight.shape[-1], len(weight), device="meta")
    layer.weight = weight
    layer.bias = bias
    return layer


def to_bytes(programs: Sequence[TorchProgram]) -> bytes:
    """Return the programs as the content of a safetensors file."""
    tensors = {}
    for number, program in enumerate(programs):
        text = json.dumps([program.inputs.to_json(), program.steps, program.outputs])
        tensors[f"{number}.code"] = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
        tensors |= {f"{number}.{place}": constant for place, constant in enumerate(program.constants)}
    return safetensors.torch.save(tensors)


def from_bytes(content: bytes) -> list[TorchProgram]:
    """Rebuild the programs that `to_bytes` stored. A ValueError says that an operator is not allowed."""
    tensors = safetensors.torch.load(content)
    programs: list[TorchProgram] = []
    while own := under(str(len(programs)), tensors):
        inputs, steps, outputs = json.loads(own.pop("code").numpy().tobytes())
        for name, _, _ in steps:
            operator_named(name)
        constants = [own[str(place)] for place in range(len(own))]
        programs.append(TorchProgram(Layout.from_json(inputs), constants, list(map(tuple, steps)), outputs))
    return programs
