"""The saved model: its structure as JSON and its numbers as safetensors. Loading executes nothing."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load as load_bytes
from safetensors.torch import save
from torch import Tensor, nn

from neuroevo.cascade.combination import Combination
from neuroevo.cascade.group import Member
from neuroevo.cascade.guard import Guard
from neuroevo.cascade.models.built_in import Conventional
from neuroevo.cascade.models.custom import restore
from neuroevo.cascade.models.families import KINDS, Model
from neuroevo.cascade.models.frozen import Frozen, Reading
from neuroevo.cascade.module import Cascade
from neuroevo.cascade.signature import Signature
from neuroevo.cascade.stage import StageSpec
from neuroevo.core.errors import InputError
from neuroevo.core.torch_state import torch_defaults
from neuroevo.data.pooling import Pooling
from neuroevo.gp import tree
from neuroevo.gp.formula import check_formula
from neuroevo.nets.activations import NAMES
from neuroevo.nets.graph import Graph
from neuroevo.runs.formats import FORMAT, check_format_1_report, check_seals, from_format_1, sealed

STRUCTURE, NUMBERS, REPORT = "model.json", "model.safetensors", "report.json"


def model_files(cascade: Cascade) -> dict[str, bytes]:
    signature, fallback, members = cascade.signature, cascade.fallback, cascade.members
    groups = {"guard": cascade.guard.state_dict()}
    groups |= {f"models.{index}": _tensors_of(member.model) for index, member in enumerate(members)}
    described: dict[str, Any] | None = None
    if isinstance(fallback, Conventional):
        groups["fallback"] = fallback.state_dict()
        described = {"kind": fallback.kind, "macs": cascade.fallback_macs, "trained_on": fallback.trained_on}
    elif isinstance(fallback, Frozen):
        # A model that came as an object can only come back as one, so its weights would be of no use here.
        groups |= {
            "probe": fallback.probe,
            "fallback": fallback.model.state_dict() if fallback.reading.model else {},
        }
        described = {"kind": "custom", "macs": cascade.fallback_macs, "reading": asdict(fallback.reading)}
    elif fallback is not None:
        raise InputError(f"A fallback of type {type(fallback).__name__} cannot be saved; use fit_cascade.")
    structure = {
        "format": FORMAT,
        "input_shape": signature.shape,
        "classes": signature.classes,
        "n_outputs": signature.n_outputs,
        "encoding": signature.encoding.to_json() if signature.encoding else None,
        "plain_images": signature.plain_images,
        "pooling": signature.pooling and signature.pooling._asdict(),
        "target_offset": signature.target_offset,
        "activations": NAMES,
        "models": [{"name": name, "kind": getattr(model, "kind", "graph")} for name, model in members],
        "stages": [_stage_to_json(stage.plan) for stage in cascade.evolved],
        "fallback": described,
    }
    tensors = {
        f"{group}.{name}": t.cpu().contiguous().clone()
        for group, named in groups.items()
        for name, t in named.items()
    }
    numbers = save(tensors)
    structure = sealed(structure, numbers, cascade.report)
    return {NUMBERS: numbers, STRUCTURE: json.dumps(structure, indent=1).encode()}


@torch_defaults()
def load(
    run_dir: str | Path,
    fallback: nn.Module | None = None,
    trust_code: bool = False,
    *,
    stages_only: bool = False,
) -> Cascade:
    """The model of a finished run, in eval mode, on the CPU or on the device of `fallback`.

    A custom fallback is not built from the folder unless `trust_code` allows it, since that imports and calls
    whatever the folder names. Else pass it as `fallback`, or leave it out with `stages_only`.
    """
    folder = Path(run_dir).expanduser()
    if not (folder / REPORT).is_file():
        raise InputError(f"{folder} has no {REPORT}, so it is not the folder of a finished run.")
    with _reading(folder):
        structure = json.loads((folder / STRUCTURE).read_bytes())
        written = int(structure["format"])
    if written > FORMAT:
        raise InputError(
            f"{folder} has format {written}, and this neuroevo reads up to {FORMAT}. Upgrade it."
        )

    with _reading(folder):
        numbers, report = (folder / NUMBERS).read_bytes(), json.loads((folder / REPORT).read_bytes())
        check_seals(structure, numbers, report)
        tensors = load_bytes(numbers)
        if written == 1:
            from_format_1(structure, tensors)
        signature = _signature(structure)
        members = [
            Member(
                entry["name"],
                _model(
                    entry["kind"], _group(tensors, f"models.{index}"), signature, structure["activations"]
                ),
            )
            for index, entry in enumerate(structure["models"])
        ]
        plans = [_stage_from_json(stage) for stage in structure["stages"]]
        cascade = Cascade(signature, Guard(**_group(tensors, "guard")), members, plans).requires_grad_(False)
        cascade.report = report
        if written == 1:
            check_format_1_report(cascade, structure, report)
        described = None if stages_only else structure["fallback"]
        reading = Reading(**described["reading"]) if described and described["kind"] == "custom" else None
        if described:
            cascade.fallback_macs = int(described["macs"])
        if described and not reading:
            cascade.fallback = _built_in(described, signature, _group(tensors, "fallback"))
    if reading:
        weights, probe = _group(tensors, "fallback"), _group(tensors, "probe")
        frozen = restore(reading, fallback, trust_code, weights, probe, signature.shape)
        cascade.to(frozen.device or "cpu").fallback = frozen
    elif fallback is not None:
        raise InputError(f"The run in {folder} was not certified against a custom fallback; do not pass one.")
    return cascade


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        ArithmeticError,
        RuntimeError,
        OSError,
        SafetensorError,
    ) as error:
        raise InputError(
            f"The model in {folder} is damaged ({error!s:.200}). Restore it, or run again."
        ) from error


def _group(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name[len(prefix) + 1 :]: t for name, t in tensors.items() if name.startswith(f"{prefix}.")}


def _signature(structure: dict[str, Any]) -> Signature:
    encoding = None
    if structure["encoding"]:
        from neuroevo.data.tables.encoding import TableEncoding  # pandas is slow to import

        encoding = TableEncoding.from_json(structure["encoding"])
    return Signature(
        shape=tuple(structure["input_shape"]),
        classes=tuple(structure["classes"]),
        n_outputs=structure["n_outputs"],
        encoding=encoding,
        plain_images=structure["plain_images"],
        pooling=structure["pooling"] and Pooling(**structure["pooling"]),
        target_offset=structure["target_offset"],
    )


def _built_in(described: dict[str, Any], signature: Signature, weights: dict[str, Tensor]) -> Conventional:
    with torch.device("meta"):  # no first weights are drawn, so the caller's generator is left alone
        network = Conventional(described["kind"], signature.shape, len(signature.classes))
    network.load_state_dict(weights, assign=True)
    network.trained_on = described["trained_on"]
    return network.requires_grad_(False).eval()


def _tensors_of(model: Model) -> dict[str, Tensor]:
    if not isinstance(model, Graph):
        return model.state_dict()
    arrays = {name: getattr(model, name) for name in ("weight", "bias", "activation")}
    arrays |= {name: getattr(model, name).astype(np.int32) for name in ("source", "target")}
    return {name: torch.tensor(array) for name, array in arrays.items()}


def _model(kind: str, tensors: dict[str, Tensor], signature: Signature, activations: list[str]) -> Model:
    if kind != "graph":
        return KINDS[kind](**tensors)
    return Graph.from_edges(
        signature.n_inputs,
        signature.n_outputs,
        source=tensors["source"].numpy(),
        target=tensors["target"].numpy(),
        weight=tensors["weight"].numpy(),
        activation=[activations[code] for code in tensors["activation"][signature.n_outputs :].tolist()],
        bias=tensors["bias"].numpy(),
    )


def _stage_to_json(plan: StageSpec) -> dict[str, Any]:
    # JSON has no infinity, which stands for "never answers" and "always answers".
    threshold = plan.threshold if math.isfinite(plan.threshold) else str(plan.threshold)
    formula, reads = tree.to_json(plan.combination.formula), plan.combination.reads
    return {
        "name": plan.name,
        "reads": reads,
        "formula": formula,
        "threshold": threshold,
        "min_margin": plan.min_margin,
        "blend": plan.blend,
    }


def _stage_from_json(stage: dict[str, Any]) -> StageSpec:
    combination = Combination(tuple(stage["reads"]), tree.from_json(stage["formula"]))
    check_formula(combination.formula, len(combination.reads))
    threshold, min_margin = float(stage["threshold"]), float(stage["min_margin"])
    return StageSpec(stage["name"], combination, threshold, min_margin, stage.get("blend", False))
