"""Whether the progress that an interrupted run saved is good for the run that now continues it."""

from typing import Any

from neuroevo.core.checkpoints import Checkpoints
from neuroevo.core.errors import InputError
from neuroevo.runs.formats import FORMAT

TRAINING_DIGEST = slice(64)  # a digest begins with that of the training rows
ADDED_IN_FORMAT_3 = ("split.near_duplicates",)


def format_of_fallback(checkpoints: Checkpoints) -> int | None:
    """Return the older format whose split gave the unfinished run's fallback its training rows, if any."""
    began = checkpoints.load("digest")
    if began is None or checkpoints.load("fallback") is None:
        return None
    if began.get("format", 1) == FORMAT:
        return began["fallback_format"]
    return 1 if began.get("by_row", True) else 2


def pin(
    checkpoints: Checkpoints, digest: str, encoded: bool, subject: str = "The data or the fallback"
) -> str | None:
    """Tie the progress to the `digest` of the rows and the fallback, and say what becomes of any so far.

    Of a run that an earlier release began, only the fallback is kept. That must have the same training rows,
    except that format 1 `encoded` some tables in a way that is gone.
    """
    began, fallback_format, message = checkpoints.load("digest"), format_of_fallback(checkpoints), None
    if began:
        is_current = began.get("format") == FORMAT
        if is_current and began["sha256"] == digest:
            return "Continuing the unfinished run."
        same_training = began["sha256"][TRAINING_DIGEST] == digest[TRAINING_DIGEST]
        is_encoded_anew = encoded and "format" not in began
        if is_current or (fallback_format and not same_training and not is_encoded_anew):
            raise InputError(f"{subject} has changed since this run began. Set another run_dir.")
        if same_training and (state := checkpoints.load("fallback")):
            checkpoints.save("fallback", {"before": {}} | state)  # format 1 lacks that entry
        checkpoints.discard(keep=["digest", *["fallback"] * same_training])
        lost = (
            "its fallback and its search begin"
            if fallback_format and not same_training
            else "its search begins"
        )
        message = f"An earlier neuroevo began this run, so {lost} again."
    checkpoints.save("digest", {"sha256": digest, "format": FORMAT, "fallback_format": fallback_format})
    return message


def earlier_config(before: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """Return the flat settings of an unfinished run, with those filled in that its release did not have."""
    if "designer.name" not in before:
        before = _config_from_format_1(before, now)
    return {key: now[key] for key in ADDED_IN_FORMAT_3 if key in now} | before


def _config_from_format_1(before: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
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
