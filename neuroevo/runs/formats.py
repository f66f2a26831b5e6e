"""The checksums that tie a run's files together, and the reading of older formats.

A `structure` is the content of model.json, and `numbers` are the bytes of model.safetensors.
"""

import hashlib
import json
import math
import re
from typing import Any

import torch
from torch import Tensor

from neuroevo.cascade.models.dense import built_in_layers
from neuroevo.cascade.module import Cascade
from neuroevo.cascade.stage import Origin
from neuroevo.nets.operations import NAMES

FORMAT = 3
FORMAT_1_MAX_INPUTS = 20_000  # the most inputs that an evolved network could have in format 1


def sealed(structure: dict[str, Any], numbers: bytes, report: dict[str, Any] | None) -> dict[str, Any]:
    """Return `structure` with checksums of the numbers, of the report's claims, and of itself."""
    structure = structure | {
        "numbers_sha256": hashlib.sha256(numbers).hexdigest(),
        "report_sha256": report and _checksum(_claims(report)),
    }
    return structure | {"sha256": _checksum(structure)}


def check_seals(structure: dict[str, Any], numbers: bytes, report: dict[str, Any]) -> None:
    """Raise a ValueError unless the files match their checksums. Format 1 may lack some of them."""
    if structure["format"] != 1 or "sha256" in structure:
        if structure["sha256"] != _checksum({key: structure[key] for key in structure if key != "sha256"}):
            raise ValueError("model.json does not match its checksum")
        if structure["report_sha256"] and structure["report_sha256"] != _checksum(_claims(report)):
            raise ValueError("report.json was edited, or belongs to another run")
    if hashlib.sha256(numbers).hexdigest() != structure["numbers_sha256"]:
        raise ValueError("model.safetensors does not match its checksum")


def _claims(report: dict[str, Any]) -> list[Any]:
    """Return the parts of the report that the checksum covers.

    The timings are left out, so that one seed always gives the same model.json.
    """
    return [report["task"]["classes"], report["guarantee"], report["test"]]


def _checksum(content: Any) -> str:
    as_read = json.loads(json.dumps(content))
    return hashlib.sha256(json.dumps(as_read, sort_keys=True).encode()).hexdigest()


def from_format_1(structure: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Convert the structure and the tensors of format 1 in place.

    That structure has no checksum, so its sizes are checked before anything is built from them.
    """
    n_classes, shape, pooling = len(structure["classes"]), structure["input_shape"], structure["pooling"]
    n_values = math.prod(shape)
    n_pooled = shape[0] * pooling["height"] * pooling["width"] if pooling else n_values
    models = {name.split(".")[1] for name in tensors if name.startswith("models.")}
    rows = tensors.pop("probe.x", None)
    checks = {
        "n_outputs": structure["n_outputs"] in (n_classes or 1, n_classes + 1),
        "input_shape": 0 < n_pooled <= min(n_values, FORMAT_1_MAX_INPUTS)
        and len(tensors["guard.low"]) == (1 if len(shape) == 3 else n_values)
        and (rows is None or list(rows.shape[1:]) == shape),
        "activations": tuple(structure["activations"]) == tuple(NAMES[: len(structure["activations"])]),
        "models": len(structure["models"]) == len(models),
    }
    if wrong := [name for name, holds in checks.items() if not holds]:
        raise ValueError(f"{wrong[0]} in model.json does not fit the rest")
    structure["target_offset"] = 0.0
    for stage in structure["stages"]:
        stage["blend"] = stage["name"].endswith("+")  # in format 1, users could not name a stage
    if rows is not None:  # format 1 stores real rows, which become ranges of zero width
        zero = rows.new_zeros(())
        tensors |= {"probe.centre": rows, "probe.reach": zero, "probe.whole": zero.to(torch.bool)}
    if structure["fallback"] and structure["fallback"]["kind"] == "custom":
        moved = {
            name: tensors.pop(name) for name in list(tensors) if name.startswith(("probe.", "fallback."))
        }
        tensors |= {f"fallback.{re.sub('^fallback', 'weights', name)}": moved[name] for name in moved}


def spell_out_layers(structure: dict[str, Any]) -> None:
    """Add the layers to the entry of a built-in fallback, if the run records only its kind."""
    if (entry := structure.get("fallback")) and entry["kind"] != "custom" and "layers" not in entry:
        entry["shape"] = structure["input_shape"]
        entry["layers"] = built_in_layers(entry["kind"], entry["shape"], len(structure["classes"]))


def origin_by_name(name: str) -> Origin:
    """Return the origin of a stage or model in a stored run that does not record it.

    Those runs had only the built-in compressed models, and a name of the user's cannot contain a space.
    """
    if name in ("compiled copy", "float copy", "int8 copy"):
        return Origin.ROUNDED
    return Origin.DISTILLED if re.fullmatch(r"slim copy|exit \d+", name) else Origin.INDEPENDENT


def check_format_1_report(cascade: Cascade, structure: dict[str, Any], report: dict[str, Any]) -> None:
    """Check that a report of format 1 matches the model, and add the fields that it lacks.

    That format has no checksum of the report, but the report repeats much of the structure.
    """
    if "test" not in report:
        return
    test, fallback = report["test"], structure["fallback"]
    stages = [
        [stage.name, stage.threshold if math.isfinite(stage.threshold) else None, stage.macs]
        for stage in cascade.stages
    ]
    pairs = {
        "classes": (list(cascade.classes), report["task"]["classes"]),
        "stages": (stages, [[stage["name"], stage["threshold"], stage["macs"]] for stage in test["stages"]]),
        "networks": (
            [member.model.n_hidden for member in cascade.members if member.is_graph],
            [model["hidden"] for model in report["models"] if model["kind"] == "graph"],
        ),
        "fallback": (fallback and fallback["macs"], test["fallback"] and test["fallback"]["macs_per_sample"]),
    }
    if wrong := [name for name, (ours, theirs) in pairs.items() if ours != theirs]:
        raise ValueError(f"model.json and report.json differ in the {wrong[0]}")
    for stage, figures in zip(cascade.stages, test["stages"], strict=True):
        figures |= {"kind": stage.kind, "models": stage.model_names}
