"""The ordinary eager forms of a fallback. The cascade is held against the fastest."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from neuroevo.baselines.custom import Frozen
from neuroevo.baselines.networks import Conventional

LAYOUTS = {"contiguous": torch.contiguous_format, "channels_last": torch.channels_last}


class Form(NamedTuple):
    run: Callable[[Tensor], object]
    layout: torch.memory_format = torch.preserve_format  # of its input
    onednn: bool = True  # on a CPU, a small convolution may be faster without that library

    def batches(self, x: Tensor, size: int) -> tuple[Tensor, ...]:
        """Laid out before any clock starts, in a copy, as a user's model may write into its input."""
        return x.clone(memory_format=self.layout).split(size)

    @contextmanager
    def in_force(self) -> Iterator[None]:
        backend: Any = torch.backends.mkldnn
        before = backend.enabled
        backend.enabled = before and self.onednn
        try:
            yield
        finally:
            backend.enabled = before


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
    if x.device.type == "cpu" and "contiguous" in forms:
        forms["no_onednn"] = forms["contiguous"]._replace(onednn=False)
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
