"""Cascades in front of four trained models, with no labels, beside the plain ways to speed those up.

python benchmarks/own_models.py DATA_DIR RUNS_DIR [--models NAME...] [--seeds 0 1 2] [--fit-only]

Each run that RUNS_DIR lacks is fitted with the default settings. Then the arms take turns on one thread, on
its test rows, and each gives labels; for text each also tokenises. The plain 8-bit copy is made by
onnxruntime's own quantiser. With deferral, its threshold is set on the very rows that it is timed on, so
that it just keeps the budget there. That favours it, as a certified threshold must leave room.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import onnx
import pandas as pd
import torch
from common import parser_for, run_command

import neuroevo
from neuroevo.backends.onnx_modules import exported, quiet
from neuroevo.core.batches import Batch, take, tensors_of
from neuroevo.data.images import read_image
from neuroevo.measure.forms import forms_of
from neuroevo.nets.margin import margin
from neuroevo.runtimes.onnx.sessions import imported, session_of

ROUNDS, RANGE_ROWS = 3, 128
EXAMPLES = Path(__file__).parents[1] / "examples"


class Job(NamedTuple):
    overrides: str
    batch_size: int
    rows: int  # that a cascade is timed on; a plain model gets fewer, as its time hardly depends on them
    read: Callable[[Path, list[Any], neuroevo.Cascade], Any]  # the rows of these ids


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
            [read_image(data / "cifar10-jpeg/test" / one, (3, 32, 32)) for one in ids]
        ),
    ),
    "resnet18": Job(
        "task=image_folder task.path={data}/photos fallback=hub fallback.name=timm/resnet18.a1_in1k "
        "max_disagreement=0.02",
        32,
        384,
        lambda data, ids, cascade: cascade.encode([data / "photos" / one for one in ids]),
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
    names = [one.name for one in session.get_inputs()]
    return lambda x: torch.from_numpy(
        session.run(None, {one: tensors_of(x)[one].numpy() for one in names})[0]
    )


def plain_int8(model: onnx.ModelProto, batches: list[Batch]) -> onnx.ModelProto:
    """Static for convolutions and dynamic for a transformer, as onnxruntime's manual advises."""
    quantisation = imported("onnxruntime.quantization")
    del model.graph.value_info[:]
    with tempfile.TemporaryDirectory() as folder, quiet():
        path = Path(folder, "int8.onnx")
        if any(node.op_type == "Conv" for node in model.graph.node):
            feeds = ({"x": part.numpy()} for part in torch.cat(batches)[:RANGE_ROWS].split(8))
            reader, unsigned = (
                SimpleNamespace(get_next=lambda: next(feeds, None)),
                quantisation.QuantType.QUInt8,
            )
            quantisation.quantize_static(model, path, reader, per_channel=True, activation_type=unsigned)
        else:
            quantisation.quantize_dynamic(model, path, ["MatMul"], per_channel=True)
        return onnx.load(path)


def seconds(run: Callable[[Any], Any], batches: list[Any]) -> float:
    run(batches[0])
    start = time.perf_counter()
    for batch in batches:
        run(batch)
    return (time.perf_counter() - start) / len(batches)


@torch.no_grad()
def timed(job: Job, data: Path, folder: Path) -> dict[str, float]:
    cascade, table = neuroevo.load(folder, trust_code=True), pd.read_csv(folder / "test_results.csv")
    table = table.sample(job.rows, random_state=0)
    rows, size, report, model = (
        job.read(data, table["id"].tolist(), cascade),
        job.batch_size,
        cascade.report,
        cascade.fallback,
    )
    given = [rows[start : start + size] for start in range(0, len(rows), size)]
    encode = (lambda x: x) if isinstance(rows, torch.Tensor) else lambda texts: cascade.encode(list(texts))
    batches, few = list(map(encode, given)), given[: max(len(given) // 6, 2)]

    traced = exported(model, encode(rows[:2]), cascade.signature.layout)
    floats, int8 = in_onnxruntime(traced), in_onnxruntime(plain_int8(traced, batches))
    scores = torch.cat([int8(batch) for batch in batches])
    differs = np.array(cascade.classes)[scores.argmax(1)] != table["fallback"].astype(str).to_numpy()
    margins, order = margin(scores, scores.shape[1]).sort(descending=True)
    kept = int((differs[order].cumsum() <= report["guarantee"]["max_disagreement"] * len(rows)).sum())
    threshold = margins[kept] if kept < len(rows) else -1

    def deferring(x: Batch) -> torch.Tensor:
        found = int8(x)
        if len(left := (margin(found, found.shape[1]) <= threshold).nonzero()[:, 0]):
            found[left] = model(take(x, left))
        return found

    def labels(run: Callable[[Batch], Any]) -> Callable[[Any], Any]:
        return lambda x: getattr(found := run(encode(x)), "logits", found).argmax(1)

    times = []
    for _ in range(ROUNDS):
        taken = {"cascade": seconds(lambda x: cascade.predict(encode(x)).label, given)}
        for name, form in forms_of(model, encode(rows[:2])).items():
            own = [form.batches(one, size)[0] for one in few] if isinstance(rows, torch.Tensor) else few
            with form.in_force():
                taken[f"PyTorch {name}"] = seconds(labels(form.run), own)
        plain = {"onnxruntime": (floats, few), "plain int8": (int8, few), "with deferral": (deferring, given)}
        times.append(taken | {name: seconds(labels(run), own) for name, (run, own) in plain.items()})
    median = pd.DataFrame(times).median()
    base, fit = median.filter(like="PyTorch").min(), json.loads(folder.with_suffix(".json").read_text())
    modelled = report["cost"]["modelled_seconds"] if size == report["cost"]["batch_size"] else np.nan
    print(folder, ", ".join(stage.name for stage in cascade.stages), flush=True)
    return {
        "PyTorch, ms": 1e3 * base,
        **{f"x {name}": base / median[name] for name in ("cascade", *plain)},
        "cascade differs, %": 100 * report["test"]["disagreement"],
        "plain int8 differs, %": 100 * differs.mean(),
        "modelled / measured": modelled / median["cascade"],
        **fit,
    }


def main() -> None:
    parser = parser_for(__doc__, seeds=3)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--models", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--fit-only", action="store_true")
    parser.add_argument("--batch-size", type=int, help="to time, in place of each model's own")
    arguments = parser.parse_args()
    os.environ["PYTHONPATH"] = str(EXAMPLES)
    sys.path.append(str(EXAMPLES))
    torch.set_num_threads(1)
    for name in arguments.models:
        job, folders = JOBS[name], [arguments.runs / f"{name}{seed}" for seed in arguments.seeds]
        job = job._replace(batch_size=arguments.batch_size or job.batch_size)
        for seed, folder in zip(arguments.seeds, folders, strict=True):
            if not (folder / "report.json").exists():
                overrides = [one.format(data=arguments.data_dir) for one in job.overrides.split()]
                overrides += ["keep_rows=true", f"seed={seed}"]  # the first keeps the ids of the test rows
                _, wall, memory = run_command([*overrides, *arguments.set], folder)
                folder.with_suffix(".json").write_text(json.dumps({"fit, min": wall / 60, "fit, GB": memory}))
        if not arguments.fit_only:
            table = pd.DataFrame([timed(job, arguments.data_dir, one) for one in folders], arguments.seeds).T
            print(f"{name}, batch {job.batch_size}:\n{table.assign(median=table.median(axis=1)).round(2)}\n")


if __name__ == "__main__":
    main()
