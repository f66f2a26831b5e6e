"""Time an MNIST run on a card: `predict(x).label` compiled, the same in plain PyTorch, and the CNN alone.

python benchmarks/serving_cuda.py RUN_DIR DATA_DIR

The test images are already on the card, repeated for the largest batch, and each call waits for its labels.
A figure is the mean over different batches, in the median of five passes.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torchvision.datasets import MNIST

import neuroevo

BATCH_SIZES = (1, 32, 256, 4096, 65_536)
MOST_BATCHES, PASSES = 100, 5


def microseconds(labels_of: Callable[[Tensor], Tensor], batches: Sequence[Tensor]) -> float:
    passes = []
    for _ in range(1 + PASSES):  # the first only warms up
        start = time.perf_counter()
        for batch in batches:
            labels_of(batch)
            torch.cuda.synchronize()
        passes.append(time.perf_counter() - start)
    return 1e6 * statistics.median(passes[1:]) / len(batches)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run_dir", type=Path)
    parser.add_argument("data_dir", type=Path)
    arguments = parser.parse_args()
    x = MNIST(arguments.data_dir, train=False).data[:, None] / 255
    compiled, eager = neuroevo.load(arguments.run_dir), neuroevo.load(arguments.run_dir)
    eager.compiled = False
    expected = torch.cat([eager.predict(batch).label for batch in x.split(1000)])
    order = torch.arange(max(BATCH_SIZES)) % len(x)
    x, expected, compiled, eager = x.cuda()[order], expected[order].cuda(), compiled.cuda(), eager.cuda()
    compiled.predict(x[:1])
    if not compiled._compiled:
        sys.exit("Triton could not compile the cascade. `pytest tests/kernels --log-level=DEBUG` shows why.")
    arms = (
        lambda batch: compiled.predict(batch).label,
        lambda batch: eager.predict(batch).label,
        lambda batch: eager.fallback(batch).argmax(1),
    )
    print(torch.cuda.get_device_name())
    print("| Batch | Compiled, µs | Eager, µs | CNN, µs | CNN / compiled | Labels unlike the CPU's |")
    print("|---|---|---|---|---|---|")
    agreed = True
    for size in BATCH_SIZES:
        batches = x.split(size)[:MOST_BATCHES]
        found = torch.cat([arms[0](batch) for batch in batches])
        differing = int((found != expected[: len(found)]).sum())
        agreed &= not differing
        ours, plain, cnn = (microseconds(arm, batches) for arm in arms)
        times = f"{ours:,.0f} | {plain:,.0f} | {cnn:,.0f} | {cnn / ours:.2f}x"
        print(f"| {size:,} | {times} | {differing} of {len(found):,} |", flush=True)
    if not agreed:
        sys.exit("Some labels differ from the CPU's.")


if __name__ == "__main__":
    main()
