"""Check a run's ONNX and C exports against PyTorch on the MNIST test set, and time them beside the CNN.

A disagreement is a tie if PyTorch's margin, in a model that saw the row, is within 1e-4 of its threshold.
The exit status is 1 if there is any other disagreement. The script needs onnxruntime and a C compiler.

Times are CPU time on one thread. After a round to warm up, the arms take turns on the same batches.
"""

import ctypes
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from common import main, mnist_test_images, seconds_per_batch, show, take_turns
from serving import BATCH_SIZES, onnx_runner

import neuroevo
from neuroevo.backends.c_source import held_stages
from neuroevo.backends.onnx_modules import exported_module
from neuroevo.cascade.module import predict_batched
from neuroevo.cli import export
from neuroevo.nets.margin import margin

ROUNDING = 1e-4
# The loop is in C too, so that a batch costs one call from Python.
LOOP = """
#include "stages.c"
void predict_all(const float *x, long rows, long width, int *label, int *stage)
{
    for (long row = 0; row < rows; row++)
        label[row] = stages_predict(x + row * width, stage + row, NULL);
}
"""


def c_runner(folder: Path) -> Callable[[np.ndarray], np.ndarray]:
    """Compile the folder's stages.c. The function returns `[2, N]`: the labels and the stages."""
    (folder / "loop.c").write_text(LOOP)
    flags = ["-std=c99", "-O2", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]
    subprocess.run(["cc", *flags, "loop.c", "-o", "stages.so", "-lm"], cwd=folder, check=True)
    library = ctypes.CDLL(str(folder / "stages.so"))

    def run(x: np.ndarray) -> np.ndarray:
        label, stage = result = np.empty((2, len(x)), dtype=np.intc)
        library.predict_all(
            x.ctypes, ctypes.c_long(len(x)), ctypes.c_long(x[0].size), label.ctypes, stage.ctypes
        )
        return result

    return run


def show_agreement(cascade: neuroevo.Cascade, x: torch.Tensor, runners: dict[str, Callable]) -> int:
    """Compare each export's labels and stages with PyTorch's. Return the disagreements that are not ties."""
    expected = predict_batched(cascade, x)
    deferred = expected.stage == len(cascade.stages)
    tied = deferred & (expected.margin < ROUNDING)
    for number, model in enumerate(cascade.stages):
        gap = margin(model(x), len(cascade.classes)) - max(model.threshold, 0)
        tied |= (expected.stage >= number) & (gap.abs() < ROUNDING)
    n_held = held_stages(cascade)  # the C file defers the rows of all later models
    labels = {"ONNX": expected.label, "C": expected.label.masked_fill(expected.stage >= n_held, -1)}
    stages = {"ONNX": expected.stage, "C": expected.stage.clamp(max=n_held)}
    table = {}
    for name, size in [*(("ONNX", size) for size in BATCH_SIZES), ("C", 1)]:
        label, stage = torch.tensor(np.hstack([runners[name](batch.numpy())[:2] for batch in x.split(size)]))
        differs = (label != labels[name]) | (stage != stages[name])
        table[name, size] = {"ties": int(sum(differs & tied)), "others": int(sum(differs & ~tied))}
    show(f"Disagreements on {len(x):,} images, of which {deferred.sum():,} go to the fallback", table)
    return sum(row["others"] for row in table.values())


def exports(run_dir: Path, data_dir: Path, *, rounds: int = 7, trust_code: bool = False) -> None:
    cascade = neuroevo.load(run_dir, trust_code=trust_code)
    x = mnist_test_images(data_dir)
    if cascade.signature.shape != x.shape[1:] or cascade.fallback is None or not cascade.stages:
        sys.exit("run_dir must hold an MNIST run with an evolved stage and a fallback.")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file in ("cascade.onnx", "stages.c"):
            export.main([f"run_dir={run_dir}", f"trust_code={trust_code}", f"output={folder / file}"])
        runners = {"ONNX": onnx_runner((folder / "cascade.onnx").read_bytes()), "C": c_runner(folder)}
    runners["CNN in onnxruntime"] = onnx_runner(exported_module(cascade.fallback, x[:2]).SerializeToString())
    unexplained = show_agreement(cascade, x, runners)
    table = {}
    for size in BATCH_SIZES:
        batches = [batch.numpy() for batch in x.split(size)]
        times = take_turns(runners, partial(seconds_per_batch, batches=batches, cpu_time=True), rounds + 1)[
            1:
        ]
        table[size] = 1e6 * times.median() * len(batches) / len(x)
        table[size]["CNN / ONNX"] = (times["CNN in onnxruntime"] / times["ONNX"]).median()
    show("Median µs an image, by batch size. C leaves out the fallback", table)
    sys.exit(int(unexplained > 0))


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(exports)
