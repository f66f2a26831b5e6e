"""A cascade's inputs in ONNX: one for each tensor of its batches."""

import numpy as np
import torch
from onnx import ValueInfoProto, helper

from neuroevo.cascade.signature import Signature
from neuroevo.core.batches import ONLY, Batch
from neuroevo.data.layout import Field, Layout
from neuroevo.data.log import values_in

ROWS = 2  # of an example; the exporter takes a size of 1 for a constant


def layout_for(signature: Signature) -> Layout:
    return signature.layout or Layout("tensor", (Field(ONLY, "float32", signature.shape),))


def declared(signature: Signature) -> list[ValueInfoProto]:
    """Each ragged axis has a name of its own, as nothing says that two of them are equally long."""
    return [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(np.dtype(dtype)),
            ["N", *(size or f"{name}_{axis}" for axis, size in enumerate(shape, 1))],
        )
        for name, dtype, shape in layout_for(signature).fields
    ]


def example_for(signature: Signature, device: torch.device) -> Batch:
    """A batch to trace. Ragged rows are about as long as the log's, a length that the models must take."""
    layout = layout_for(signature)

    def of_length(length: int) -> Batch:
        tensors = {
            name: torch.ones(
                ROWS, *(size or length for size in shape), dtype=getattr(torch, dtype), device=device
            )
            for name, dtype, shape in layout.fields
        }
        return layout.packed(tensors)

    if not (free := max(field.shape.count(None) for field in layout.fields)):
        return of_length(1)
    return of_length(max(round((signature.shape[0] / values_in(of_length(1))) ** (1 / free)), ROWS + 1))
