"""The ordinary eager forms of a fallback. The cascade is held against the fastest."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from neuroevo.cascade.module import Cascade
from neuroevo.core.batches import Batch, mapped
from neuroevo.core.failures import tolerating_errors
from neuroevo.core.torch_state import overridden
from neuroevo.data.log import Inputs, in_pieces
from neuroevo.runtimes.model import bare, is_external

LAYOUTS = {"contiguous": torch.contiguous_format, "channels_last": torch.channels_last}


class Form(NamedTuple):
    run: Callable[[Batch], object]
    layout: torch.memory_format = torch.preserve_format  # of its input
    onednn: bool = True  # on a CPU, a small convolution may be faster without that library
    mode: Callable[[], AbstractContextManager] = nullcontext  # leaves a user's model as it was

    def batches(self, x: Inputs, size: int) -> tuple[Batch, ...]:
        """Laid out before any clock starts, in a copy, as a user's model may write into its input.

        A row far longer than the others of its batch gets a batch of its own.
        """
        copy = partial(torch.clone, memory_format=self.layout)
        starts = range(0, len(x), size)
        return tuple(mapped(piece, copy) for start in starts for piece in in_pieces(x[start : start + size]))

    @contextmanager
    def in_force(self) -> Iterator[None]:
        with (
            overridden(torch.backends.mkldnn, enabled=torch.backends.mkldnn.enabled and self.onednn),
            self.mode(),
        ):
            yield


def serving(cascade: Cascade) -> Form:
    """As a user calls it. A prediction's fields are made when they are read, so one is."""
    predict = cascade.predict
    return Form((lambda x: predict(x).label) if cascade.classes else lambda x: predict(x).value)


def forms_of(fallback: nn.Module, x: Batch) -> dict[str, Form]:
    """By name. `x` holds a few inputs, on which each form must work. The fallback is left as it was."""
    # A user's model is timed without the wrapper that reorders its classes.
    forms = {"as_is": _bare(fallback, x) if is_external(fallback) else Form(fallback)}
    if (
        isinstance(x, Tensor)
        and x.ndim == 4
        and any(parameter.ndim == 4 for parameter in fallback.parameters())
    ):
        for name, layout in LAYOUTS.items():
            with tolerating_errors():  # it may not be copied, or may flatten with view()
                twin: Any = copy.deepcopy(fallback)
                form = _bare(twin.to(memory_format=layout), x)._replace(layout=layout)
                with form.in_force():
                    form.run(form.batches(x, len(x))[0])
                forms[name] = form
    if "contiguous" in forms and x.is_cpu:
        forms["no_onednn"] = forms["contiguous"]._replace(onednn=False)
    return forms


def _bare(fallback: nn.Module, x: Batch) -> Form:
    run, mode = bare(fallback, x)
    return Form(run, mode=mode)


@contextmanager
def without_gradients(cascade: Cascade) -> Iterator[None]:
    """A user's model may use autograd or fill a cache, and inference mode would break either."""
    own = any(map(is_external, cascade.modules()))
    with torch.inference_mode(not own), torch.no_grad():
        yield
