"""`neuroevo export`. Each format imports its own libraries, after the command has been checked."""

from pathlib import Path

from neuroevo.cli.arguments import boolean, parse, path
from neuroevo.cli.destination import destination
from neuroevo.core.errors import InputError

USAGE = "neuroevo export run_dir=DIR output=FILE.onnx|FILE.c"


def main(arguments: list[str]) -> None:
    settings = parse(arguments, {"run_dir": path, "output": path}, {"trust_code": boolean}, USAGE)
    run_dir, output = settings["run_dir"], settings["output"]
    match output.suffix.lower():
        case ".onnx":
            print(_export_onnx(run_dir, output, settings.get("trust_code", False)))
        case ".c":
            print(_export_c(run_dir, output))
        case _:
            raise InputError(
                f"output must end in .onnx (the whole cascade) or .c (the evolved stages), unlike {output}."
            )


def _export_onnx(run_dir: Path, output: Path, trust_code: bool) -> str:
    from neuroevo.runs.export.onnx_model import PRODUCER, to_onnx
    from neuroevo.runs.storage import load

    target = destination(output, PRODUCER.encode())  # the second field of an ONNX file
    cascade = load(run_dir, trust_code=trust_code)
    model = to_onnx(cascade)
    _write(target, model.SerializeToString())
    shape, fields = ", ".join(map(str, cascade.signature.shape)), [one.name for one in model.graph.output]
    return f"Wrote {output}: from float32 x [N, {shape}] to {', '.join(fields)}."


def _export_c(run_dir: Path, output: Path) -> str:
    from neuroevo.backends.c_source import OPENING, prototype_of, to_c
    from neuroevo.runs.storage import load

    target = destination(output, OPENING.encode())
    cascade = load(run_dir, stages_only=True)
    _write(target, to_c(cascade, output.stem).encode())
    return f"Wrote {output}: {prototype_of(cascade, output.stem)};"


def _write(target: Path, content: bytes) -> None:
    from neuroevo.core.files import write_whole

    target.parent.mkdir(parents=True, exist_ok=True)
    write_whole(target, content)
