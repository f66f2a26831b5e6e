"""Cascades in front of six trained models, with no labels, beside OpenVINO with the same guarantee.

The headline is "x OpenVINO": the speed of the cascade over that of the fastest arm in openvino_rival.py. The
arms take turns on the same rows, and the best round of each counts. Each arm gives labels, and for text it
also tokenises. One thread is timed in CPU time, and several in wall time.

The rival does not depend on the seed, so it is kept in RUNS_DIR/rivals. Its files named groups-*.json hold
timings, so delete those that were written on a busy machine.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import torch
from common import Overrides, Seeds, main, run_command, seconds_per_batch, show, splits_of, take_turns
from openvino_rival import Rival, arrays_of, calibrate, convert, margins_of

import neuroevo
from neuroevo.cascade.models import custom
from neuroevo.data.images import read_image
from neuroevo.data.log import collated
from neuroevo.data.splits import Splits
from neuroevo.measure.forms import forms_of

ROUNDS = 4  # the first also warms up
TIMED_ARMS = 2  # of the rival's arms, those that are expected to be the fastest
PLAIN_SHARE = 6  # a model without deferral is timed on one row in this many, as its time hardly varies
EXAMPLES = Path(__file__).parents[1] / "examples"
COLD_START = """
import json, sys, time
start = time.perf_counter()
import neuroevo, torch
torch.set_num_threads(int(sys.argv[3]))
cascade = neuroevo.load(sys.argv[1], trust_code=True)
loaded = time.perf_counter()
x = torch.load(sys.argv[2])
cascade.predict(x if isinstance(x, torch.Tensor) else cascade.encode(x)).label
first = time.perf_counter() - loaded
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1]
print(json.dumps({"load, s": loaded - start, "first call, s": first, "serving, GB": int(peak) * 1024 / 1e9}))
"""


class Job(NamedTuple):
    model: str  # the name of its rival's folder
    overrides: str
    rows: int  # the most rows to time
    read: Callable[[Path, list[Any], neuroevo.Cascade], Any]  # reads the rows that have these ids
    is_transformer: bool = False
    batch_size: int = 32

    def settings(self, data: Path) -> list[str]:
        words = [word.format(data=data) for word in self.overrides.split()]
        return [*words, f"serve.batch_size={self.batch_size}"]


def read_sentences(data: Path, line_numbers: list[int], _: neuroevo.Cascade) -> list[str]:
    lines = (data / "sentences.txt").read_text().split("\n")
    return [lines[number - 1] for number in line_numbers]


def photo_job(model: str, name: str, is_transformer: bool = False) -> Job:
    return Job(
        model,
        f"task=image_folder task.path={{data}}/photos max_disagreement=0.02 "
        f"fallback=hub fallback.name={name}",
        384,
        lambda data, ids, cascade: cascade.encode([data / "photos" / file for file in ids]),
        is_transformer,
    )


JOBS = {
    "distilbert": Job(
        "distilbert",
        "task=text task.path={data}/sentences.txt fallback=hub max_disagreement=0.01 "
        "fallback.name=distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        800,
        read_sentences,
        is_transformer=True,
    ),
    "resnet20": Job(
        "resnet20",
        "task=image_folder task.path={data}/cifar10-jpeg/train task.held_out={data}/cifar10-jpeg/test "
        "fallback=custom max_disagreement=0.01 "
        "fallback.model._target_=resnet20.ResNet20 fallback.transform._target_=resnet20.normalise "
        "fallback.weights={data}/resnet20-12fca82f.th",
        3616,
        lambda data, ids, _: torch.stack(
            [read_image(data / "cifar10-jpeg/test" / i, (3, 32, 32)) for i in ids]
        ),
    ),
    "spoken_digits": Job(
        "spoken_digits",
        "task=torch task.dataset._target_=spoken_digits.clips task.dataset.path={data}/spoken-digits.npz "
        "fallback=custom fallback.model._target_=spoken_digits.network max_disagreement=0.01 "
        "fallback.weights={data}/spoken-digits-cnn.safetensors",
        576,
        lambda data, ids, _: torch.from_numpy(np.load(data / "spoken-digits.npz")["x"][ids]) / 127,
    ),
    "resnet18": photo_job("resnet18", "timm/resnet18.a1_in1k"),
    "vit_tiny": photo_job("vit_tiny", "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", is_transformer=True),
    "mobilenet": photo_job("mobilenet", "timm/mobilenetv3_large_100.ra_in1k"),
}
JobName = Literal[*JOBS]


def make_rival(job: Job, data: Path, folder: Path) -> Splits:
    """Fill the rival's folder if it is not complete, and return the split that the job's runs use."""
    splits, settings = splits_of(job.settings(data))
    if not (folder / "arms.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        ids = {part: splits.named()[part].ids.tolist() for part in ("validation", "test")}
        (folder / "ids.json").write_text(json.dumps(ids))
        fallback = custom.prepare(settings.fallback, (), splits.validation.x)
        if not (folder / "int8.xml").exists():
            convert(folder, fallback.model, fallback.transform, splits.train.x, job.is_transformer)
        calibrate(folder, fallback, splits, settings.budget, settings.confidence)
    return splits


def some_of(count: int, limit: int, batch_size: int) -> np.ndarray:
    """Return up to `limit` random positions, in a number that fills whole batches."""
    return np.random.default_rng(0).permutation(count)[: min(count, limit) // batch_size * batch_size]


def few_of(batches: list[Any]) -> list[Any]:
    return batches[: max(len(batches) // PLAIN_SHARE, 1)]


def timer(run: Callable[[Any], Any], batches: list[Any]) -> Callable[[], float]:
    return partial(seconds_per_batch, run, batches, cpu_time=torch.get_num_threads() == 1)


def best_seconds(timers: dict[str, Callable[[], float]]) -> pd.Series:
    return take_turns(timers, lambda measure: measure(), ROUNDS).min()


def pytorch_timers(cascade: neuroevo.Cascade, encode: Any, batches: list[Any]) -> dict[str, Any]:
    """Return a timer for each of the ways to run the fallback in eager PyTorch."""

    def seconds(form: Any) -> float:
        def labels(x: Any) -> torch.Tensor:
            outputs = form.run(encode(x))
            return getattr(outputs, "logits", outputs).argmax(1)

        own = [x if isinstance(x, list) else form.batches(x, len(x))[0] for x in batches]
        with form.in_force():
            return timer(labels, own)()

    forms = forms_of(cascade.fallback, encode(batches[0][:2]))
    return {f"PyTorch {name}": partial(seconds, form) for name, form in forms.items()}


def cold_start(folder: Path, batch: Any) -> dict[str, float]:
    """Return the wall time of `load` with its imports, and of the first call, in a new process."""
    with tempfile.NamedTemporaryFile() as file:
        torch.save(batch if isinstance(batch, list) else batch.clone(), file.name)
        command = [sys.executable, "-c", COLD_START, folder, file.name, str(torch.get_num_threads())]
        return json.loads(subprocess.check_output(command).splitlines()[-1])


@torch.no_grad()
def timed(job: Job, data: Path, folder: Path, rivals: Path, part: str, in_full: bool) -> dict[str, float]:
    """Time one run's cascade beside the rival. With `in_full`, also time PyTorch and a cold start."""
    rival_folder = rivals / job.model
    if not (rival_folder / "arms.json").exists():
        make_rival(job, data, rival_folder)
    size = job.batch_size
    cascade = neuroevo.load(folder, trust_code=True)
    all_ids = json.loads((rival_folder / "ids.json").read_text())[part]
    ids = [all_ids[position] for position in some_of(len(all_ids), job.rows, size)]
    rows = job.read(data, ids, cascade)
    batches = [rows[start : start + size] for start in range(0, len(rows), size)]
    encode = cascade.encode if isinstance(rows, list) else lambda x: x
    rival = Rival(rival_folder, list(map(encode, few_of(batches))), torch.get_num_threads())

    def rival_labels(arm: str, x: Any) -> np.ndarray:
        return rival.arms[arm](arrays_of(encode(x))).argmax(1)

    arms = list(rival.arms)[:TIMED_ARMS]
    timers = {arm: timer(partial(rival_labels, arm), batches) for arm in arms}
    timers["cascade"] = timer(lambda x: cascade.predict(encode(x)).label, batches)
    seconds = best_seconds(timers | (pytorch_timers(cascade, encode, few_of(batches)) if in_full else {}))
    best_arm = seconds[arms].idxmin()
    print(f"{folder}: {', '.join(stage.name for stage in cascade.stages)}. OpenVINO: {best_arm}.", flush=True)
    figures = {
        "x OpenVINO": seconds[best_arm] / seconds["cascade"],
        "cascade, ms a row": 1e3 * seconds["cascade"] / size,
        "OpenVINO, ms a row": 1e3 * seconds[best_arm] / size,
    }
    cost = cascade.report["cost"]
    if size == cost["batch_size"] and torch.get_num_threads() == 1:
        figures["modelled / measured"] = cost["modelled_seconds"] / seconds["cascade"]
    if not in_full:
        return figures
    pytorch = seconds.filter(like="PyTorch").min()
    labels = np.concatenate([rival_labels(best_arm, x) for x in batches])
    expected = pd.read_csv(folder / "test_results.csv", index_col="id")["fallback"].astype(str)[ids]
    return figures | {
        "PyTorch, ms a row": 1e3 * pytorch / size,
        "x PyTorch": pytorch / seconds["cascade"],
        "cascade differs, %": 100 * cascade.report["test"]["disagreement"],
        "OpenVINO differs, %": 100 * (np.array(cascade.classes)[labels] != expected).mean(),
        **json.loads(folder.with_suffix(".json").read_text()),
        **cold_start(folder, batches[0]),
    }


def compare(
    data_dir: Path,
    runs_dir: Path,
    *,
    models: Sequence[JobName] = tuple(JOBS),
    seeds: Seeds = range(3),
    fit_only: bool = False,
    batch_size: int | None = None,
    threads: int = 1,
    rival_only: bool = False,
    overrides: Overrides = (),
) -> None:
    """Fit the runs that RUNS_DIR lacks with the default settings, and time each on its test rows.

    `--batch-size` and `--threads` are for the timing, and not for the fit. `--rival-only` leaves out
    PyTorch and the cold start.
    """
    torch.set_num_threads(threads)
    for name in models:
        job = JOBS[name]
        folders = {seed: runs_dir / f"{name}{seed}" for seed in seeds}
        for seed, folder in folders.items():
            if not (folder / "report.json").exists():
                # `keep_rows` keeps the ids of the test rows.
                settings = [*job.settings(data_dir), "keep_rows=true", f"seed={seed}", *overrides]
                _, wall, memory = run_command(settings, folder)
                folder.with_suffix(".json").write_text(json.dumps({"fit, min": wall / 60, "fit, GB": memory}))
        if fit_only:
            continue
        job = job._replace(batch_size=batch_size or job.batch_size)
        figures = partial(
            timed, job, data_dir, rivals=runs_dir / "rivals", part="test", in_full=not rival_only
        )
        table = pd.DataFrame({seed: figures(folder) for seed, folder in folders.items()})
        title = f"{name}, batch {job.batch_size}, threads {threads}"
        show(title, table.assign(median=table.median(axis=1)), decimals=3)


def one_run(
    data_dir: Path,
    rivals_dir: Path,
    model: JobName,
    run_dir: Path,
    *,
    rows: int = 256,
    batch_size: int | None = None,
    threads: int = 1,
) -> None:
    """Time one run beside the rival on a few validation rows, which is the check to use while tuning."""
    torch.set_num_threads(threads)
    job = JOBS[model]._replace(rows=rows, batch_size=batch_size or JOBS[model].batch_size)
    figures = timed(job, data_dir, run_dir, rivals_dir, "validation", in_full=False)
    show(f"batch {job.batch_size}, threads {threads}", {model: figures}, decimals=3)


def rival_alone(
    data_dir: Path,
    rivals_dir: Path,
    *,
    models: Sequence[JobName] = tuple(JOBS),
    rows: int = 256,
    batch_size: int | None = None,
    threads: int = 1,
) -> None:
    """Time each precision and the best arms of the rival on validation rows, without tokenising."""
    torch.set_num_threads(threads)
    for name in models:
        job = JOBS[name]
        size = batch_size or job.batch_size
        x = make_rival(job, data_dir, rivals_dir / job.model).validation.x
        batches = [collated(x[part]) for part in some_of(len(x), rows, size).reshape(-1, size)]
        rival = Rival(rivals_dir / job.model, few_of(batches), threads)
        arrays = list(map(arrays_of, batches))
        scores = {name: np.concatenate(list(map(form, arrays))) for name, form in rival.forms.items()}
        labels = scores["float32"].argmax(1)
        table = {
            name: {"rows a call": form.group, "differs, %": 100 * (scores[name].argmax(1) != labels).mean()}
            for name, form in rival.forms.items()
        }
        timers = {name: timer(form, few_of(arrays)) for name, form in rival.forms.items()}
        for arm_name, arm in list(rival.arms.items())[:TIMED_ARMS]:
            margins = margins_of(scores[arm_name.partition(",")[0]])
            table[arm_name] = {"deferred, %": 100 * (margins <= arm.threshold).mean()}
            timers[arm_name] = timer(arm, arrays)
        milliseconds = 1e3 * best_seconds(timers) / size
        table = {row: {"ms a row": milliseconds[row], **figures} for row, figures in table.items()}
        show(f"{name}, batch {size}, threads {threads}", table, decimals=3)


if __name__ == "__main__":
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(EXAMPLES), os.environ.get("PYTHONPATH")]))
    sys.path.append(str(EXAMPLES))
    main(compare, one_run, rival_alone)
