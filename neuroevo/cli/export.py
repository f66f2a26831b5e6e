"""`neuroevo export`. Each format imports its own libraries, after the command has been checked."""

from pathlib import Path
from typing import Any

from neuroevo.cli.arguments import destination, parse, path
from neuroevo.cli.predict import LOADING, given
from neuroevo.core.errors import InputError

USAGE = "neuroevo export run_dir=DIR output=FILE.onnx|FILE.c"


def main(arguments: list[str]) -> None:
    settings = parse(arguments, {"run_dir": path, "output": path}, LOADING, USAGE)
    run_dir, output = settings["run_dir"], settings["output"]
    match output.suffix.lower():
        case ".onnx":
            print(_export_onnx(run_dir, output, given(settings, LOADING)))
        case ".c":
            print(_export_c(run_dir, output, settings.get("rival")))
        case _:
            raise InputError(
                f"output must end in .onnx (the whole cascade) or .c (its stages), unlike {output}."
            )


def _export_onnx(run_dir: Path, output: Path, loading: dict[str, Any]) -> str:
    from neuroevo.runs.export.onnx_model import PRODUCER, to_onnx
    from neuroevo.runs.storage import load

    target = destination(output, PRODUCER.encode())  # the second field of an ONNX file
    cascade = load(run_dir, **loading)
    model = to_onnx(cascade)
    _write(target, model.SerializeToString())
    shape, fields = ", ".join(map(str, cascade.signature.shape)), [one.name for one in model.graph.output]
    return f"Wrote {output}: from float32 x [N, {shape}] to {', '.join(fields)}."


def _export_c(run_dir: Path, output: Path, rival: str | None) -> str:
    from neuroevo.backends.c_source import OPENING, not_held, prototype_of, to_c
    from neuroevo.cascade.models.custom import OwnModelError
    from neuroevo.runs.storage import load

    target = destination(output, OPENING.encode())
    try:
        cascade = load(run_dir, rival=rival, stages_only=True)
    except OwnModelError as error:
        raise not_held(f"your {error.role.noun}") from None
    _write(target, to_c(cascade, output.stem).encode())
    return f"Wrote {output}: {prototype_of(cascade, output.stem)};"


def _write(target: Path, content: bytes) -> None:
    from neuroevo.core.files import write_whole

    target.parent.mkdir(parents=True, exist_ok=True)
    write_whole(target, content)
