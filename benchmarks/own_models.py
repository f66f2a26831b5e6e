"""Cascades in front of four trained models, with no labels, beside the plain ways to speed those up.

python benchmarks/own_models.py DATA_DIR RUNS_DIR [--models NAME...] [--seeds 0 1 2] [--fit-only]

A run that RUNS_DIR lacks is fitted with the default settings. Then the arms take turns on its test rows, on
one thread. Each arm gives labels, and for text it also tokenises. The plain int8 model is made by
onnxruntime's own quantiser. With deferral, its threshold is set on the rows that it is timed on, so that it
just keeps the budget there. That favours it, because a certified threshold must leave room for chance.
`--batch-size` is used for timing, in place of each model's own.
"""

import json
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import numpy as np
import onnx
import pandas as pd
import torch
from common import Overrides, Seeds, main, run_command, seconds_per_batch, show

import neuroevo
from neuroevo.core.batches import Batch, take, tensors_of
from neuroevo.data.images import read_image
from neuroevo.measure.forms import forms_of
from neuroevo.nets.margin import margin
from neuroevo.runtimes.model import exported
from neuroevo.runtimes.onnx.sessions import imported, session_of

ROUNDS = 3
RANGE_ROWS = 128  # the rows from which static quantisation takes its ranges
EXAMPLES = Path(__file__).parents[1] / "examples"


class Job(NamedTuple):
    overrides: str
    batch_size: int
    rows: int  # to time a cascade on. A plain model gets fewer, as its time hardly depends on them
    read: Callable[[Path, list[Any], neuroevo.Cascade], Any]  # reads the rows that have these ids


JOBS = {
    "distilbert": Job(
        "task=text task.path={data}/sentences.txt fallback=hub max_disagreement=0.01 "
        "fallback.name=distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        1,
        800,
        lambda data, ids, _: np.array(["", *(data / "sentences.txt").read_text().split("\n")], object)[ids],
    ),
    "resnet20": Job(
        "task=image_folder task.path={data}/cifar10-jpeg/train task.held_out={data}/cifar10-jpeg/test "
        "fallback=custom max_disagreement=0.01 "
        "fallback.model._target_=resnet20.ResNet20 fallback.transform._target_=resnet20.normalise "
        "fallback.weights={data}/resnet20-12fca82f.th",
        32,
        3616,
        lambda data, ids, _: torch.stack(
            [read_image(data / "cifar10-jpeg/test" / i, (3, 32, 32)) for i in ids]
        ),
    ),
    "resnet18": Job(
        "task=image_folder task.path={data}/photos fallback=hub fallback.name=timm/resnet18.a1_in1k "
        "max_disagreement=0.02",
        32,
        384,
        lambda data, ids, cascade: cascade.encode([data / "photos" / name for name in ids]),
    ),
    "spoken_digits": Job(
        "task=torch task.dataset._target_=spoken_digits.clips task.dataset.path={data}/spoken-digits.npz "
        "fallback=custom fallback.model._target_=spoken_digits.network max_disagreement=0.01 "
        "fallback.weights={data}/spoken-digits-cnn.safetensors",
        32,
        576,
        lambda data, ids, _: torch.from_numpy(np.load(data / "spoken-digits.npz")["x"][ids]) / 127,
    ),
}


def in_onnxruntime(model: onnx.ModelProto) -> Callable[[Batch], torch.Tensor]:
    session = session_of(model.SerializeToString())
    names = [argument.name for argument in session.get_inputs()]

    def run(x: Batch) -> torch.Tensor:
        return torch.from_numpy(session.run(None, {name: tensors_of(x)[name].numpy() for name in names})[0])

    return run


def plain_int8(model: onnx.ModelProto, batches: list[Batch]) -> onnx.ModelProto:
    """Quantise convolutions statically and a transformer dynamically, as onnxruntime's manual advises."""
    quantisation = imported("onnxruntime.quantization")
    del model.graph.value_info[:]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "int8.onnx")
        if any(node.op_type == "Conv" for node in model.graph.node):
            feeds = ({"x": part.numpy()} for part in torch.cat(batches)[:RANGE_ROWS].split(8))
            reader = SimpleNamespace(get_next=lambda: next(feeds, None))
            unsigned = quantisation.QuantType.QUInt8
            quantisation.quantize_static(model, path, reader, per_channel=True, activation_type=unsigned)
        else:
            quantisation.quantize_dynamic(model, path, ["MatMul"], per_channel=True)
        return onnx.load(path)


def seconds(run: Callable[[Any], Any], batches: list[Any]) -> float:
    run(batches[0])
    return seconds_per_batch(run, batches)


@torch.no_grad()
def timed(job: Job, data: Path, folder: Path) -> dict[str, float]:
    """Time one run's cascade, and the plain ways to speed up its model."""
    cascade = neuroevo.load(folder, trust_code=True)
    table = pd.read_csv(folder / "test_results.csv").sample(job.rows, random_state=0)
    rows = job.read(data, table["id"].tolist(), cascade)
    size = job.batch_size
    report = cascade.report
    model = cascade.fallback
    given = [rows[start : start + size] for start in range(0, len(rows), size)]
    encode = (lambda x: x) if isinstance(rows, torch.Tensor) else lambda texts: cascade.encode(list(texts))
    batches = list(map(encode, given))
    few = given[: max(len(given) // 6, 2)]

    traced = exported(model, encode(rows[:2]), cascade.signature.layout)
    floats = in_onnxruntime(traced)
    int8 = in_onnxruntime(plain_int8(traced, batches))
    scores = torch.cat([int8(batch) for batch in batches])
    differs = np.array(cascade.classes)[scores.argmax(1)] != table["fallback"].astype(str).to_numpy()
    margins, order = margin(scores, scores.shape[1]).sort(descending=True)
    kept = int((differs[order].cumsum() <= report["guarantee"]["max_disagreement"] * len(rows)).sum())
    threshold = margins[kept] if kept < len(rows) else -1

    def deferring(x: Batch) -> torch.Tensor:
        logits = int8(x)
        unsure = (margin(logits, logits.shape[1]) <= threshold).nonzero()[:, 0]
        if len(unsure):
            logits[unsure] = model(take(x, unsure))
        return logits

    def labels(run: Callable[[Batch], Any]) -> Callable[[Any], Any]:
        return lambda x: getattr(output := run(encode(x)), "logits", output).argmax(1)

    times = []
    for _ in range(ROUNDS):
        taken = {"cascade": seconds(lambda x: cascade.predict(encode(x)).label, given)}
        for name, form in forms_of(model, encode(rows[:2])).items():
            own = [form.batches(batch, size)[0] for batch in few] if isinstance(rows, torch.Tensor) else few
            with form.in_force():
                taken[f"PyTorch {name}"] = seconds(labels(form.run), own)
        plain = {"onnxruntime": (floats, few), "plain int8": (int8, few), "with deferral": (deferring, given)}
        times.append(taken | {name: seconds(labels(run), own) for name, (run, own) in plain.items()})
    median = pd.DataFrame(times).median()
    base = median.filter(like="PyTorch").min()
    modelled = report["cost"]["modelled_seconds"] if size == report["cost"]["batch_size"] else np.nan
    print(folder, ", ".join(stage.name for stage in cascade.stages), flush=True)
    return {
        "PyTorch, ms": 1e3 * base,
        **{f"x {name}": base / median[name] for name in ("cascade", *plain)},
        "cascade differs, %": 100 * report["test"]["disagreement"],
        "plain int8 differs, %": 100 * differs.mean(),
        "modelled / measured": modelled / median["cascade"],
        **json.loads(folder.with_suffix(".json").read_text()),
    }


def own_models(
    data_dir: Path,
    runs_dir: Path,
    *,
    models: Sequence[Literal[*JOBS]] = tuple(JOBS),
    seeds: Seeds = range(3),
    fit_only: bool = False,
    batch_size: int | None = None,
    overrides: Overrides = (),
) -> None:
    os.environ["PYTHONPATH"] = str(EXAMPLES)
    sys.path.append(str(EXAMPLES))
    for name in models:
        job = JOBS[name]._replace(batch_size=batch_size or JOBS[name].batch_size)
        folders = {seed: runs_dir / f"{name}{seed}" for seed in seeds}
        for seed, folder in folders.items():
            if not (folder / "report.json").exists():
                settings = [word.format(data=data_dir) for word in job.overrides.split()]
                settings += ["keep_rows=true", f"seed={seed}"]  # the first keeps the ids of the test rows
                _, wall, memory = run_command([*settings, *overrides], folder)
                folder.with_suffix(".json").write_text(json.dumps({"fit, min": wall / 60, "fit, GB": memory}))
        if not fit_only:
            table = pd.DataFrame({seed: timed(job, data_dir, folder) for seed, folder in folders.items()})
            show(f"{name}, batch {job.batch_size}", table.assign(median=table.median(axis=1)))


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(own_models)
