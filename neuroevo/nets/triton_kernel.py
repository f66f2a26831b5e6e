"""A sparse-times-dense product in Triton. Triton is slow to import, so this is imported on first use."""

import triton  # type: ignore
import triton.language as tl  # type: ignore
from torch import Tensor

BLOCK = 512  # the samples for which one warp computes one row


@triton.jit(do_not_specialize_on_alignment=["weights"])
def _sum_row(
    columns: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor,
    dense: tl.tensor,
    result: tl.tensor,
    width: tl.tensor,
    block: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    samples = tl.program_id(1) * block + tl.arange(0, block)
    edge = tl.load(offsets + row)
    end = tl.load(offsets + row + 1)
    total = tl.zeros((block,), tl.float32)
    # One edge after another, as embedding_bag adds them, so that both round alike.
    while edge < end:
        source = tl.load(columns + edge).to(tl.int64)
        total += tl.load(weights + edge) * tl.load(dense + source * width + samples, samples < width, 0)
        edge += 1
    tl.store(result + row * width + samples, total, samples < width)


def product(columns: Tensor, offsets: Tensor, weights: Tensor, dense: Tensor) -> Tensor:
    """Multiply a CSR matrix by `dense`, `[columns, samples]`, in float32. Tensors must be contiguous."""
    height = len(offsets) - 1
    width = dense.shape[1]
    result = dense.new_empty(height, width)
    _sum_row[height, -(-width // BLOCK)](columns, offsets, weights, dense, result, width, BLOCK, num_warps=1)
    return result
