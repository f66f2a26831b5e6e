"""Cascades for each kind of output, and for a forest, beside the model itself and the best outside tool.

Each is fitted with the default settings, at a disagreement of 2%, for its own batch size. The outside tool is
OpenVINO, as in openvino_rival.py, with the kind's own margin and with the same test on the same calibration
rows. Unlike the cascade, it need not protect rare labels. OpenVINO cannot run trees, so the forest's rival
is onnxruntime. All arms take turns on one thread, the best round of each counts, and texts are tokenised.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from common import main, show
from kind_jobs import JOBS, Job
from openvino_rival import Arm, Form, Rival, arrays_of, convert, form_names, loosest_margin, save_arms
from own_models import TIMED_ARMS, best_seconds, few_of, pytorch_timers, some_of, timer
from torch import Tensor

import neuroevo
from neuroevo.cascade.cost import ServeSettings
from neuroevo.cascade.models.settings import FallbackSettings
from neuroevo.cascade.outputs import Ranking
from neuroevo.cascade.risk import harms_allowed
from neuroevo.data.datasets import task_from_datasets
from neuroevo.data.documents import documents_of
from neuroevo.data.log import joined
from neuroevo.data.splits import Splits
from neuroevo.data.task import Purpose
from neuroevo.pipeline.splitting import splitter_for
from neuroevo.runtimes.onnx.sessions import imported

BUDGET = 0.02
RANKING_THRESHOLDS = np.linspace(0, 4, 401)


def fitted(job: Job, model: Any, log: Any, folder: Path, seed: int) -> neuroevo.Cascade:
    if not (folder / "report.json").exists():
        settings = neuroevo.Settings(device="cpu", seed=seed, serve=ServeSettings(batch_size=job.batch_size))
        start = time.perf_counter()
        neuroevo.fit_cascade(
            log, fallback=model, max_disagreement=BUDGET, settings=settings, run_dir=folder, **job.arguments
        )
        print(f"The fit took {(time.perf_counter() - start) / 60:.1f} min.")
    return neuroevo.load(folder, fallback=None if isinstance(model, str) else model)


def splits_of(cascade: neuroevo.Cascade, model: Any, log: Any) -> Splits:
    """Return the split that the fit used."""
    signature = cascade.signature
    purpose = Purpose(True, True, preprocessor=signature.preprocessor, spec=signature.spec)
    task = task_from_datasets(log, kind="classification", purpose=purpose)
    own = FallbackSettings(kind="custom", model=model)
    return splitter_for(task, neuroevo.Settings(max_disagreement=BUDGET, fallback=own)).whole(calibrate=True)


def batches_of(log: Any, ids: np.ndarray, size: int) -> list[Any]:
    rows = log[ids] if isinstance(log, Tensor) else [log[number] for number in ids]
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def arrays_for(spec: Any, batch: Any) -> dict[str, np.ndarray]:
    """Return the input of a form. In a ranking that is the documents of the batch's only query."""
    arrays = arrays_of(batch)
    return {name: array[0] for name, array in arrays.items()} if isinstance(spec, Ranking) else arrays


def scores_of(spec: Any, form: Form, x: dict[str, np.ndarray]) -> Tensor:
    scores = torch.from_numpy(form(x))
    return scores.T if isinstance(spec, Ranking) else scores


def rival_answers(spec: Any, arm: Arm, x: dict[str, np.ndarray]) -> Tensor:
    """Pass the doubtful rows, or the documents near the cut, on to the arm's second form."""
    scores = scores_of(spec, arm.first, x)
    if isinstance(spec, Ranking):
        standing = spec.settled(torch.full_like(scores, torch.nan), scores, arm.threshold)
        if len(near := np.flatnonzero(standing.isnan())):
            scores[:, near] = scores_of(spec, arm.second, {name: array[near] for name, array in x.items()})
        return spec.chosen(standing, scores)
    if arm.threshold >= 0 and len(unsure := np.flatnonzero(spec.confidence(scores) <= arm.threshold)):
        scores[unsure] = scores_of(spec, arm.second, {name: array[unsure] for name, array in x.items()})
    return spec.decode(scores)


def calibrate(folder: Path, spec: Any, batches: list[dict[str, np.ndarray]]) -> None:
    """Save the loosest threshold of each arm. The float32 form gives the true answers."""
    forms = {name: Form(folder, name, 1) for name in form_names()}
    scores = {name: joined([scores_of(spec, form, x) for x in batches]) for name, form in forms.items()}
    allowed = harms_allowed(len(scores["float32"]), BUDGET, 0.05)

    def differs(answers: Tensor) -> np.ndarray:
        return spec.differing(answers, scores["float32"]).numpy()

    def by_margin(first: str, second: str) -> tuple[float, float] | None:
        changes = (differs(spec.decode(scores[name])) for name in (first, second))
        return loosest_margin(spec.confidence(scores[first]).numpy(), *changes, allowed)

    def by_cut(first: str, second: str) -> tuple[float, float] | None:
        for threshold in RANKING_THRESHOLDS.tolist():
            standing = spec.settled(torch.full_like(scores[first], torch.nan), scores[first], threshold)
            if differs(spec.chosen(standing, scores[second])).sum() <= allowed:
                return threshold, standing.isnan().double().mean().item()
        return None

    for name, own in scores.items():
        print(f"Alone, OpenVINO's {name} differs on {differs(spec.decode(own)).mean():.2%} of these rows.")
    save_arms(folder, by_cut if isinstance(spec, Ranking) else by_margin)


def openvino_arms(
    cascade: neuroevo.Cascade, splits: Splits, log: Any, folder: Path, encode: Any, batches: list[Any]
) -> dict[str, Callable[[Any], Tensor]]:
    spec = cascade.signature.spec

    def arrays(x: Any) -> dict[str, np.ndarray]:
        return arrays_for(spec, encode(x))

    if not (folder / "arms.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        train = documents_of(splits.train) if isinstance(spec, Ranking) else splits.train
        convert(folder, cascade.fallback.model, None, train.x, is_transformer=isinstance(log, list))
        ids = splits.calibration.ids[splits.calibration.independent]
        calibrate(folder, spec, list(map(arrays, batches_of(log, ids, len(batches[0])))))
    examples = [{name: torch.tensor(array) for name, array in arrays(x).items()} for x in few_of(batches)]
    rival = Rival(folder, examples, 1)
    # Without a margin, an arm that defers any row defers them all.
    arms = [(name, arm) for name, arm in rival.arms.items() if arm.deferred < 1][:TIMED_ARMS]
    exact = Arm(rival.forms["float32"], rival.forms["float32"], -1.0, 0.0)
    return {
        f"OpenVINO {name}": lambda x, arm=arm: rival_answers(spec, arm, arrays(x))
        for name, arm in [*arms, *[("float32", exact)] * (len(arms) < TIMED_ARMS or isinstance(log, Tensor))]
    }


def onnxruntime_arm(forest: Any, example: Tensor) -> dict[str, Callable[[Any], Tensor]]:
    from skl2onnx import to_onnx

    onnxruntime = imported("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    converted = to_onnx(forest, example.numpy(), options={"zipmap": False})
    session = onnxruntime.InferenceSession(converted.SerializeToString(), options)
    return {"onnxruntime": lambda x: session.run(["label"], {"X": x.numpy()})[0]}


@torch.no_grad()
def timed(job: Job, model: Any, log: Any, cascade: neuroevo.Cascade, rivals: Path, part: str) -> dict:
    splits = splits_of(cascade, model, log)
    ids = splits.named()[part].ids
    batches = batches_of(log, ids[some_of(len(ids), job.rows, job.batch_size)], job.batch_size)
    encode = cascade.encode if isinstance(log, list) else lambda x: x
    output = cascade.signature.output
    if not cascade.signature.spec:
        arms = onnxruntime_arm(model, batches[0])
        alone = {"model": timer(lambda x: model.predict(x.numpy()), few_of(batches))}
    else:
        arms = openvino_arms(cascade, splits, log, rivals, encode, batches)
        # The wrapper runs a query's documents in groups of like length, which is the faster way.
        alone = {"model": timer(lambda x: cascade.fallback(encode(x)), few_of(batches))}
        if not isinstance(output, Ranking):
            alone |= pytorch_timers(cascade, encode, few_of(batches))
    timers = {name: timer(arm, batches) for name, arm in arms.items()}
    timers["cascade"] = timer(lambda x: getattr(cascade.predict(encode(x)), output.field), batches)
    seconds = best_seconds(timers | alone)
    best_arm = seconds[list(arms)].idxmin()
    print(f"Stages: {', '.join(stage.name for stage in cascade.stages)}. Rival: {best_arm}.", flush=True)
    figures = {
        "x model": seconds[list(alone)].min() / seconds["cascade"],
        "x rival": seconds[best_arm] / seconds["cascade"],
        "cascade, ms a batch": 1e3 * seconds["cascade"],
        "rival, ms a batch": 1e3 * seconds[best_arm],
        "model, ms a batch": 1e3 * seconds[list(alone)].min(),
    }
    if part == "test":
        figures["cascade differs, %"] = 100 * cascade.report["test"]["disagreement"]
    return figures


def compare(
    data_dir: Path,
    runs_dir: Path,
    *,
    models: Sequence[Literal[*JOBS]] = tuple(JOBS),
    seeds: Sequence[int] = (0,),
    part: Literal["test", "validation"] = "test",
    fit_only: bool = False,
) -> None:
    """Fit the runs that RUNS_DIR lacks, and time each on the rows of one `--part` of its log."""
    runs_dir.mkdir(parents=True, exist_ok=True)
    for name in models:
        job = JOBS[name]
        model, log = job.make(data_dir, runs_dir / f"{name}.pt")
        cascades = {seed: fitted(job, model, log, runs_dir / f"{name}-{seed}", seed) for seed in seeds}
        if not fit_only:
            figures = partial(timed, job, model, log, rivals=runs_dir / "rivals" / name, part=part)
            table = pd.DataFrame({seed: figures(cascade) for seed, cascade in cascades.items()})
            show(f"{name}, batch {job.batch_size}", table.assign(median=table.median(axis=1)), decimals=4)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(compare)
