"""`cascade.predict(x).label` beside the fallback in PyTorch and in onnxruntime, and the best rival.

python benchmarks/serving.py RUN_DIR... --set task=mnist data_dir=DATA_DIR [--rivals FOLDER...]

Give one run for each seed, and their task. The arms take turns on one thread, and each gives labels.
A cascade goes through all the test rows, since its few hard ones take much of its time. The fallback alone
has its fastest eager form. The rivals are each run's own, or those in folders from rivals.py, in that order.
"""

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import configured, parser_for
from latency import session_of

import neuroevo
from neuroevo.backends.onnx_modules import exported_module
from neuroevo.cascade.cost import TimeCost
from neuroevo.data.splitter import Splitter
from neuroevo.measure.forms import Form, forms_of

ROUNDS, PLAIN_ROWS = 5, 512  # a plain model's time does not depend on the rows


def seconds(form: Form, batches: tuple[torch.Tensor, ...]) -> float:
    with form.in_force():
        form.run(batches[0])
        start = time.perf_counter()
        for batch in batches:
            form.run(batch)
        return (time.perf_counter() - start) / len(batches)


def then(form: Form, labels: Callable) -> Form:
    return form._replace(run=lambda x: labels(form.run(x)))


@torch.inference_mode()
def one_run(folder: Path, rivals: Path, x: torch.Tensor, sizes: list[int]) -> dict[int, dict[str, float]]:
    cascade = neuroevo.load(folder)
    names = [one["name"] for one in neuroevo.load(rivals).report["rivals"] or () if one["certified"]]
    cascades = {"ours": cascade} | {f"rival {name}": neuroevo.load(rivals, rival=name) for name in names}
    arms = {name: then(Form(one.predict), lambda out: out.label) for name, one in cascades.items()}
    for name, form in forms_of(cascade.fallback, x[:2]).items():
        arms[f"PyTorch {name}"] = then(form, lambda scores: scores.argmax(1))
    arms["onnxruntime"] = then(
        session_of(exported_module(cascade.fallback, x[:2]), 1), lambda out: out[0].argmax(1)
    )

    figures = {}
    for size in sizes:
        counts = {name: len(x) if name in cascades else min(PLAIN_ROWS, len(x)) for name in arms}
        batches = {
            name: arms[name].batches(x[: count - count % size], size) for name, count in counts.items()
        }
        rounds = [{name: seconds(form, batches[name]) for name, form in arms.items()} for _ in range(ROUNDS)]
        times = pd.DataFrame(rounds).median()
        best = {kind: times.filter(like=kind).min() for kind in ("PyTorch", "onnxruntime", "rival")}
        modelled, _ = TimeCost(size, x[:1]).seconds(cascade, cascade.predict(x).stage.numpy())
        figures[size] = {
            "µs a row": 1e6 * times["ours"] / size,
            "modelled / measured": modelled / times["ours"],
        }
        figures[size] |= {f"x {kind}": taken / times["ours"] for kind, taken in best.items()}
        print(folder, f"batch {size}, µs a row:", (1e6 * times / size).round(2).to_dict(), flush=True)
    return figures


def main() -> None:
    parser = parser_for(__doc__, data=False)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--rivals", type=Path, nargs="+")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 32, 256])
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    task, settings = configured(arguments.set)
    splitter = Splitter(task, settings.split)
    x = splitter.splits(splitter.parts(calibrate=True, test=True)).test.x
    pairs = zip(arguments.runs, arguments.rivals or arguments.runs, strict=True)
    runs = [pd.DataFrame(one_run(*pair, x, arguments.batch_sizes)) for pair in pairs]
    medians = pd.DataFrame(np.median(runs, axis=0), runs[0].index, runs[0].columns)
    print(f"Medians of {len(runs)} run(s), by batch size:\n{medians.round(2).to_string()}")


if __name__ == "__main__":
    main()
