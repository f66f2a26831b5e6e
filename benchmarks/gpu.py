"""Cascades on a GPU: their speed and energy, and whether they give the same answers as on the CPU."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import partial
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pandas as pd
import torch
from common import main, mnist_test_images, show, stopwatch, take_turns
from torch import Tensor, nn
from torch.utils.data import TensorDataset
from torchvision.datasets import MNIST

import neuroevo
from neuroevo.cascade.cost import ServeSettings
from neuroevo.cascade.models.weights import load_weights
from neuroevo.core.batches import Batch, first_of
from neuroevo.data.images import read_image
from neuroevo.evolve.tuners.hybrid import HybridTuner
from neuroevo.measure.energy import NoReading, counter_for, energy_window
from neuroevo.measure.latency import synchronise

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
EXAMPLES = Path(__file__).parents[1] / "examples"
WARM_UP_ROUNDS = 3  # for compiling, and for capturing CUDA graphs
ROUNDS = 5
ENERGY_SECONDS = 2.0
TEXT_GROUP = 64  # the baselines also run texts in groups of this many, of like length
LENGTH_STEP = 16  # their lengths are rounded up to a multiple of this, so that few CUDA graphs are needed


class Workload(NamedTuple):
    """The rows to fit a cascade on, the other arguments of `fit_cascade`, and other rows to time it on."""

    log: Any
    arguments: dict[str, Any]
    timed: Any


def sentences(data: Path, n_fitted: int, n_timed: int, device: str) -> Workload:
    """A folder DATA_DIR/distilbert is used in place of the hub, which a GPU machine may not reach."""
    lines = (data / "sentences.txt").read_text().splitlines()
    model = data / "distilbert" if (data / "distilbert").is_dir() else DISTILBERT
    return Workload(
        lines[:-n_timed][:n_fitted], {"fallback": model, "max_disagreement": 0.01}, lines[-n_timed:]
    )


def small_photos(data: Path, n_fitted: int, n_timed: int, device: str) -> Workload:
    sys.path.append(str(EXAMPLES))
    import resnet20

    def images(part: str, count: int) -> Tensor:
        paths = sorted((data / "cifar10-jpeg" / part).glob("*/*"))
        chosen = torch.randperm(len(paths), generator=torch.Generator().manual_seed(0))[:count]
        return torch.stack([read_image(paths[number], (3, 32, 32)) for number in chosen])

    model = resnet20.ResNet20()
    load_weights(model, data / "resnet20-12fca82f.th", None)
    # The normalisation is a layer, because a CUDA graph cannot copy its constants from the host.
    scaling = nn.BatchNorm2d(3, eps=1e-12, affine=False)
    scaling.running_mean = torch.tensor(resnet20.MEAN)
    scaling.running_var = torch.tensor(resnet20.DEVIATION) ** 2
    arguments = {"fallback": nn.Sequential(scaling, model).eval().to(device), "max_disagreement": 0.01}
    return Workload(images("train", n_fitted), arguments, images("test", n_timed))


def digits(data: Path, n_fitted: int, n_timed: int, device: str) -> Workload:
    train = MNIST(data)
    log = TensorDataset(train.data[:n_fitted, None] / 255, train.targets[:n_fitted])
    return Workload(log, {}, mnist_test_images(data)[:n_timed])


WORKLOADS = {"distilbert": sentences, "resnet20": small_photos, "mnist": digits}


def in_groups(run: Callable[[Batch], Tensor], batch: dict[str, Tensor]) -> Tensor:
    """Run texts that are padded on the right in groups of like length."""
    lengths, order = batch["attention_mask"].sum(1).sort()
    longest = [int(group[-1]) for group in lengths.cpu().split(TEXT_GROUP)]
    labels = []
    for rows, length in zip(order.split(TEXT_GROUP), longest, strict=True):
        width = -(-length // LENGTH_STEP) * LENGTH_STEP
        labels.append(run({name: tensor[rows, :width] for name, tensor in batch.items()}))
    return torch.cat(labels)[order.argsort()]


def baselines(
    cascade: neuroevo.Cascade, batch: Batch, compiles: bool
) -> dict[str, Callable[[Batch], Tensor]]:
    """Return the ways to get the fallback's labels in half precision: eager, and from `torch.compile`."""
    dtype = torch.float16 if first_of(batch).is_cuda else torch.bfloat16
    model = deepcopy(getattr(cascade.fallback, "model", cascade.fallback)).eval()
    model.to(dtype=dtype, memory_format=torch.channels_last)

    def labels(x: Batch) -> Tensor:
        if isinstance(x, Tensor):
            return model(x.to(dtype, memory_format=torch.channels_last)).argmax(1)
        return model(**x).logits.argmax(1)

    arms = {"eager": labels}
    if compiles:
        graphed = torch.compile(labels, mode="reduce-overhead")
        arms["compiled"] = torch.compile(labels)
        arms["compiled with CUDA graphs"] = lambda x: graphed(x).clone()  # the next call overwrites a result
    if not isinstance(batch, Tensor):
        arms |= {f"{name}, in groups": partial(in_groups, run) for name, run in arms.items()}
    return arms


def speed_and_energy(
    cascade: neuroevo.Cascade, batches: list[Batch], compiles: bool, rounds: int
) -> pd.DataFrame:
    """Time the cascade and its baselines. Each call waits for its labels."""
    device = first_of(batches[0]).device
    arms = {"cascade": lambda x: cascade.predict(x).label, **baselines(cascade, batches[0], compiles)}

    def call(run: Callable[[Batch], Tensor], batch: Batch) -> None:
        run(batch)
        synchronise(device)

    def milliseconds(run: Callable[[Batch], Tensor]) -> float:
        return 1e3 * sum(stopwatch(partial(call, run, batch)) for batch in batches) / len(batches)

    times = take_turns(arms, milliseconds, WARM_UP_ROUNDS + rounds)[WARM_UP_ROUNDS:].median()
    table = pd.DataFrame({"ms a batch": times, "speed": times.drop("cascade").min() / times})
    expected = torch.cat([cascade.fallback(batch).argmax(1) for batch in batches])
    for name, run in arms.items():
        table.loc[name, "differs, %"] = (
            100 * (torch.cat(list(map(run, batches))) != expected).float().mean().item()
        )
        with suppress(NoReading), counter_for(device) as counter:
            turns = cycle(batches)
            joules, calls, _ = energy_window(counter, lambda: call(run, next(turns)), ENERGY_SECONDS)  # noqa: B023
            table.loc[name, f"mJ a batch ({counter.source})"] = 1e3 * joules / calls
    return table


def compare(
    data_dir: Path,
    runs_dir: Path,
    *,
    models: Sequence[Literal[*WORKLOADS]] = tuple(WORKLOADS),
    device: str = "cuda",
    batch_size: int = 256,
    fitted_rows: int = 60_000,
    timed_rows: int = 4096,
    rounds: int = ROUNDS,
    no_compile: bool = False,
    plan_seconds: float | None = None,
) -> None:
    """Fit cascades on the device, and time them beside the best of eager and compiled half precision.

    "speed" is relative to the fastest baseline. The timed rows are not in the fit, and are already on the
    device, so tokenising is not counted. Energy is shown if its counter can be read. An interrupted fit goes
    on from its checkpoints. `--device cpu` runs the same code in bfloat16, which says nothing about a GPU.
    """
    for name in models:
        work = WORKLOADS[name](data_dir, fitted_rows, timed_rows, device)
        folder = runs_dir / f"{name}-{device}-{batch_size}"
        if not (folder / "report.json").exists():
            settings = neuroevo.Settings(
                device=device,
                serve=ServeSettings(batch_size=batch_size, runtime="torch"),
                tuner=HybridTuner() if find_spec("cma") else HybridTuner(cma_evaluations=0),
                plan_seconds=plan_seconds,
            )
            neuroevo.fit_cascade(work.log, **work.arguments, settings=settings, run_dir=folder)
        fallback = work.arguments.get("fallback")
        cascade = neuroevo.load(folder, fallback if isinstance(fallback, nn.Module) else None).to(device)
        parts = [work.timed[start : start + batch_size] for start in range(0, timed_rows, batch_size)]
        batches = [part.to(device) if isinstance(part, Tensor) else cascade.encode(part) for part in parts]
        with torch.no_grad():
            table = speed_and_energy(cascade, batches, not no_compile, rounds)
        stages = ", ".join(stage.name for stage in cascade.stages) or "no stages"
        show(f"{name} on {device}, batch {batch_size}: {stages}", table, decimals=3)


@torch.inference_mode()
def latency(run_dir: Path, data_dir: Path) -> None:
    """Time an MNIST run's `predict(x).label` compiled and in plain PyTorch, and its CNN alone.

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
    for convolutions, products in ((True, False), (False, False), (True, True)):  # PyTorch's default is first
        torch.backends.cudnn.allow_tf32 = convolutions
        torch.backends.cuda.matmul.allow_tf32 = products
        cascade = neuroevo.load(run_dir).cuda()  # a CUDA graph keeps the arithmetic that it was captured with
        table = pd.DataFrame()
        for size in (32, len(x)):
            for name, values in answers(cascade, x.cuda(), size).items():
                gaps = (values - on_cpu[name]).abs()
                table.loc[size, name] = float(gaps.max() if "scores" in name else gaps.count_nonzero())
        title = f"TF32 in convolutions {convolutions}, in matrix products {products}"
        show(f"{title}: rows that differ, or the largest difference in scores", table, decimals=7)


if __name__ == "__main__":
    main(compare, latency, agreement)
