"""The saved model: its structure as JSON and its numbers as safetensors. Loading executes nothing."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from neuroevo.baselines.networks import Conventional
from neuroevo.cascade.guard import Guard
from neuroevo.cascade.module import Cascade, Signature
from neuroevo.cascade.stage import Plan
from neuroevo.ensemble.bank import Member
from neuroevo.ensemble.build import Recipe
from neuroevo.ensemble.families import KINDS, Model
from neuroevo.errors import InputError
from neuroevo.gp import tree
from neuroevo.gp.formula import check_formula
from neuroevo.nets.activations import NAMES
from neuroevo.nets.graph import Graph

FORMAT = 1
STRUCTURE, NUMBERS = "model.json", "model.safetensors"


def model_files(cascade: Cascade) -> dict[str, bytes]:
    signature, fallback, members = cascade.signature, cascade.fallback, cascade.members
    groups = {"guard": cascade.guard.state_dict()}
    groups |= {f"models.{index}": _tensors_of(member.model) for index, member in enumerate(members)}
    described = None
    if fallback is not None:
        assert isinstance(fallback, Conventional)
        groups["fallback"], described = (
            fallback.state_dict(),
            {"kind": fallback.kind, "macs": cascade.fallback_macs},
        )
    structure = {
        "format": FORMAT,
        "input_shape": signature.shape,
        "classes": signature.classes,
        "n_outputs": signature.n_outputs,
        "encoding": signature.encoding.to_json() if signature.encoding else None,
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
    return {NUMBERS: save(tensors), STRUCTURE: json.dumps(structure, indent=1).encode()}


def load(run_dir: str | Path) -> Cascade:
    """The model of a finished run, on the CPU and in eval mode."""
    folder = Path(run_dir).expanduser()
    if not (folder / STRUCTURE).is_file():
        raise InputError(f"{folder} has no {STRUCTURE}, so it is not the folder of a finished run.")
    try:
        structure = json.loads((folder / STRUCTURE).read_text(encoding="utf-8"))
        if (written := structure["format"]) <= FORMAT:
            return _cascade(structure, load_file(folder / NUMBERS))
    except (ValueError, LookupError, TypeError, RuntimeError, OSError, SafetensorError) as error:
        raise InputError(
            f"The model in {folder} is damaged ({error!r:.200}). Restore it, or run again."
        ) from error
    raise InputError(
        f"{folder} has format {written}, and this neuroevo reads up to {FORMAT}. Upgrade neuroevo."
    )


def _cascade(structure: dict[str, Any], tensors: dict[str, Tensor]) -> Cascade:
    def group(prefix: str) -> dict[str, Tensor]:
        return {name[len(prefix) + 1 :]: t for name, t in tensors.items() if name.startswith(f"{prefix}.")}

    encoding = None
    if structure["encoding"]:
        from neuroevo.data.tables.encoding import TableEncoding  # pandas is slow to import

        encoding = TableEncoding.from_json(structure["encoding"])
    shape, classes = tuple(structure["input_shape"]), tuple(structure["classes"])
    signature = Signature(shape=shape, classes=classes, n_outputs=structure["n_outputs"], encoding=encoding)
    members = [
        Member(
            entry["name"],
            _model(entry["kind"], group(f"models.{index}"), signature, structure["activations"]),
        )
        for index, entry in enumerate(structure["models"])
    ]
    fallback, macs = None, 0
    if described := structure["fallback"]:
        with torch.device("meta"):  # no first weights are drawn, so the caller's generator is left alone
            fallback, macs = Conventional(described["kind"], shape, len(classes)), described["macs"]
        fallback.load_state_dict(group("fallback"), assign=True)
        fallback.requires_grad_(False)
    plans = [_stage_from_json(stage) for stage in structure["stages"]]
    return Cascade(signature, Guard(**group("guard")), members, plans, fallback, macs)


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
        math.prod(signature.shape),
        signature.n_outputs,
        source=tensors["source"].numpy(),
        target=tensors["target"].numpy(),
        weight=tensors["weight"].numpy(),
        activation=[activations[code] for code in tensors["activation"][signature.n_outputs :].tolist()],
        bias=tensors["bias"].numpy(),
    )


def _stage_to_json(plan: Plan) -> dict[str, Any]:
    # JSON has no infinity, which stands for "never answers" and "always answers".
    threshold = plan.threshold if math.isfinite(plan.threshold) else str(plan.threshold)
    formula, reads = tree.to_json(plan.recipe.formula), plan.recipe.reads
    return {
        "name": plan.name,
        "reads": reads,
        "formula": formula,
        "threshold": threshold,
        "min_margin": plan.min_margin,
    }


def _stage_from_json(stage: dict[str, Any]) -> Plan:
    recipe = Recipe(tuple(stage["reads"]), tree.from_json(stage["formula"]))
    check_formula(recipe.formula, len(recipe.reads))
    return Plan(stage["name"], recipe, float(stage["threshold"]), float(stage["min_margin"]))
