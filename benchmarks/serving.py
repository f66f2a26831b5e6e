"""Serving latency on one CPU thread: measured against the baselines, and against the cost model."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from common import Overrides, main, medians, seconds_per_batch, show, splits_of, stopwatch, take_turns
from sklearn.datasets import make_classification
from torch import Tensor, nn
from torch.utils.data import TensorDataset
from torchvision import models

import neuroevo
from neuroevo.backends.onnx_modules import exported_module
from neuroevo.cascade.cost import TimeCost
from neuroevo.cascade.models.dense import DenseNetwork
from neuroevo.evolve.search import SearchSettings
from neuroevo.measure.forms import Form, forms_of, serving
from neuroevo.nets.macs import count_macs
from neuroevo.runtimes.cost import HAND_ON
from neuroevo.runtimes.onnx.sessions import session_of

BATCH_SIZES = (1, 32, 256)
PLAIN_ROWS = 512  # a plain model's latency does not depend on the rows, so it is timed on fewer
BUILT_IN = {"MNIST's CNN": (1, 28, 28), "digits' CNN": (1, 8, 8), "32x32 CNN": (3, 32, 32), "MLP": (16,)}


def seconds(arm: tuple[Form, Sequence[Tensor]]) -> float:
    """Return the mean seconds for one of the arm's batches, after a call to warm up."""
    form, batches = arm
    with form.in_force():
        form.run(batches[0])
        return seconds_per_batch(form.run, batches)


def with_argmax(form: Form) -> Form:
    """Make a model that returns scores return labels, as a cascade does."""
    return form._replace(run=lambda x: form.run(x).argmax(1))


def onnx_runner(content: bytes) -> Callable[[np.ndarray], list[Any]]:
    """Load an ONNX model with all of onnxruntime's optimisations. The function returns every output."""
    session = session_of(content)
    name = session.get_inputs()[0].name
    outputs = [output.name for output in session.get_outputs()]
    return lambda x: session.run(outputs, {name: x})


@torch.inference_mode()
def latency_of(run_dir: Path, x: Tensor, batch_sizes: Sequence[int]) -> pd.DataFrame:
    """Time one run on the rows `x`. The result has a row for each batch size."""
    cascade = neuroevo.load(run_dir)
    rivals = [rival["name"] for rival in cascade.report["rivals"] or () if rival["certified"]]
    forms = {f"rival {name}": (serving(neuroevo.load(run_dir, rival=name)), len(x)) for name in rivals}
    forms = {"ours": (serving(cascade), len(x))} | forms
    plain_rows = min(PLAIN_ROWS, len(x))
    for name, form in forms_of(cascade.fallback, x[:2]).items():
        forms[f"PyTorch {name}"] = with_argmax(form), plain_rows
    in_onnx = onnx_runner(exported_module(cascade.fallback, x[:2]).SerializeToString())
    forms["onnxruntime"] = Form(lambda batch: in_onnx(batch.numpy())[0].argmax(1)), plain_rows

    table = {}
    for size in batch_sizes:
        arms = {name: (form, form.batches(x[: n - n % size], size)) for name, (form, n) in forms.items()}
        times = take_turns(arms, seconds, rounds=5).median()
        modelled, _ = TimeCost(size, x[:1]).seconds(cascade, cascade.predict(x).stage.numpy())
        ours = times["ours"]
        table[size] = {"µs a row": 1e6 * ours / size, "modelled / measured": modelled / ours}
        for baseline in ("PyTorch", "onnxruntime", "rival"):
            table[size][f"x {baseline}"] = times.filter(like=baseline).min() / ours
        print(run_dir, f"batch {size}, µs a row:", (1e6 * times / size).round(2).to_dict(), flush=True)
    return pd.DataFrame(table).T


def latency(
    run_dirs: Sequence[Path], *, batch_sizes: Sequence[int] = BATCH_SIZES, overrides: Overrides = ()
) -> None:
    """Time `cascade.predict(x).label` beside the fallback in PyTorch and onnxruntime, and the best rival.

    python benchmarks/serving.py latency RUN_DIR... --set task=mnist data_dir=DATA_DIR

    Give one run for each seed. A run has rivals if it was fitted with `rivals=true`. A cascade is timed on
    all test rows, because its few hard rows take much of its time. PyTorch gets its fastest eager form.
    """
    x = splits_of(overrides)[0].test.x
    show("Medians over the runs, by batch size", medians(latency_of(run, x, batch_sizes) for run in run_dirs))


class Untraceable(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.from_numpy(np.cbrt(x.numpy()))


def small_models() -> None:
    """Time cascades in front of very small models, where the overhead of a call is most of the time.

    The rows are synthetic, in 26 classes. The user's models have random weights, so few rows are easy.
    """
    torch.manual_seed(0)
    x, y = make_classification(8048, 16, n_informative=12, n_classes=26, class_sep=2, random_state=0)
    fitted, timed = torch.tensor(x).float().split(6000)
    rows = TensorDataset(fitted, torch.tensor(y[:6000]))
    layers = {"a user's MLP": nn.ReLU(), "with GELU": nn.GELU(), "not traceable": Untraceable()}
    mlps = {
        name: nn.Sequential(nn.Linear(16, 64), layer, nn.Linear(64, 26)) for name, layer in layers.items()
    }
    search = SearchSettings(generations=10, restarts=1)
    settings = neuroevo.Settings(device="cpu", max_class_loss=1, search=search)  # some classes hardly occur
    table = {}
    for name, model in {"the built-in MLP": None, **mlps}.items():
        cascade = neuroevo.fit_cascade(
            rows, fallback=model, max_disagreement=0.01, settings=settings, verbose=False
        )
        plain = with_argmax(forms_of(cascade.fallback, fitted[:2])["as_is"])
        table[name] = {"stages": ", ".join(stage.name for stage in cascade.stages)}
        for size in BATCH_SIZES:
            arms = {"model": (plain, timed.split(size)), "cascade": (serving(cascade), timed.split(size))}
            times = take_turns(arms, torch.no_grad()(seconds), rounds=9)
            table[name][f"batch {size}"] = (times["model"] / times["cascade"]).median()
    show("How many times faster the cascade is than the model in PyTorch", table)


def cost_model() -> None:
    """Compare the cost model's latency for a fallback alone with the measured latency.

    Its constants were fitted to the built-in networks and five others, and never to those marked unseen.
    """
    networks = {
        name: (DenseNetwork.built_in("cnn" if len(shape) == 3 else "mlp", shape, 10), shape)
        for name, shape in BUILT_IN.items()
    }
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 512, batch_first=True), 2)
    wide = nn.Sequential(nn.Linear(300, 512), nn.GELU(), nn.Linear(512, 256), nn.GELU(), nn.Linear(256, 7))
    networks["unseen: wide MLP"] = wide, (300,)
    networks["unseen: SqueezeNet"] = models.squeezenet1_1(), (3, 48, 48)
    networks["unseen: MobileNetV3"] = models.mobilenet_v3_small(), (3, 48, 48)
    networks["unseen: transformer"] = encoder, (16, 128)

    @torch.inference_mode()
    def measured(network: nn.Module, x: Tensor) -> float:
        times, start = [], time.perf_counter()
        while len(times) < 4 or time.perf_counter() - start < 0.2:
            times.append(stopwatch(partial(network, x)))
        return statistics.median(times[1:])

    table = {}
    for name, (network, shape) in networks.items():
        x = torch.randn(max(BATCH_SIZES), *shape)
        row, call = TimeCost(1, x[:1]).of_model(network.eval(), count_macs(network, x))
        table[name] = {n: (call - HAND_ON + n * row) / measured(network, x[:n]) for n in BATCH_SIZES}
    show("Modelled over measured latency, by batch size", table)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(latency, small_models, cost_model)
