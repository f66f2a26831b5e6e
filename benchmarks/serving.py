"""Serving latency on one CPU thread: measured against the baselines, and against the cost model."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import cycle, pairwise, product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from common import Overrides, main, medians, seconds_per_batch, show, splits_of, take_turns
from sklearn.datasets import make_classification
from torch import Tensor, nn
from torch.utils.data import TensorDataset
from torchvision import models

import neuroevo
from neuroevo.backends.onnx_modules import exported_module
from neuroevo.cascade.combination import Combination
from neuroevo.cascade.cost import TimeCost
from neuroevo.cascade.group import Member
from neuroevo.cascade.guard import Guard
from neuroevo.cascade.models.dense import DenseNetwork
from neuroevo.cascade.module import Cascade
from neuroevo.cascade.signature import Signature
from neuroevo.cascade.stage import ANSWERS_ALL, StageSpec
from neuroevo.evolve.search import SearchSettings
from neuroevo.measure.forms import Form, forms_of, serving
from neuroevo.runtimes.latency import LatencyTable
from neuroevo.runtimes.model_timer import ModelTimer
from neuroevo.runtimes.onnx.sessions import session_of
from neuroevo.runtimes.sparse import graph_of_layers

BATCH_SIZES = (1, 32, 256)
PLAIN_ROWS = 512  # a plain model's latency does not depend on the rows, so it is timed on fewer
BUILT_IN = {"MNIST's CNN": (1, 28, 28), "digits' CNN": (1, 8, 8), "32x32 CNN": (3, 32, 32), "MLP": (16,)}
# The sizes of the layers, the share of the edges that exist, and the activation.
SPARSE_NETS = {
    "16-8-3": ((16, 8, 3), 0.5, "tanh"),
    "64-32-10": ((64, 32, 10), 0.3, "relu"),
    "784-48-10": ((784, 48, 10), 0.05, "relu"),
    "784-256-64-10": ((784, 256, 64, 10), 0.1, "relu"),
    "100-128-128-26": ((100, 128, 128, 26), 0.2, "sigmoid"),
}
TIMED_ROWS = 1024
ROUND_SECONDS = 0.03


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
    session = session_of(content, torch.get_num_threads())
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
        modelled, _ = TimeCost(size, x, LatencyTable()).seconds(cascade, cascade.predict(x).stage.numpy())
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


def cost_model(*, rounds: int = 5) -> None:
    """Compare the cost model with the clock, for 8 fallbacks and 5 sparse nets at 3 batch sizes.

    Each is timed on changing rows, and the median counts. The table holds minima on one batch, and the
    formula for sparse nets is fitted to other nets. Set NEUROEVO_CACHE_DIR to a new folder to measure anew.
    """
    torch.manual_seed(0)
    networks = {
        name: (DenseNetwork.built_in("cnn" if len(shape) == 3 else "mlp", shape, 10), shape)
        for name, shape in BUILT_IN.items()
    }
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 512, batch_first=True), 2)
    wide = nn.Sequential(nn.Linear(300, 512), nn.GELU(), nn.Linear(512, 256), nn.GELU(), nn.Linear(256, 7))
    networks["wide MLP"] = wide, (300,)
    networks["SqueezeNet"] = models.squeezenet1_1(), (3, 48, 48)
    networks["MobileNetV3"] = models.mobilenet_v3_small(), (3, 48, 48)
    networks["transformer"] = encoder, (16, 128)

    @torch.inference_mode()
    def measured(run: Callable[[Tensor], object], x: Tensor, size: int) -> float:
        batches = cycle(x.split(size))
        times = []
        for _ in range(rounds + 1):
            calls = 0
            start = time.process_time()
            while (spent := time.process_time() - start) < ROUND_SECONDS:
                for _ in range(calls // 8 + 1):  # reading the clock takes as long as a small net
                    run(next(batches))
                    calls += 1
            times.append(spent / calls)
        return statistics.median(times[1:])

    latency = LatencyTable()
    fallbacks: dict[str, dict[int, float]] = defaultdict(dict)
    for (name, (network, shape)), size in product(networks.items(), BATCH_SIZES):
        x = torch.randn(TIMED_ROWS, *shape)
        modelled = size * ModelTimer(latency, x, size).cost(network.eval()).mean(1, size)
        fallbacks[name][size] = modelled / measured(network, x, size)
    nets: dict[str, dict[int, float]] = defaultdict(dict)
    for (name, layers), size in product(SPARSE_NETS.items(), BATCH_SIZES):
        cascade = random_cascade(*layers)
        x = torch.rand(TIMED_ROWS, *cascade.signature.shape)
        modelled = TimeCost(size, x, latency).through(cascade, np.zeros(1, int))
        nets[name][size] = modelled / measured(cascade.predict, x, size)
    for title, table in {"Fallbacks": fallbacks, "Sparse nets": nets}.items():
        errors = np.abs(pd.DataFrame(table).to_numpy() - 1)
        close = f"{(errors <= 0.3).sum()} of {errors.size} are within 30%"
        show(f"{title}: modelled over measured latency, by batch size; {close}", table)


def random_cascade(sizes: Sequence[int], density: float, activation: str) -> Cascade:
    """Return a cascade whose one stage, a sparse perceptron with layers of these sizes, answers every row."""
    layers = [torch.randn(1 + inputs, outputs) for inputs, outputs in pairwise(sizes)]
    layers = [layer * (torch.rand_like(layer) < density) for layer in layers]
    graph = graph_of_layers(layers, [activation] * (len(layers) - 1), sizes[-1])
    signature = Signature(shape=(sizes[0],), classes=tuple(map(str, range(sizes[-1]))), n_outputs=sizes[-1])
    guard = Guard(torch.zeros(1), torch.ones(1))
    spec = StageSpec("net", Combination((0,)), ANSWERS_ALL)
    return Cascade(signature, guard, [Member("net", graph)], [spec], nn.Identity())


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(latency, small_models, cost_model)
