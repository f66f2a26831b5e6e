"""What can be learnt of the Triton kernels without a GPU. With one, test_compiled.py runs them on it."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

triton = pytest.importorskip("triton")


def test_they_give_the_eager_answers_in_the_interpreter():
    """In a process of its own, as Triton chooses its interpreter once, on import. It is slow, so few run."""
    files = (
        Path(__file__).with_name("test_compiled.py"),
        Path(__file__).parents[1] / "nets/test_cuda_product.py",
    )
    command = [sys.executable, "-m", "pytest", *files, "-k", "few_rows or multiplies", "--disable-warnings"]
    subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.fixture
def gpu(monkeypatch):
    from triton.backends.compiler import GPUTarget

    if torch.cuda.is_available():
        pytest.skip("the GPU compiles them itself")
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)


def test_the_step_compiles_for_a_gpu(gpu):
    from neuroevo.nets.triton_step import BLOCK, _step

    arguments = *[torch.int32] * 5, 9, *[torch.float32] * 6, 1, 4, 2, 0, BLOCK
    assert _step.warmup(*arguments, grid=(1,), num_warps=1).asm["cubin"]


@pytest.mark.parametrize("sizes", [(10, 784, 784, False), (100, 3 * 224 * 224, 1, True)])
def test_they_compile_for_a_gpu_and_assume_nothing_of_a_batch(sizes, gpu, monkeypatch):
    from triton.compiler import CompiledKernel

    from neuroevo.kernels import cuda

    binaries = []
    monkeypatch.setattr(CompiledKernel, "_init_handles", lambda binary: binaries.append(binary))
    cuda.Kernels(torch.device("cpu"), cuda.Variant.of(*sizes))
    assert [bool(one.asm["cubin"]) for one in binaries] == [True, True]
    assert not any(hints for one in binaries for hints in one.src.attrs.values())
