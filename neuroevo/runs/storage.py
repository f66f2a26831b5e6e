"""Saving and loading a model: its structure as JSON, and its numbers as safetensors.

Nothing is pickled, and loading runs no code from the folder unless the caller sets `trust_code`.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, cast

from safetensors import SafetensorError
from safetensors.torch import load as load_bytes
from safetensors.torch import save
from torch import Tensor, nn

from neuroevo.cascade.arithmetic import ArithmeticCheck
from neuroevo.cascade.combination import Combination
from neuroevo.cascade.fingerprint import Fingerprint
from neuroevo.cascade.group import Member
from neuroevo.cascade.guard import Guard
from neuroevo.cascade.models.dense import DenseNetwork
from neuroevo.cascade.models.settings import FALLBACK, OwnModelError, Role
from neuroevo.cascade.module import Cascade
from neuroevo.cascade.outputs import OutputSpec, choosing
from neuroevo.cascade.signature import Signature
from neuroevo.cascade.stage import Origin, StageSpec
from neuroevo.control.policy import Policy
from neuroevo.core.errors import InputError
from neuroevo.core.failures import raise_if_transient
from neuroevo.core.torch_state import torch_defaults
from neuroevo.data.featurizer import Featurizer
from neuroevo.data.layout import Layout
from neuroevo.data.pooling import Pooling
from neuroevo.data.preprocessors import Preprocessor
from neuroevo.gp import tree
from neuroevo.gp.formula import check_formula
from neuroevo.nets.operations import NAMES
from neuroevo.runs import formats, policies
from neuroevo.runs.kinds import KINDS, Loading
from neuroevo.runtimes.chains import link
from neuroevo.runtimes.model import Saved, is_external, under

STRUCTURE = "model.json"
NUMBERS = "model.safetensors"
REPORT = "report.json"
RIVALS = "rivals"
FINGERPRINT = "fingerprint"
# What building a model from damaged files can raise.
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RuntimeError)


def model_files(cascade: Cascade, rivals: Mapping[str, Cascade] | None = None) -> dict[str, bytes]:
    """Return the contents of a cascade's files, by their paths within the run folder.

    Each of the `rivals` gets a subfolder with the same files. The fallback is stored only once, with the run.
    """
    files = _files(cascade, cascade.fallback, None)
    run = json.loads(files[STRUCTURE])["sha256"]
    for name, rival in (rivals or {}).items():
        own = _files(rival, None, run) | {REPORT: json.dumps(rival.report, indent=1).encode()}
        files |= {f"{RIVALS}/{_folder_name(name)}/{file}": content for file, content in own.items()}
    return files


def _folder_name(rival: str) -> str:
    return re.sub(r"\W+", "_", rival.replace(",", "")).lower()


def _files(cascade: Cascade, fallback: Any, rival_of: str | None) -> dict[str, bytes]:
    """Return model.json and model.safetensors. For a rival, `rival_of` is the checksum of its run."""
    signature = cascade.signature
    tensors = cascade.guard.state_dict(prefix="guard.")
    if signature.featurizer:
        tensors |= signature.featurizer.state_dict(prefix="featurizer.")

    def entry(model: Any, macs: int, prefix: str) -> dict[str, Any]:
        if (kind := getattr(model, "kind", None)) not in KINDS:
            raise InputError(f"A model of type {type(model).__name__} cannot be saved; use fit_cascade.")
        data, own = KINDS[kind].save(model)
        tensors.update({f"{prefix}.{name}": tensor for name, tensor in own.items()})
        return {"kind": kind, "macs": macs, **data}

    structure = {
        "format": formats.FORMAT,
        "input_shape": signature.shape,
        "classes": signature.classes,
        "n_outputs": signature.n_outputs,
        "encoding": signature.encoding.to_json() if signature.encoding else None,
        "columns": signature.columns,
        "plain_images": signature.plain_images,
        "preprocessor": signature.preprocessor and signature.preprocessor.to_json(),
        "pooling": signature.pooling and signature.pooling._asdict(),
        "layout": signature.layout and signature.layout.to_json(),
        "featurizer": signature.featurizer and signature.featurizer.to_json(),
        "target_offset": signature.target_offset,
        **({"output": choosing.to_json(signature.spec)} if signature.spec else {}),
        "activations": NAMES,
        "models": [
            {"name": name, **entry(model, model.macs, f"models.{index}")}
            for index, (name, model) in enumerate(cascade.members)
        ],
        "stages": [_stage_to_json(stage.plan) for stage in cascade.stages],
        "fallback": None if fallback is None else entry(fallback, cascade.fallback_macs, "fallback"),
        "rival_of": rival_of,
    }
    if cascade.arithmetic:
        structure[FINGERPRINT], own = cascade.arithmetic.fingerprint.saved()
        tensors |= {f"{FINGERPRINT}.{name}": tensor for name, tensor in own.items()}
    return _sealed_files(structure, tensors, cascade.report)


def policy_files(policy: Policy) -> dict[str, bytes]:
    """Return the contents of a policy's model.json and model.safetensors, by name."""
    structure, tensors = policies.saved(policy)
    return _sealed_files({"format": formats.FORMAT, **structure}, tensors, policy.report)


def _sealed_files(structure: dict[str, Any], tensors: dict[str, Tensor], report: Any) -> dict[str, bytes]:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    users = Counter(tensor.untyped_storage().data_ptr() for tensor in tensors.values())
    for name, tensor in tensors.items():
        if users[tensor.untyped_storage().data_ptr()] > 1:  # safetensors refuses tensors that share memory
            tensors[name] = tensor.clone()
    numbers = save(tensors)
    structure = formats.sealed(structure, numbers, report)
    return {NUMBERS: numbers, STRUCTURE: json.dumps(structure, indent=1).encode()}


@torch_defaults()
def load(
    run_dir: str | Path,
    fallback: Any = None,
    trust_code: bool = False,
    *,
    candidates: Mapping[str, Any] | None = None,
    rival: str | None = None,
    stages_only: bool = False,
    audit: float = 0,
    module: nn.Module | None = None,
    kind: OutputSpec | None = None,
) -> Cascade | Policy:
    """Load the model of a finished run, in eval mode, on the CPU or on the device of `fallback`.

    If this machine computes the compressed stages otherwise than the one that certified them, there is one
    warning, which says what serves in their place.

    Args:
        run_dir: The folder of the run.
        fallback: Your own model, if the run was certified against one.
        trust_code: Build your own models from the folder, so that you need not pass them. This imports and
            calls whatever the folder names, so use it only on folders that you trust.
        candidates: Your own candidates that became stages, by name.
        rival: The name of a certified rival, whose cascade is loaded instead.
        stages_only: Leave out the fallback. Rows that no stage answers then get no answer.
        audit: The share of the stages' answers that the fallback checks, as in `Cascade.audit`.
        module: For a run with `task.module`, a module of that kind. A copy of it gets the evolved weights.
        kind: Your own `OutputSpec`, if the run was certified for one.

    Returns:
        A `Cascade`. A run of `task=gym` gives a `Policy`, to which only `trust_code` and `module` apply.
    """
    folder = Path(run_dir).expanduser()
    if policies.POLICY in (run := _read(folder)).structure:
        if fallback is not None or candidates or rival or stages_only or audit or kind:
            raise policies.PolicyError(folder)
        with _reading(folder):
            return policies.restored(*run, module, trust_code)
    if module is not None:
        raise InputError("module is for the policy of a run with task.module. Pass a model as fallback.")
    structure, tensors, report = run if rival is None else _read(_rival_folder(folder, rival))
    if structure.get("rival_of") != (None if rival is None else run.structure.get("sha256")):
        raise InputError(f"{folder} holds a rival without its run. Load that run's folder, with rival=NAME.")

    def model(entry: dict[str, Any], tensors: dict[str, Tensor], role: Role, given: Any) -> Any:
        loading = Loading(signature, structure["activations"], role, given, trust_code)
        return KINDS[entry["kind"]].load(Saved(entry, tensors), loading)

    with _reading(folder):
        signature = _signature(structure, tensors, kind, trust_code)
        members = []
        for index, entry in enumerate(structure["models"]):
            name = entry["name"]
            own = under(f"models.{index}", tensors)
            given = (candidates or {}).get(name)
            members.append(Member(name, model(entry, own, Role.candidate(name), given)))
        link(model for _, model in members)
        entry = None if stages_only else run.structure["fallback"]
        last = entry and model(entry, under("fallback", run.tensors), FALLBACK, fallback)
        guard = Guard(**under("guard", tensors)).to(getattr(last, "device", None) or "cpu")
        if signature.featurizer:
            signature.featurizer.to(guard.low.device)
        specs = [_stage_from_json(stage) for stage in structure["stages"]]
        cascade = Cascade(signature, guard, members, specs, last, int(entry["macs"]) if entry else 0)
        cascade.report = report
        if FINGERPRINT in structure:
            saved = Saved(structure[FINGERPRINT], under(FINGERPRINT, tensors))
            cascade.arithmetic = ArithmeticCheck(Fingerprint.restored(saved), cascade)
        if structure["format"] == 1:
            formats.check_format_1_report(cascade, structure, report)
    if fallback is not None and not is_external(last):
        raise InputError(f"The run in {folder} was not certified against a custom fallback; do not pass one.")
    if kind is not None and type(kind) is not type(signature.spec):
        raise InputError(f"The run in {folder} was not certified for a kind of your own; do not pass one.")
    # A cascade that may still be moved to its GPU, or be given a fallback, is checked at its first call.
    check = cascade.arithmetic
    if check and check.fingerprint.device == guard.low.device.type and not stages_only:
        check.holds(cascade)
    return cascade.audit(audit)


def load_cascade(run_dir: str | Path, **options: Any) -> Cascade:
    """Call `load`, and raise an InputError if the run holds a policy instead of a cascade."""
    if _holds_policy(run_dir):  # it is refused before it can ask for the user's module
        raise policies.PolicyError(run_dir)
    return cast(Cascade, load(run_dir, **options))


def _holds_policy(run_dir: str | Path) -> bool:
    return policies.POLICY in _read_structure(Path(run_dir).expanduser())


def load_policy(run_dir: str | Path, module: nn.Module | None = None, trust_code: bool = False) -> Policy:
    """Call `load`, and raise an InputError if the run holds a cascade instead of a policy."""
    if not _holds_policy(run_dir):
        raise InputError(f"{run_dir} holds a model of rows, and not a policy from task=gym.")
    return cast(Policy, load(run_dir, trust_code=trust_code, module=module))


def built_in_fallback(run_dir: str) -> DenseNetwork | None:
    """Return a run's built-in fallback, or None if it has none or the user's own.

    The stages are not loaded, as they may need the user's own models.
    """
    saved = saved_fallback(run_dir)
    with _reading(Path(run_dir)):
        return DenseNetwork.restored(saved) if saved and "layers" in saved.data else None


def split_format(run_dir: str) -> int | None:
    """Return the older format whose split gave this run's training rows; None for the current split."""
    structure, _, report = _read(Path(run_dir).expanduser())
    return report.get("split_as_in_format") if structure["format"] > 2 else 2


def saved_fallback(run_dir: str | Path) -> Saved | None:
    """Return the stored data and tensors of a run's fallback, without building a model."""
    structure, tensors, _ = _read(Path(run_dir).expanduser())
    entry = structure.get("fallback")  # a policy has no such key
    return Saved(entry, under("fallback", tensors)) if entry else None


class _Files(NamedTuple):
    structure: dict[str, Any]
    tensors: dict[str, Tensor]
    report: dict[str, Any]


def _read_structure(folder: Path) -> dict[str, Any]:
    """Read the model.json of a finished run whose format this release knows."""
    if not (folder / REPORT).is_file():
        raise InputError(f"{folder} has no {REPORT}, so it is not the folder of a finished run.")
    with _reading(folder):
        structure = json.loads((folder / STRUCTURE).read_bytes())
        written = int(structure["format"])
    if written > formats.FORMAT:
        raise InputError(
            f"{folder} has format {written}, and this neuroevo reads up to {formats.FORMAT}. Upgrade it."
        )
    return structure


def _read(folder: Path) -> _Files:
    """Read a run's files, check their checksums, and convert them to the current format."""
    structure = _read_structure(folder)
    with _reading(folder):
        numbers, report = (folder / NUMBERS).read_bytes(), json.loads((folder / REPORT).read_bytes())
        formats.check_seals(structure, numbers, report)
        tensors = load_bytes(numbers)
        if int(structure["format"]) == 1:
            formats.from_format_1(structure, tensors)
        formats.spell_out_layers(structure)
    return _Files(structure, tensors, report)


def _rival_folder(folder: Path, rival: str) -> Path:
    saved = sorted(path.parent.name for path in folder.glob(f"{RIVALS}/*/{REPORT}"))
    if (name := _folder_name(rival)) not in saved:
        fix = f"Choose from: {', '.join(saved)}" if saved else "A run with rivals=true saves those"
        raise InputError(f"{folder} holds no certified rival named {rival!r}. {fix}.")
    return folder / RIVALS / name


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    """Turn any error from reading the files in `folder` into an InputError that calls them damaged."""
    try:
        yield
    except OwnModelError:
        raise
    except (*MALFORMED, OSError, SafetensorError) as error:
        raise_if_transient(error)
        raise InputError(
            f"The model in {folder} is damaged ({error!s:.200}). Restore it, or run again."
        ) from error


def _signature(
    structure: dict[str, Any], tensors: dict[str, Tensor], kind: OutputSpec | None, trust_code: bool
) -> Signature:
    layout, featurizer = structure.get("layout"), structure.get("featurizer")
    preprocessor: Any = structure.get("preprocessor")
    encoding = None
    if structure["encoding"]:
        from neuroevo.data.tables.encoding import TableEncoding  # pandas is slow to import

        encoding = TableEncoding.from_json(structure["encoding"])
    return Signature(
        shape=tuple(structure["input_shape"]),
        classes=tuple(structure["classes"]),
        n_outputs=structure["n_outputs"],
        encoding=encoding,
        columns=tuple(structure.get("columns", ())),
        plain_images=structure["plain_images"],
        preprocessor=preprocessor and Preprocessor.from_json(preprocessor),
        pooling=structure["pooling"] and Pooling(**structure["pooling"]),
        layout=layout and Layout.from_json(layout),
        featurizer=featurizer and Featurizer.restored(featurizer, under("featurizer", tensors)),
        target_offset=structure["target_offset"],
        spec=choosing.from_json(structure["output"], kind, trust_code) if "output" in structure else None,
    )


def _stage_to_json(spec: StageSpec) -> dict[str, Any]:
    # JSON has no infinity, which stands for "never answers" and "always answers".
    threshold = spec.threshold if math.isfinite(spec.threshold) else str(spec.threshold)
    return {
        "name": spec.name,
        "reads": spec.combination.reads,
        "formula": tree.to_json(spec.combination.formula),
        "threshold": threshold,
        "min_margin": spec.min_margin,
        "blend": spec.blend,
        "origin": spec.origin,
    }


def _stage_from_json(stage: dict[str, Any]) -> StageSpec:
    combination = Combination(tuple(stage["reads"]), tree.from_json(stage["formula"]))
    check_formula(combination.formula, len(combination.reads))
    threshold, min_margin = float(stage["threshold"]), float(stage["min_margin"])
    origin = Origin(stage.get("origin") or formats.origin_by_name(stage["name"]))
    return StageSpec(stage["name"], combination, threshold, min_margin, stage.get("blend", False), origin)
