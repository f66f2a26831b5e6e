"""Deciding whether the progress of an interrupted run can be used by the run that continues it."""

from typing import Any

from neuroevo.core.checkpoints import Checkpoints
from neuroevo.core.errors import InputError
from neuroevo.runs.formats import FORMAT

TRAINING_DIGEST = slice(64)  # a digest begins with that of the training rows
# The settings that an older config.yaml lacks.
ADDED_LATER = (
    "split.near_duplicates",
    "serve.runtime",
    "task.module",
    "task.critic",
    "task.start",
    "task.tolerance",
    "task.top_k",
)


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
    """Record which data the checkpoints belong to, and return a message about any earlier progress.

    Raises an InputError if the data has changed. If an earlier release began the run, only its fallback is
    kept, and only if the training rows are the same.

    Args:
        checkpoints: The run's saved progress.
        digest: A hash of the rows and the fallback.
        encoded: Whether the rows come from a table. Format 1 encoded some tables differently, so for its runs
            a different digest need not mean different data.
        subject: What the error message says has changed.
    """
    fallback_format = format_of_fallback(checkpoints)
    message = None
    if began := checkpoints.load("digest"):
        is_current = began.get("format") == FORMAT
        if is_current and began["sha256"] == digest:
            return "Continuing the unfinished run."
        same_training = began["sha256"][TRAINING_DIGEST] == digest[TRAINING_DIGEST]
        is_encoded_anew = encoded and "format" not in began
        loses_fallback = fallback_format and not same_training
        if is_current or (loses_fallback and not is_encoded_anew):
            raise InputError(f"{subject} has changed since this run began. Set another run_dir.")
        if same_training and (state := checkpoints.load("fallback")):
            checkpoints.save("fallback", {"before": {}} | state)  # format 1 lacks that entry
        checkpoints.discard(keep=["digest", *["fallback"] * same_training])
        lost = "its fallback and its search begin" if loses_fallback else "its search begins"
        message = f"An earlier neuroevo began this run, so {lost} again."
    checkpoints.save("digest", {"sha256": digest, "format": FORMAT, "fallback_format": fallback_format})
    return message


def earlier_config(before: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """Return the flat settings of an unfinished run, with those filled in that its release did not have."""
    if "designer.name" not in before:
        before = _config_from_format_1(before, now)
    return {key: now[key] for key in ADDED_LATER if key in now} | before


def _config_from_format_1(before: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """Convert the flat settings of format 1.

    That format names no designer, tuner or cost, and has population sizes that had no effect.
    """
    kept = {key: value for key, value in before.items() if key in now or not key.endswith(".population_size")}
    added = ("designer.name", "tuner.name", "cost", "serve.batch_size", "copies")
    as_it_was = {"search.selection": "fitness", "tuner.least_squares": False}
    if before.get(key := "tuner.cma_evaluations") == 480 and now.get(key) is None:  # its default
        kept[key] = None
    kept |= {key: now.get(key) for key in added}
    return kept | {key: value for key, value in as_it_was.items() if key in now}
