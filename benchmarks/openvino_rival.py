"""The best outside tool: a model in OpenVINO, in a low precision that defers doubtful rows to a higher one.

A *form* is the model in one precision, and an *arm* is one form that defers to another. NNCF makes the int8
model from 128 training rows. Each arm gets the loosest margin that passes the cascade's own binomial test on
the cascade's own calibration rows. Each form splits a batch in the way that is measured as fastest: rows of
one shape run in models with static shapes, and texts run in groups of like length.

It needs `pip install --no-deps openvino nncf psutil pydot tabulate`, and sends no telemetry.
"""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from common import seconds_per_batch, take_turns
from torch import Tensor, nn

from neuroevo.cascade.risk import harms_allowed
from neuroevo.core.batches import Batch, n_rows, tensors_of
from neuroevo.data.log import Inputs, collated, map_batches
from neuroevo.data.splits import Splits

RANGE_ROWS = 128  # the rows from which NNCF takes its ranges
GROUP_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)  # the rows in one call of a form
TEXT_GROUP = 8  # the group size until one has been measured
TUNING_ROUNDS = 4
GIVE_UP = 1.1  # larger groups are not tried once one is this much slower than the best
MASK = "attention_mask"
# The file of each form, and the precision of the layers that are not quantised.
FORMS = {
    "float32": ("float.xml", "f32"),
    "bfloat16": ("float.xml", "bf16"),
    "int8": ("int8.xml", "f32"),
    "int8+bfloat16": ("int8.xml", "bf16"),
}
ARMS = [
    *((first, second) for first in ("int8", "int8+bfloat16") for second in ("bfloat16", "float32")),
    ("bfloat16", "float32"),
]

Arrays = dict[str, np.ndarray]


def without_telemetry(name: str) -> Any:
    """Import OpenVINO or NNCF. Both use a stub if their telemetry package cannot be imported."""
    sys.modules["openvino_telemetry"] = None
    return import_module(name)


@cache
def core() -> Any:
    return without_telemetry("openvino").Core()


def form_names() -> list[str]:
    """Return the forms that this processor has instructions for."""
    has_bfloat16 = "BF16" in core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    return [name for name, (_, hint) in FORMS.items() if has_bfloat16 or hint == "f32"]


def arrays_of(batch: Batch) -> Arrays:
    return {name: tensor.numpy() for name, tensor in tensors_of(batch).items()}


def margins_of(scores: np.ndarray) -> np.ndarray:
    top = np.partition(scores, -2, axis=1)
    return top[:, -1] - top[:, -2]


class Form:
    """The model in one precision. Calling it maps arrays to `[N, classes]` scores, `group` rows at a time."""

    def __init__(self, folder: Path, name: str, threads: int, group: int = TEXT_GROUP) -> None:
        file, hint = FORMS[name]
        self.path = folder / file
        self.group = group
        self.config = {
            "INFERENCE_PRECISION_HINT": hint,
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_HYPER_THREADING": True,
            "ENABLE_CPU_PINNING": False,
        }
        self.request = cache(self._new_request)

    def _new_request(self, static_shape: tuple[int, ...] | None) -> Any:
        model = core().read_model(self.path)
        if static_shape:
            model.reshape(list(static_shape))
        return core().compile_model(model, "CPU", self.config).create_infer_request()

    def __call__(self, x: Arrays) -> np.ndarray:
        if MASK in x:
            return self._on_texts(x)
        (rows,) = x.values()
        parts = [self.request(part.shape).infer(part, share_inputs=True)[0] for part in self._groups(rows)]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _groups(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Split rows into groups whose sizes are powers of two, so that few static shapes are needed."""
        while len(rows):
            size = min(self.group, 1 << (len(rows).bit_length() - 1))
            yield rows[:size]
            rows = rows[size:]

    def _on_texts(self, x: Arrays) -> np.ndarray:
        request = self.request(None)
        order = x[MASK].sum(1).argsort()
        parts = []
        for start in range(0, len(order), self.group):
            rows = order[start : start + self.group]
            real = x[MASK][rows].any(0)
            group = {name: array[rows].compress(real, axis=1) for name, array in x.items()}
            parts.append(request.infer(group, share_inputs=True)[0])
        return np.concatenate(parts)[order.argsort()]


class Arm(NamedTuple):
    """A form that passes the rows whose margin is at most `threshold` on to a second one."""

    first: Form
    second: Form
    threshold: float
    deferred: float  # the share of the calibration rows

    def __call__(self, x: Arrays) -> np.ndarray:
        scores = self.first(x)
        unsure = np.flatnonzero(margins_of(scores) <= self.threshold)
        if len(unsure):
            scores[unsure] = self.second({name: array[unsure] for name, array in x.items()})
        return scores


class _Positional(nn.Module):
    """Gives a model the signature that OpenVINO's converter needs: tensors in, and one tensor out."""

    def __init__(self, model: nn.Module, transform: Callable[[Tensor], Tensor] | None, names: list[str]):
        super().__init__()
        self.model = model
        self.transform = transform or nn.Identity()
        self.names = names

    def forward(self, *tensors: Tensor) -> Tensor:
        if len(tensors) == 1:
            outputs = self.model(self.transform(tensors[0]))
        else:
            outputs = self.model(**dict(zip(self.names, tensors, strict=True)))
        return getattr(outputs, "logits", outputs)


@torch.no_grad()
def convert(folder: Path, model: nn.Module, transform: Any, train: Inputs, is_transformer: bool) -> None:
    """Save the model in OpenVINO's format, in float32 and in int8."""
    openvino = without_telemetry("openvino")
    nncf = without_telemetry("nncf")
    example = tensors_of(collated(train[:8]))
    module = _Positional(model, transform, list(example)).eval()
    shapes = [[-1, -1] if MASK in example else [-1, *tensor.shape[1:]] for tensor in example.values()]
    converted = openvino.convert_model(module, example_input=tuple(example.values()), input=shapes)
    for port, name in zip(converted.inputs, example, strict=True):
        port.get_tensor().set_names({name})
    openvino.save_model(converted, folder / "float.xml", compress_to_fp16=False)

    rows = np.random.default_rng(0).choice(len(train), RANGE_ROWS, replace=False)
    dataset = nncf.Dataset([arrays_of(collated(train[row : row + 1])) for row in rows])
    mode = {"model_type": nncf.ModelType.TRANSFORMER} if is_transformer else {}
    preset = nncf.QuantizationPreset.MIXED
    quantised = nncf.quantize(converted, dataset, subset_size=RANGE_ROWS, preset=preset, **mode)
    openvino.save_model(quantised, folder / "int8.xml", compress_to_fp16=False)


def loosest_margin(
    margins: np.ndarray, first_differs: np.ndarray, second_differs: np.ndarray, allowed: int
) -> tuple[float, float] | None:
    """Return the lowest threshold with at most `allowed` changed answers, and the share that it defers."""
    order = margins.argsort()
    first_differs, second_differs = first_differs[order], second_differs[order]
    # Entry k is for deferring the k rows with the lowest margins.
    harms = first_differs.sum() + np.r_[0, np.cumsum(second_differs.astype(int) - first_differs)]
    passing = np.flatnonzero(harms <= allowed)
    if not len(passing):
        return None
    threshold = float(np.r_[-1, margins[order]][passing[0]])
    return threshold, float((margins <= threshold).mean())


def calibrate(folder: Path, model: nn.Module, splits: Splits, budget: float, confidence: float) -> None:
    """Save the threshold of each arm. The float32 form gives the labels, once it has matched `model`."""
    x = splits.calibration.x[splits.calibration.independent]
    scores = {}
    for name in form_names():
        form = Form(folder, name, torch.get_num_threads())
        scores[name] = map_batches(lambda batch, form=form: torch.tensor(form(arrays_of(batch))), x).numpy()
    np.testing.assert_allclose(scores["float32"][:16], model(collated(x[:16])), atol=1e-3)
    labels = scores["float32"].argmax(1)
    allowed = harms_allowed(len(x), budget, 1 - confidence)
    differs = {name: own.argmax(1) != labels for name, own in scores.items()}
    save_arms(
        folder,
        lambda first, second: loosest_margin(
            margins_of(scores[first]), differs[first], differs[second], allowed
        ),
    )


def save_arms(folder: Path, loosest: Callable[[str, str], tuple[float, float] | None]) -> None:
    """Save each arm for whose two forms `loosest` finds a threshold, with the share that it defers."""
    possible = [arm for arm in ARMS if set(arm) <= set(form_names())]
    arms = [[*arm, *found] for arm in possible if (found := loosest(*arm))]
    (folder / "arms.json").write_text(json.dumps(arms))


class Rival:
    """The forms and arms of a folder that `convert` and `calibrate` have filled, tuned for these batches.

    Attributes:
        forms: by name.
        arms: by name, the one that is expected to be the fastest first.
    """

    def __init__(self, folder: Path, batches: Sequence[Batch], threads: int) -> None:
        path = folder / f"groups-batch{n_rows(batches[0])}-threads{threads}.json"
        if not path.exists():
            arrays = [arrays_of(batch) for batch in batches]
            tuned = {
                name: _fastest_group(Form(folder, name, threads), arrays, threads) for name in form_names()
            }
            path.write_text(json.dumps(tuned))
        tuned = json.loads(path.read_text())
        self.forms = {name: Form(folder, name, threads, group) for name, (group, _) in tuned.items()}
        arms = json.loads((folder / "arms.json").read_text())
        arms.sort(key=lambda arm: tuned[arm[0]][1] + arm[3] * tuned[arm[1]][1])
        self.arms = {
            f"{first}, then {second}": Arm(self.forms[first], self.forms[second], threshold, deferred)
            for first, second, threshold, deferred in arms
        }


def _fastest_group(form: Form, batches: list[Arrays], threads: int) -> tuple[int, float]:
    """Return the fastest group size of a form, and its seconds per batch. Each size races the best so far."""

    def seconds(group: int) -> float:
        form.group = group
        return seconds_per_batch(form, batches, cpu_time=threads == 1)

    batch_size = len(next(iter(batches[0].values())))
    best = 1
    for group in [size for size in GROUP_SIZES if 1 < size <= batch_size] or [1]:
        times = take_turns({best: best, group: group}, seconds, TUNING_ROUNDS).min()
        best = int(times.idxmin())
        if times[group] > GIVE_UP * times[best]:
            break
    return best, float(times[best])
