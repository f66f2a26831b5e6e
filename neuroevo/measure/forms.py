"""The ordinary eager forms of a fallback. The cascade is held against the fastest."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from neuroevo.baselines.custom import Frozen
from neuroevo.baselines.networks import Conventional

LAYOUTS = {"contiguous": torch.contiguous_format, "channels_last": torch.channels_last}


class Form(NamedTuple):
    run: Callable[[Tensor], object]
    layout: torch.memory_format | None = None  # of its input

    def batches(self, x: Tensor, size: int) -> tuple[Tensor, ...]:
        """Laid out before any clock starts."""
        return (x if self.layout is None else x.clone(memory_format=self.layout)).split(size)


def forms_of(fallback: nn.Module, x: Tensor) -> dict[str, Form]:
    """By name. `x` holds a few inputs, on which each form must work. The fallback is left as it was."""
    # A user's model is timed without the wrapper that reorders its classes.
    forms = {"as_is": Form(_bare(fallback) if isinstance(fallback, Frozen) else fallback)}
    if x.ndim == 4 and any(parameter.ndim == 4 for parameter in fallback.parameters()):
        for name, layout in LAYOUTS.items():
            try:
                twin: Any = copy.deepcopy(fallback)
                form = Form(_bare(twin.to(memory_format=layout)), layout)
                form.run(form.batches(x, len(x))[0])
            except (RuntimeError, TypeError):  # it cannot be copied, or it flattens with view()
                continue
            forms[name] = form
    return forms


def _bare(fallback: nn.Module) -> Callable[[Tensor], object]:
    if isinstance(fallback, Conventional):
        layers, centre, scale = fallback.layers, fallback.centre, fallback.scale
        # Arithmetic may change the strides of a one-channel image, but the weights' layout then decides.
        return lambda x: layers((x - centre) / scale)
    if isinstance(fallback, Frozen):
        model, transform = fallback.model, fallback.transform
        return model if transform is None else lambda x: model(transform(x))
    return fallback
