"""Check a run's ONNX and C exports against PyTorch on the MNIST test set, and time them beside the CNN.

A disagreement is a tie if PyTorch's margin, in a model that saw the row, is within 1e-4 of its threshold.
The exit status is 1 if any other is found. It needs onnxruntime and a C compiler.

Times are CPU time on one thread. After a round to warm up, the arms take turns on the same batches.
"""

import argparse
import ctypes
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torchvision.datasets import MNIST

import neuroevo
from neuroevo.backends.onnx_modules import exported_module
from neuroevo.cascade.module import predict_batched
from neuroevo.cli import export
from neuroevo.nets.margin import margin
from neuroevo.runtimes.onnx.sessions import imported

onnxruntime = imported("onnxruntime")

ROUNDING = 1e-4
BATCH_SIZES = (1, 32, 256)
# The loop is in C too, so that a batch costs one call from Python.
LOOP = """
#include "stages.c"
void predict_all(const float *x, long rows, long width, int *label, int *stage)
{
    for (long row = 0; row < rows; row++)
        label[row] = stages_predict(x + row * width, stage + row, NULL);
}
"""


def onnx_runner(model):
    """It fetches every output."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    name, outputs = session.get_inputs()[0].name, [output.name for output in session.get_outputs()]
    return lambda x: session.run(outputs, {name: x})


def c_runner(folder):
    (folder / "loop.c").write_text(LOOP)
    flags = ["-std=c99", "-O2", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]
    subprocess.run(["cc", *flags, "loop.c", "-o", "stages.so", "-lm"], cwd=folder, check=True)
    library = ctypes.CDLL(str(folder / "stages.so"))

    def run(x):
        label, stage = np.empty((2, len(x)), dtype=np.intc)
        sizes = ctypes.c_long(len(x)), ctypes.c_long(x[0].size)
        library.predict_all(x.ctypes, *sizes, label.ctypes, stage.ctypes)
        return label, stage

    return run


def ties(cascade, x, expected):
    stage = expected.stage.numpy()
    tied = (stage == len(cascade.stages)) & (expected.margin.numpy() < ROUNDING)
    for number, model in enumerate(cascade.stages):
        gap = margin(model(x), len(cascade.classes)) - max(model.threshold, 0)
        tied |= (stage >= number) & (gap.abs().numpy() < ROUNDING)
    return tied


def show_agreement(cascade, x, in_onnx, in_c):
    """Returns the number of disagreements that are not ties."""
    expected = predict_batched(cascade, x)
    label, stage, tied = expected.label.numpy(), expected.stage.numpy(), ties(cascade, x, expected)
    deferred, unexplained = stage == len(cascade.stages), 0
    print(f'\nOf {len(x):,} images, {deferred.sum():,} go to the fallback, where C says "don\'t know".\n')
    print("| Export | Batch | Same label and stage as PyTorch | Ties | Others |\n|---|---|---|---|---|")
    checks = [("ONNX", size, in_onnx, label) for size in BATCH_SIZES]
    for name, size, run, wanted in [*checks, ("C", 1, in_c, np.where(deferred, -1, label))]:
        labels, stages = np.concatenate([run(batch.numpy())[:2] for batch in x.split(size)], axis=1)
        differs = (labels != wanted) | (stages != stage)
        unexplained += (others := np.sum(differs & ~tied))
        print(f"| {name} | {size} | {np.sum(~differs):,} | {np.sum(differs & tied)} | {others} |")
    return unexplained


def microseconds(run, batches):
    """Per image."""
    start = time.process_time()
    for batch in batches:
        run(batch)
    return 1e6 * (time.process_time() - start) / sum(map(len, batches))


def spread(values):
    return f"{np.median(values):.1f} ({min(values):.1f} to {max(values):.1f})"


def show_times(x, arms, rounds):
    print(f"\nMicroseconds per image: the median of {rounds} passes over all images, and their range.\n")
    print("| Batch | CNN in onnxruntime | ONNX cascade | Times faster | C, without the fallback |")
    print("|---|---|---|---|---|")
    for size in BATCH_SIZES:
        batches = [batch.numpy() for batch in x.split(size)]
        cnn, whole, c = np.transpose(
            [[microseconds(arm, batches) for arm in arms] for _ in range(rounds + 1)][1:]
        )
        print(f"| {size} | {' | '.join(map(spread, (cnn, whole, cnn / whole, c)))} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_dir", type=Path)
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--trust-code", action="store_true", help="build the run's custom fallback")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    cascade = neuroevo.load(arguments.run_dir, trust_code=arguments.trust_code)
    x = MNIST(arguments.data_dir, train=False).data[:, None] / 255
    if cascade.signature.shape != x.shape[1:] or cascade.fallback is None or not cascade.stages:
        parser.error("run_dir must hold an MNIST run with an evolved stage and a fallback")

    with tempfile.TemporaryDirectory() as name:
        folder, settings = Path(name), [f"run_dir={arguments.run_dir}", f"trust_code={arguments.trust_code}"]
        for file in ("cascade.onnx", "stages.c"):
            export.main([*settings, f"output={folder / file}"])
            print(f"{file} has {(folder / file).stat().st_size / 1e6:.2f} MB.")
        in_onnx, in_c = onnx_runner(folder / "cascade.onnx"), c_runner(folder)
    cnn = onnx_runner(exported_module(cascade.fallback, x[:2]).SerializeToString())
    unexplained = show_agreement(cascade, x, in_onnx, in_c)
    show_times(x, (cnn, in_onnx, in_c), arguments.rounds)
    sys.exit(int(unexplained > 0))


if __name__ == "__main__":
    main()
