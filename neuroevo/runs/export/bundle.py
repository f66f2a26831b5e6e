"""Exporting a cascade as a bundle: a folder that `Predictor` serves without PyTorch."""

import warnings
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, requires, version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from neuroevo.bundle import folder as files
from neuroevo.bundle.predictor import Predictor
from neuroevo.cascade.machine_check import Serves
from neuroevo.cascade.module import Cascade
from neuroevo.core.errors import InputError
from neuroevo.core.torch_state import torch_defaults
from neuroevo.runs.export.bundle_contents import BundleWriter
from neuroevo.runtimes.onnx.options import OPENVINO

ALWAYS_NEEDED = ("numba", "numpy", "onnx", "onnxruntime")
OPENING = """\
# What neuroevo.Predictor needs for this bundle, in the versions that it was exported with.
# Then install neuroevo {version} or later with `pip install --no-deps`, which leaves out PyTorch.
"""
CLOSING = """\
# onnx imports this library, and its release 0.7.0 adds up to a second to each start.
ml-dtypes!=0.7.0
"""


@torch_defaults()
def export_bundle(cascade: Cascade, folder: str | Path, *, stages_only: bool = False) -> Path:
    """Write a cascade as a bundle, which `Predictor` and `neuroevo serve` serve without PyTorch.

    Args:
        cascade: The result of `fit_cascade`, `recalibrate` or `load`.
        folder: A new or empty folder, or an earlier bundle, whose own files are then replaced.
        stages_only: Leave out the fallback. Rows that no stage answers then get no answer.

    Returns:
        The folder.

    Raises:
        InputError: naming the part of the cascade that a bundle cannot hold. The folder is then unchanged.
    """
    if not isinstance(cascade, Cascade):
        raise InputError(f"A bundle holds a cascade, not a {type(cascade).__name__}. Load the run first.")
    target = files.checked_destination(Path(folder).expanduser())
    if cascade.is_outdated():
        raise InputError(
            "The fallback or its arithmetic has changed since the certificate. Recalibrate first."
        )
    is_new = not target.exists()
    target.mkdir(parents=True, exist_ok=True)
    try:
        with TemporaryDirectory(".partial", ".", target) as name:
            writer = BundleWriter(cascade, Path(name), stages_only)
            writer.write()
            _write_requirements(Path(name), writer.structure, cascade.report)
            _check_served(Path(name), writer.structure)
            _move_in(Path(name), target)
    finally:
        if is_new and not any(target.iterdir()):
            target.rmdir()
    return target


def _write_requirements(folder: Path, structure: dict[str, Any], report: dict[str, Any] | None) -> None:
    """List the libraries in the versions that the certificate records, or else in those installed."""
    labels = ((report or {}).get("guarantee") or {}).get("runtimes", {}).values()
    certified = dict(label.split(" ", 1) for label in labels)
    runtimes = {entry["settings"].get("options", {}).get("runtime") for entry in structure["models"].values()}
    names = {*ALWAYS_NEEDED, *(runtimes & {OPENVINO})}
    if library := files.READING_LIBRARIES.get(structure["inputs"]["reads"]):
        names.add(library.distribution)
    lines = "".join(f"{_pinned(name, certified)}\n" for name in sorted(names))
    opening = OPENING.format(version=version("neuroevo"))
    (folder / files.REQUIREMENTS).write_text(opening + lines + CLOSING, "utf-8")

    extra = 'extra == "serve"'
    server = [
        line.removesuffix(extra).removesuffix(" and ").rstrip("; ")
        for line in requires("neuroevo") or ()
        if line.endswith(extra)
    ]
    lines = "".join(
        f"{line}\n" for line in ["# What `neuroevo serve` needs.", f"-r {files.REQUIREMENTS}", *server]
    )
    (folder / files.SERVER_REQUIREMENTS).write_text(lines, "utf-8")


def _pinned(name: str, certified: dict[str, str]) -> str:
    with suppress(PackageNotFoundError):  # another distribution, such as onnxruntime-gpu, provides the module
        return f"{name}=={certified.get(name) or version(name)}"
    return name


def _check_served(folder: Path, structure: dict[str, Any]) -> None:
    """Load the new bundle, and refuse it if its compressed models do not repeat their fingerprint."""
    with warnings.catch_warnings(action="ignore"):
        serves = Predictor(folder).serves
    if serves == Serves.FALLBACK:
        compressed = set(structure["compressed"])
        names = [stage["name"] for stage in structure["stages"] if compressed & set(stage["reads"])]
        raise InputError(
            f"A bundle cannot hold {' and '.join(map(repr, names))}: outside PyTorch, the scores are not "
            "those that were certified. Fit with serve.runtime=onnxruntime, or serve with neuroevo.load."
        )


def _move_in(source: Path, target: Path) -> None:
    """Replace the files of any earlier bundle. A server that has mapped them keeps the old ones."""
    earlier = set[str]()
    with suppress(OSError, ValueError):
        earlier = set(files.listed_files(target))
    names = {path.name for path in source.iterdir()}
    for name in names:
        (source / name).replace(target / name)
    for name in earlier - names:
        (target / name).unlink(missing_ok=True)
