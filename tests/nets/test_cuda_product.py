"""The Triton product against dense arithmetic: on a GPU if there is one, and in Triton's interpreter."""

import os
import sys

import pytest
import torch

from neuroevo.nets import cuda_product

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def problem(height, width, samples, device):
    """The operands and their product in float64. The first row has no edges."""
    rng = torch.Generator().manual_seed(0)
    matrix = torch.randn(height, width, generator=rng) * (torch.rand(height, width, generator=rng) < 0.3)
    matrix[0] = 0
    dense, csr = torch.randn(width, samples, generator=rng), matrix.to_sparse_csr()
    operands = csr.col_indices().int(), csr.crow_indices().int(), csr.values(), dense
    return [tensor.to(device) for tensor in operands], (matrix.double() @ dense.double()).float()


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="tests/kernels/test_cuda.py runs it")
def test_the_kernel_multiplies_in_the_interpreter():
    from neuroevo.nets.triton_kernel import product

    operands, expected = problem(4, 9, 515, "cpu")
    torch.testing.assert_close(product(*operands), expected)


@NEEDS_GPU
@pytest.mark.parametrize("samples", [512, 2001])
def test_on_a_gpu_it_gives_the_bits_of_embedding_bag(samples):
    pytest.importorskip("triton")
    (columns, offsets, weights, dense), expected = problem(1000, 300, samples, "cuda")
    result = cuda_product.cuda_product(columns, offsets, weights, dense)
    torch.testing.assert_close(result.cpu(), expected, atol=1e-4, rtol=1e-4)
    bags = torch.nn.functional.embedding_bag(
        columns, dense, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True
    )
    assert torch.equal(result, bags)
    assert cuda_product.cuda_product(columns, offsets, weights.double(), dense.double()) is None


def test_without_triton_the_product_is_left_to_embedding_bag(monkeypatch):
    monkeypatch.setitem(sys.modules, "neuroevo.nets.triton_kernel", None)
    monkeypatch.setattr(cuda_product, "_kernel", cuda_product._kernel.__wrapped__)
    assert cuda_product.cuda_product(*problem(1000, 300, 512, "cpu")[0]) is None
