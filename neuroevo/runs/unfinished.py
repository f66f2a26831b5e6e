"""Whether the progress that an interrupted run saved is good for the run that now continues it."""

from itertools import count
from typing import Any

from neuroevo.core.checkpoints import Checkpoints
from neuroevo.core.errors import InputError
from neuroevo.runs.formats import FORMAT

TRAINING_DIGEST = slice(64)  # a digest begins with that of the training rows


def splits_by_row(checkpoints: Checkpoints) -> bool:
    """Format 1 let copies of a row part. Its fallback is kept by keeping its training rows."""
    began = checkpoints.load("digest")
    return began is not None and began.get("by_row", checkpoints.load("fallback") is not None)


def pin(
    checkpoints: Checkpoints, digest: str, encoded: bool, subject: str = "The data or the fallback"
) -> str | None:
    """Tie the progress to the `digest` of the rows and the fallback, and say what becomes of any so far.

    Since format 1, copies are left out of the split and some tables are `encoded` otherwise.
    """
    began, state = checkpoints.load("digest"), {"sha256": digest, "format": FORMAT}
    again = bool(began and "format" not in began and _progress_from_format_1(checkpoints))
    if began and began["sha256"] == digest:
        return (
            "Continuing the unfinished run."
            + again * " An earlier neuroevo began its search, which begins again."
        )
    by_row, message = splits_by_row(checkpoints), None
    if began:
        same_training = began["sha256"][TRAINING_DIGEST] == digest[TRAINING_DIGEST]
        if "format" in began or (by_row and not same_training and not encoded):
            raise InputError(f"{subject} has changed since this run began. Set another run_dir.")
        checkpoints.discard(keep=["digest", *["fallback"] * same_training])
        lost = "its search begins" if same_training or not by_row else "its fallback and its search begin"
        message = (
            f"An earlier neuroevo began this run, and read or split the rows otherwise, so {lost} again."
        )
    checkpoints.save("digest", state | {"by_row": by_row})
    return message


def _progress_from_format_1(checkpoints: Checkpoints) -> bool:
    """Whether the search was one of blueprints, which cannot go on."""
    for name, added in (("stopwatch", {"processes": 1}), ("fallback", {"before": {}})):
        if state := checkpoints.load(name):
            checkpoints.save(name, added | state)
    for name in (f"search{number}" for number in count(1)):
        if not (state := checkpoints.load(name)):
            break
        if "blueprint" in state["history"][0]:
            checkpoints.discard(keep=["digest", "fallback", "stopwatch"])
            return True
        if "evolution" in state:
            checkpoints.save(name, state | {"evolution": {"pruned": None, "rngs": {}} | state["evolution"]})
    return False


def config_from_format_1(before: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """Of flat settings. It named no designer, tuner or cost, and had sizes that did nothing."""
    kept = {key: value for key, value in before.items() if key in now or not key.endswith(".population_size")}
    added = ("designer.name", "tuner.name", "cost", "serve.batch_size", "copies")
    as_it_was = {"search.selection": "fitness", "tuner.least_squares": False}
    if before.get(key := "tuner.cma_evaluations") == 480 and now.get(key) is None:  # its default
        kept[key] = None
    return (
        kept
        | {key: now.get(key) for key in added}
        | {key: one for key, one in as_it_was.items() if key in now}
    )
