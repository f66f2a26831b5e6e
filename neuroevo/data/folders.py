"""Finding the images in a folder, with the class and the part of the split that its subfolders give each."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from neuroevo.core.errors import InputError
from neuroevo.data.images import SUFFIXES, visible_files
from neuroevo.data.labels import WITHOUT_LABELS

_ROLES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


class Picture(NamedTuple):
    """One image file."""

    path: Path
    name: str  # relative to the folder that the user named
    label: str | None


class Pictures(NamedTuple):
    """The image files of each dataset, and notes for the user on how the folder was read."""

    train: list[Picture]
    test: list[Picture]
    held_out: list[Picture]
    notes: list[str]


def find_pictures(folder: Path, held_out: Path | None, is_log: bool = False) -> Pictures:
    """List the images below `folder`, which may have `train`, `val` and `test` subfolders.

    Args:
        folder: The folder to search. Each class has a subfolder.
        held_out: A folder of held-out images. If it lies inside `folder`, its images are not used twice.
        is_log: Whether the images are a log of inputs, which needs no class folders.
    """
    notes: list[str] = []
    labelled = partial(_labelled, notes=notes, is_log=is_log)
    held = []
    if held_out is not None:
        if folder.resolve().is_relative_to(held_out.resolve()):
            raise InputError("task.held_out contains the training images. Name a folder of other images.")
        held = labelled(held_out, "", _images(held_out, None, notes))
    files = _images(folder, held_out, notes)
    subfolders = sorted({file.parts[0] for file in files if len(file.parts) > 1})
    roles = {top: _ROLES[top.lower()] for top in subfolders if top.lower() in _ROLES}

    # A `train` folder among other folders, with no `test` or `val`, may be a class of vehicles.
    if "train" not in roles.values() or len(roles) == 1 < len(subfolders):
        notes += [f"The folder {top} is read as a class." for top in roles]
        return Pictures(labelled(folder, "", files), [], held, notes)

    _note_left_out(
        [file for file in files if file.parts[0] not in roles], f"outside {', '.join(roles)}", notes
    )
    parts: dict[str, list[Picture]] = {"train": [], "test": []}
    for top, role in roles.items():
        if role == "validation":
            role = "train" if "test" in roles.values() else "test"
            notes.append(
                f"The folder {top} is {'added to the training data' if role == 'train' else 'the test set'}. "
                "To validate and calibrate on it, name it in task.held_out."
            )
        parts[role] += labelled(folder, top, [file for file in files if file.parts[0] == top])
    return Pictures(parts["train"], parts["test"], held, notes)


def _images(folder: Path, excluded: Path | None, notes: list[str]) -> list[Path]:
    """Return the paths of the images relative to `folder`, without those below `excluded`."""
    files = visible_files(folder)
    if excluded is not None:
        real_excluded = excluded.resolve()
        parents = {
            parent
            for parent in {file.parent for file in files}
            if parent.resolve().is_relative_to(real_excluded)
        }
        files = [file for file in files if file.parent not in parents]
    files = [file.relative_to(folder) for file in files]
    images = [file for file in files if file.suffix.lower() in SUFFIXES]
    if not images:
        raise InputError(f"There are no images ({', '.join(sorted(SUFFIXES))}) in {folder}.")
    _note_left_out([file for file in files if file.suffix.lower() not in SUFFIXES], "of other types", notes)
    return images


def _labelled(folder: Path, top: str, files: Sequence[Path], notes: list[str], is_log: bool) -> list[Picture]:
    """Give each file its class, which is the name of its first folder below `folder / top`."""
    depth = 1 if top else 0
    loose = [file for file in files if len(file.parts) < depth + 2]
    if loose and is_log:
        return [Picture(folder / file, file.as_posix(), None) for file in files]
    if len(loose) == len(files):
        fix = f", or set task.path to {folder / 'train'}" if top and _ROLES[top.lower()] != "train" else ""
        raise InputError(
            f"The images in {folder / top} have no class. Put them in a folder for each class{fix}. "
            f"{WITHOUT_LABELS}."
        )
    _note_left_out(loose, "in no class folder", notes)
    labelled = (file for file in files if len(file.parts) >= depth + 2)
    return [Picture(folder / file, file.as_posix(), file.parts[depth]) for file in labelled]


def _note_left_out(files: Sequence[Path], which: str, notes: list[str]) -> None:
    if files:
        notes.append(f"Left out {len(files):,} file(s) {which}, such as {files[0].as_posix()}.")
