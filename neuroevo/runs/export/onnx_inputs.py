"""The inputs of an exported cascade: one ONNX input for each tensor of a batch."""

from collections.abc import Sequence

import numpy as np
import torch
from onnx import ValueInfoProto, helper

from neuroevo.cascade.outputs import OutputSpec, Ranking, Tagging
from neuroevo.cascade.signature import Signature
from neuroevo.core.batches import Batch, mapped
from neuroevo.data.layout import Field, Layout
from neuroevo.data.log import values_in

ROWS = 2  # the rows of an example batch; with one row, the exporter would fix the batch size
LENGTH, OTHER_LENGTH = 5, 7  # the tokens or documents in the examples on which a function is traced
TOKENS = 8  # synthetic token ids are smaller than this


def declared(signature: Signature) -> list[ValueInfoProto]:
    """Return the declarations of the inputs. Ragged axes get separate names, as they may differ in size."""
    return [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(np.dtype(dtype)),
            ["N", *(size or f"{name}_{axis}" for axis, size in enumerate(shape, 1))],
        )
        for name, dtype, shape in signature.input_layout.fields
    ]


def example_for(signature: Signature, device: torch.device) -> Batch:
    """Return a batch to trace. Ragged rows get about the log's mean length, which the models accept."""
    layout = signature.row_layout
    batch = synthetic(layout, 1)
    if free := max(field.shape.count(None) for field in layout.fields):
        batch = synthetic(layout, max(round((signature.shape[0] / values_in(batch)) ** (1 / free)), ROWS + 1))
    return mapped(batch, lambda tensor: tensor.to(device))


def layout_of_arguments(examples: Sequence[torch.Tensor], spec: OutputSpec) -> Layout:
    """Return the layout in which to trace a function of `spec`, for any number of tokens or documents."""

    def varies(field: Field) -> bool:
        has_lengths = isinstance(spec, Tagging) or (isinstance(spec, Ranking) and field.is_float)
        return has_lengths and field.shape[:1] in ((LENGTH,), (OTHER_LENGTH,))

    layout = Layout.of(tuple(examples))
    fields = (own._replace(shape=(None, *own.shape[1:])) if varies(own) else own for own in layout.fields)
    return layout._replace(fields=tuple(fields))


def synthetic(layout: Layout, length: int, varied: Sequence[Field] = ()) -> Batch:
    """Return a batch of `ROWS` rows of this `length`. The `varied` tensors are random, and the others 1."""
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for field in layout.fields:
        shape = (ROWS, *(size or length for size in field.shape))
        if field not in varied:
            values = torch.ones(shape)
        elif field.is_float:
            values = torch.rand(shape, generator=generator)
        elif field.shape:
            values = torch.randint(1, TOKENS, shape, generator=generator)
            values[:, values.shape[1] // 2 :] = values[:, -1:]  # so that the end is unlike the beginning
        else:
            values = torch.full(shape, length)
        tensors[field.name] = values.to(getattr(torch, field.dtype))
    return layout.packed(tensors)
