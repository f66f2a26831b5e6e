"""An MNIST run on a GPU: its latency, and whether it gives the same answers as on the CPU."""

from collections.abc import Callable
from pathlib import Path

import pandas as pd
import torch
from common import main, mnist_test_images, show, stopwatch, take_turns
from torch import Tensor

import neuroevo


@torch.inference_mode()
def latency(run_dir: Path, data_dir: Path) -> None:
    """Time `predict(x).label` compiled and in plain PyTorch, and the CNN alone.

    The test images are already on the GPU, and are repeated to fill the largest batch. Each call waits for
    its labels. A figure is the mean over up to 100 batches, in the median of five passes.
    """
    x = mnist_test_images(data_dir)
    compiled = neuroevo.load(run_dir).cuda()
    eager = neuroevo.load(run_dir)
    eager.compiled = False
    order = torch.arange(65_536) % len(x)
    on_cpu = torch.cat([eager.predict(batch).label for batch in x.split(1000)])[order]
    x = x[order].cuda()
    eager.cuda()
    compiled.predict(x[:1])
    if not compiled._compiled:
        raise SystemExit(
            "Triton could not compile the cascade. See `pytest tests/kernels --log-level=DEBUG`."
        )
    arms = {
        "compiled, µs": lambda batch: compiled.predict(batch).label,
        "plain PyTorch, µs": lambda batch: eager.predict(batch).label,
        "CNN, µs": lambda batch: eager.fallback(batch).argmax(1),
    }

    def microseconds(run: Callable[[Tensor], Tensor]) -> float:
        return 1e6 * sum(stopwatch(lambda batch=batch: run(batch)) for batch in batches) / len(batches)

    table = {}
    for size in (1, 32, 256, 4096, len(x)):
        batches = x.split(size)[:100]
        labels = torch.cat([compiled.predict(batch).label for batch in batches]).cpu()
        table[size] = take_turns(arms, microseconds, rounds=6)[1:].median()  # the first pass warms up
        table[size]["labels unlike the CPU's"] = int((labels != on_cpu[: len(labels)]).sum())
    show(f"{torch.cuda.get_device_name()}, by batch size", table, decimals=0)


@torch.no_grad()
def answers(cascade: neuroevo.Cascade, x: Tensor, size: int) -> dict[str, Tensor]:
    predictions = [cascade.predict(batch) for batch in x.split(size)]
    parts = {name: [getattr(batch, name) for batch in predictions] for name in ("label", "stage", "scores")}
    parts["CNN scores"] = [cascade.fallback(batch) for batch in x.split(size)]
    parts["CNN label"] = [scores.argmax(1) for scores in parts["CNN scores"]]
    return {name: torch.cat(batches).cpu() for name, batches in parts.items()}


def agreement(run_dir: Path, data_dir: Path) -> None:
    """Compare labels, stages and scores with the CPU's, with and without TF32 arithmetic."""
    x = mnist_test_images(data_dir)
    on_cpu = answers(neuroevo.load(run_dir), x, 256)
    cascade = neuroevo.load(run_dir).cuda()
    for convolutions, products in ((True, False), (False, False), (True, True)):  # PyTorch's default is first
        torch.backends.cudnn.allow_tf32 = convolutions
        torch.backends.cuda.matmul.allow_tf32 = products
        table = pd.DataFrame()
        for size in (32, len(x)):
            for name, values in answers(cascade, x.cuda(), size).items():
                gaps = (values - on_cpu[name]).abs()
                table.loc[size, name] = float(gaps.max() if "scores" in name else gaps.count_nonzero())
        title = f"TF32 in convolutions {convolutions}, in matrix products {products}"
        show(f"{title}: rows that differ, or the largest difference in scores", table, decimals=7)


if __name__ == "__main__":
    main(latency, agreement)
