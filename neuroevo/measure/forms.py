"""The ordinary eager forms of a fallback. The cascade is held against the fastest."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from neuroevo.cascade.models.built_in import Conventional
from neuroevo.cascade.models.frozen import Frozen
from neuroevo.core.torch_state import overridden

LAYOUTS = {"contiguous": torch.contiguous_format, "channels_last": torch.channels_last}


class Form(NamedTuple):
    run: Callable[[Tensor], object]
    layout: torch.memory_format = torch.preserve_format  # of its input
    onednn: bool = True  # on a CPU, a small convolution may be faster without that library
    mode: AbstractContextManager = nullcontext()  # holds a user's model in eval mode

    def batches(self, x: Tensor, size: int) -> tuple[Tensor, ...]:
        """Laid out before any clock starts, in a copy, as a user's model may write into its input."""
        return x.clone(memory_format=self.layout).split(size)

    @contextmanager
    def in_force(self) -> Iterator[None]:
        with (
            overridden(torch.backends.mkldnn, enabled=torch.backends.mkldnn.enabled and self.onednn),
            self.mode,
        ):
            yield


def forms_of(fallback: nn.Module, x: Tensor) -> dict[str, Form]:
    """By name. `x` holds a few inputs, on which each form must work. The fallback is left as it was."""
    # A user's model is timed without the wrapper that reorders its classes.
    forms = {"as_is": _bare(fallback, x) if isinstance(fallback, Frozen) else Form(fallback)}
    if x.ndim == 4 and any(parameter.ndim == 4 for parameter in fallback.parameters()):
        for name, layout in LAYOUTS.items():
            try:
                twin: Any = copy.deepcopy(fallback)
                form = _bare(twin.to(memory_format=layout), x)._replace(layout=layout)
                with form.in_force():
                    form.run(form.batches(x, len(x))[0])
            except Exception:  # it cannot be copied, or it flattens with view()
                continue
            forms[name] = form
    if x.device.type == "cpu" and "contiguous" in forms:
        forms["no_onednn"] = forms["contiguous"]._replace(onednn=False)
    return forms


def _bare(fallback: nn.Module, x: Tensor) -> Form:
    if isinstance(fallback, Conventional):
        layers, centre, scale = fallback.layers, fallback.centre, fallback.scale
        # Arithmetic may change the strides of a one-channel image, but the weights' layout then decides.
        return Form(lambda x: layers((x - centre) / scale))
    if not isinstance(fallback, Frozen):
        return Form(fallback)
    devices = {tensor.device for tensor in (x, *fallback.parameters(), *fallback.buffers())}
    moves = len(devices) > 1 or (fallback.feed.on_cpu and not x.is_cpu)
    if moves or fallback.has_side_effects or not fallback.feed.is_plain:
        return Form(fallback.raw, mode=fallback.eval_mode)
    model, transform = fallback.model, fallback.transform
    return Form(model if transform is None else lambda x: model(transform(x)), mode=fallback.eval_mode)
