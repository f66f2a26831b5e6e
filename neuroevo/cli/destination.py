"""Where a command may write its result."""

from pathlib import Path

from neuroevo.core.errors import InputError


def destination(output: Path, mark: bytes, source: Path | None = None) -> Path:
    """The file behind `output`, if writing it loses nothing.

    It must be new, empty, or an earlier result of the same command, which has `mark` in its first bytes.
    That keeps a slip of the hand from costing a run's own files, the training table or a program's source.
    """
    target = output.resolve()
    if not target.exists():
        if not (above := next(parent for parent in target.parents if parent.exists())).is_dir():
            raise InputError(
                f"output={output} lies inside {above.name}, which is a file. Choose another path."
            )
        return target
    if not target.is_file():
        raise InputError(f"output={output} is not a file. Give the path of the file to write.")
    if source is not None and source.exists() and target.samefile(source):
        raise InputError(f"output={output} is the input. Choose another name.")
    with target.open("rb") as file:
        start = file.read(len(mark) + 8)
    if start and mark not in start:
        raise InputError(
            f"output={output} exists, and this command did not write it. Choose another name, or remove it."
        )
    return target
