"""`neuroevo export`: writes a run's model as a bundle, as an ONNX file or as C source.

The slow libraries are imported only after the arguments have been checked.
"""

from pathlib import Path
from typing import Any

from neuroevo.bundle.folder import checked_destination, listed_files, read_structure
from neuroevo.cli.arguments import boolean, destination, parse, path
from neuroevo.cli.predict import LOADING, given
from neuroevo.core.errors import InputError, check_choice

USAGE = "neuroevo export run_dir=DIR output=FILE.onnx|FILE.c, or output=FOLDER format=bundle"
FORMATS = ("onnx", "c", "bundle")
PORTABLE_NOTE = (
    "\nOnly PyTorch runs the fastest form of these stages, so the bundle holds their portable form. "
    "That is certified too, but may be slower."
)


def main(arguments: list[str]) -> None:
    """Export a cascade or a policy. Unless `format` is given, the output's suffix names it."""
    optional = {**LOADING, "format": str, "stages_only": boolean}
    settings = parse(arguments, {"run_dir": path, "output": path}, optional, USAGE)
    run_dir = settings["run_dir"]
    output = settings["output"]
    suffix = output.suffix.lower().removeprefix(".")
    check_choice("format", chosen := settings.get("format", "onnx" if suffix != "c" else "c"), FORMATS)
    if chosen == "bundle":
        print(_export_bundle(run_dir, output, given(settings, LOADING), settings.get("stages_only", False)))
        return
    if suffix != chosen:
        raise InputError(
            f"output must end in .onnx (the whole cascade) or .c (its stages), and suit any format, unlike "
            f"{output}. For a folder that needs no PyTorch, add format=bundle."
        )
    if "stages_only" in settings:
        raise InputError("stages_only is a setting of format=bundle.")

    from neuroevo.runs.policies import PolicyError

    try:
        print((_export_onnx if chosen == "onnx" else _export_c)(run_dir, output, given(settings, LOADING)))
    except PolicyError:  # it has already been checked that `output` may be written
        print(_export_policy(run_dir, output, given(settings, LOADING)))


def _export_bundle(run_dir: Path, output: Path, loading: dict[str, Any], stages_only: bool) -> str:
    checked_destination(output)

    from neuroevo.cascade.models.settings import FALLBACK, OwnModelError
    from neuroevo.runs.export.bundle import export_bundle
    from neuroevo.runs.policies import PolicyError
    from neuroevo.runs.storage import load_cascade

    try:
        cascade = load_cascade(run_dir, stages_only=stages_only, **loading)
    except PolicyError:
        raise InputError("A bundle cannot hold a policy. Export it to .onnx or .c.") from None
    except OwnModelError as error:
        raise InputError(
            f"{error} In Python, neuroevo.export_bundle takes the loaded cascade."
            + " To leave the fallback out, add stages_only=true." * (error.role == FALLBACK)
        ) from None
    export_bundle(cascade, output)
    size = sum((output / name).stat().st_size for name in listed_files(output))
    note = PORTABLE_NOTE if read_structure(output)["is_portable"] else ""
    return f"Wrote {output} ({size / 1e6:,.2f} MB). Serve it with `neuroevo serve bundle={output}`.{note}"


def _export_policy(run_dir: Path, output: Path, loading: dict[str, Any]) -> str:
    from neuroevo.backends.single_net import export
    from neuroevo.cascade.models.settings import OwnModelError
    from neuroevo.nets.modules import SparseNet
    from neuroevo.runs.export.policy import whole_graph
    from neuroevo.runs.storage import load

    try:
        policy: Any = load(run_dir, rival=loading.get("rival"))
    except OwnModelError:
        raise InputError(
            "This policy is a module of your own. Export neuroevo.load(...).net with torch.onnx."
        ) from None
    graph, meaning = whole_graph(policy)
    export(SparseNet(graph), output)
    state = " It also takes and gives a state, which starts as zeros." * graph.recurrent
    return f"Wrote {output}: x is the flattened observation, and y is {meaning}.{state}"


def _export_onnx(run_dir: Path, output: Path, loading: dict[str, Any]) -> str:
    from neuroevo.runs.export.onnx_model import PRODUCER, to_onnx
    from neuroevo.runs.storage import load_cascade

    target = destination(output, PRODUCER.encode())  # our own ONNX files begin with the producer's name
    cascade = load_cascade(run_dir, **loading)
    model = to_onnx(cascade)
    _write(target, model.SerializeToString())
    inputs = ", ".join(f"{field.name} ({field})" for field in cascade.signature.input_layout.fields)
    return f"Wrote {output}: from {inputs} to {', '.join(value.name for value in model.graph.output)}."


def _export_c(run_dir: Path, output: Path, loading: dict[str, Any]) -> str:
    from neuroevo.backends.c_source import OPENING, held_stages, left_out_note, prototype_of, to_c
    from neuroevo.cascade.models.settings import OwnModelError
    from neuroevo.runs.storage import load_cascade

    target = destination(output, OPENING.encode())
    try:
        cascade = load_cascade(run_dir, stages_only=True, **loading)
    except OwnModelError as error:
        raise InputError(
            f"The C file cannot hold your {error.role.noun}. Export the model to .onnx, or add "
            "trust_code=true to export any evolved stages before it."
        ) from None
    _write(target, to_c(cascade, output.stem).encode())
    note = left_out_note(cascade, held_stages(cascade))
    return f"Wrote {output}: {prototype_of(cascade, output.stem)};" + (f"\n{note}" if note else "")


def _write(target: Path, content: bytes) -> None:
    from neuroevo.core.files import write_whole

    target.parent.mkdir(parents=True, exist_ok=True)
    write_whole(target, content)
