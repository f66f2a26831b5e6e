"""The usual ways to run a fallback in eager PyTorch. The cascade is compared with the fastest of them."""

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
    """One way to run a model: the function to call, and the settings under which it is timed."""

    run: Callable[[Batch], object]
    layout: torch.memory_format = torch.preserve_format  # the memory format of its input
    onednn: bool = True  # on a CPU, a small convolution may be faster without that library
    mode: Callable[[], AbstractContextManager] = nullcontext  # sets a user's model up, and restores it

    def batches(self, x: Inputs, size: int) -> tuple[Batch, ...]:
        """Split `x` into batches of `size` rows in this form's memory format, ready to be timed.

        They are cloned, as a user's model may write into its input. A row that is far longer than the others
        of its batch gets a batch of its own.
        """
        clone = partial(torch.clone, memory_format=self.layout)
        starts = range(0, len(x), size)
        return tuple(mapped(piece, clone) for start in starts for piece in in_pieces(x[start : start + size]))

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """Apply this form's settings for the duration of the block."""
        onednn = torch.backends.mkldnn
        with overridden(onednn, enabled=onednn.enabled and self.onednn), self.mode():
            yield


def serving(cascade: Cascade) -> Form:
    """Return the cascade as a user calls it. It reads the answer, as a prediction's fields are lazy."""
    predict = cascade.predict
    return Form(
        (lambda x: predict(x).label)
        if cascade.signature.output.field == "label"
        else lambda x: predict(x).value
    )


def forms_of(fallback: nn.Module, x: Batch) -> dict[str, Form]:
    """Return the forms of `fallback` that work on the small batch `x`, by name. It is left unchanged."""
    # A user's model is timed without the wrapper that reorders its classes.
    forms = {"as_is": _bare(fallback, x) if is_external(fallback) else Form(fallback)}
    is_image = isinstance(x, Tensor) and x.ndim == 4
    if is_image and any(parameter.ndim == 4 for parameter in fallback.parameters()):
        for name, layout in LAYOUTS.items():
            with tolerating_errors():  # deepcopy may fail, and view() fails on channels_last
                duplicate: Any = copy.deepcopy(fallback)
                form = _bare(duplicate.to(memory_format=layout), x)._replace(layout=layout)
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
    """Turn gradients off, with inference mode unless the cascade has a model of the user's.

    Such a model may use autograd or fill a cache, and inference mode would break either.
    """
    has_external = any(map(is_external, cascade.modules()))
    with torch.inference_mode(not has_external), torch.no_grad():
        yield
