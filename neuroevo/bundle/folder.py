"""The files of a bundle, and their checksums.

`bundle.json` describes the cascade. Each model, and each function that PyTorch would compute, is an ONNX
graph whose large tensors are in `weights.bin`. The other numbers are in `arrays.npz`. Nothing is pickled.
"""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from neuroevo.core.errors import InputError, one_line
from neuroevo.core.failures import raise_if_transient

FORMAT = 1
STRUCTURE = "bundle.json"
CERTIFICATE = "certificate.json"
ARRAYS = "arrays.npz"
TOKENIZER = "tokenizer.json"
CHECKSUMS = "SHA256SUMS"  # of every file that is served from, in the format of the program sha256sum
REQUIREMENTS = "requirements.txt"
SERVER_REQUIREMENTS = "requirements-serve.txt"


class Library(NamedTuple):
    """A library by the names under which it is installed and imported."""

    distribution: str
    module: str


READING_LIBRARIES = {  # by what the model reads
    "text": Library("tokenizers", "tokenizers"),
    "queries": Library("tokenizers", "tokenizers"),
    "images": Library("pillow", "PIL"),
    "table": Library("pandas", "pandas"),
}


def graph_file(name: str) -> str:
    """Return the name of the file that holds this graph."""
    return f"{name}.onnx"


def checksum_of(path: Path) -> str:
    """Return the SHA-256 of a file, which is read in small pieces."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def listed_files(folder: Path) -> dict[str, str]:
    """Return the checksum that was recorded for each file, by its name."""
    lines = (line.split("  ", 1) for line in (folder / CHECKSUMS).read_text("utf-8").splitlines())
    return {Path(name).name: checksum for checksum, name in lines}


def checked_destination(folder: Path) -> Path:
    """Return `folder` if writing a bundle there destroys nothing: it is new, empty or an earlier bundle."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, and a bundle is a folder. Choose another name.")
    is_bundle = (folder / STRUCTURE).is_file() and (folder / CHECKSUMS).is_file()
    if folder.exists() and not is_bundle and any(path.suffix != ".partial" for path in folder.iterdir()):
        raise InputError(f"{folder} holds files, and is not a bundle. Choose a new or empty folder.")
    return folder


def read_structure(folder: Path) -> dict[str, Any]:
    """Return the content of `bundle.json`, if this is a whole bundle in a format that this release reads."""
    if not (folder / STRUCTURE).is_file():
        is_run = (folder / "model.json").is_file()
        cause = (
            "is the folder of a run" if is_run else f"has no {STRUCTURE}" if folder.exists() else "is missing"
        )
        raise InputError(
            f"{folder} {cause}. Write a bundle: neuroevo export run_dir=DIR output=BUNDLE format=bundle"
        )
    with reading(folder):
        structure = json.loads((folder / STRUCTURE).read_bytes())
        written = int(structure["format"])
    if written > FORMAT:
        raise InputError(
            f"{folder} has format {written}, and this neuroevo reads up to {FORMAT}. Upgrade it."
        )
    with reading(folder):
        listed = listed_files(folder)
        for name in (STRUCTURE, *structure["files"]):
            if name not in listed or checksum_of(folder / name) != listed[name]:
                raise ValueError(f"{name} does not have its checksum")
    return structure


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    """Turn an error in reading a bundle into an InputError that names the damage or a missing library."""
    try:
        yield
    except ImportError as error:
        fix = f"pip install -r {folder / REQUIREMENTS}"
        raise InputError(f"This bundle needs {error.name or one_line(error)}. Install it: {fix}") from error
    except Exception as error:  # the readers of JSON, NumPy and ONNX share no other base class
        raise_if_transient(error)
        raise InputError(
            f"The bundle in {folder} is damaged ({one_line(error)}). Copy or export it again."
        ) from error
