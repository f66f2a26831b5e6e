"""The inputs of an exported cascade: one ONNX input for each tensor of a batch."""

import numpy as np
import torch
from onnx import ValueInfoProto, helper

from neuroevo.cascade.signature import Signature
from neuroevo.core.batches import ONLY, Batch
from neuroevo.data.layout import Field, Layout
from neuroevo.data.log import values_in

ROWS = 2  # the rows of an example batch; with one row, the exporter would fix the batch size


def layout_for(signature: Signature) -> Layout:
    """Return the layout of the model's batches, also if they are one plain float32 tensor."""
    return signature.layout or Layout("tensor", (Field(ONLY, "float32", signature.shape),))


def declared(signature: Signature) -> list[ValueInfoProto]:
    """Return the declarations of the inputs. Ragged axes get separate names, as they may differ in size."""
    return [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(np.dtype(dtype)),
            ["N", *(size or f"{name}_{axis}" for axis, size in enumerate(shape, 1))],
        )
        for name, dtype, shape in layout_for(signature).fields
    ]


def example_for(signature: Signature, device: torch.device) -> Batch:
    """Return a batch to trace. Ragged rows get about the log's mean length, which the models accept."""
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
