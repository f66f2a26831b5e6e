"""`Task`, the one form in which data enters a run, and `Purpose`, which says what it is read for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from torch.utils.data import Dataset

from neuroevo.core.errors import InputError, check_choice
from neuroevo.data.preprocessors import Preprocessor

Kind = Literal["classification", "regression", "forecast"]
CLASS_KINDS = ("classification", "binary")
OTHER_KINDS = ("multilabel", "tagging", "regression", "embedding", "ranking")  # of a user's own fallback


def check_kind(kind: str | None) -> None:
    """Refuse a `task.kind` that rows cannot be read for. Those in `Purpose.spec` are read as a log."""
    if kind in OTHER_KINDS and kind != "regression":
        raise InputError(f"The kind {kind} describes a trained model of your own, and none was given.")
    if kind is not None:
        check_choice("task.kind", kind, (*CLASS_KINDS, *OTHER_KINDS))


class Purpose(NamedTuple):
    """What the rows are read for. The default is to train a built-in fallback on them."""

    own_model: bool = False  # whether the user brings a trained fallback, which takes inputs of any form
    is_log: bool = False  # whether the budget is also max_disagreement, so that labels are optional
    preprocessor: Preprocessor | None = None  # a hub model's tokenizer or image transform
    stated_kind: str | None = None  # the user's `task.kind`, if they gave one
    classes: tuple[str, ...] = ()  # a hub model's classes, which tell a label from the second text of a pair
    # Takes some inputs, and refuses a hub model whose answers to them differ from those of its own library.
    check: Callable[[Sequence[Any]], None] | None = None
    spec: Any = (
        None  # the `OutputSpec` of a fallback whose answer is not its top class; labels are then unused
    )


TRAINING = Purpose()


@dataclass(frozen=True, kw_only=True)
class Task:
    """The datasets of a run, and what is known about them.

    Each dataset holds pairs `(x, y)`. For a classification, y is an index into `classes`, and otherwise a
    number. A table comes as a `TableDataset`, whose columns are encoded only once the split is known. Rows
    that do not fit in one tensor come as a `LogDataset`.
    """

    name: str
    train: Dataset
    test: Dataset | None = None  # None: the test rows are split off `train`
    held_out: Dataset | None = None  # if given, validation, calibration and test rows all come from it
    columns: tuple[str, ...] = ()  # as in `Signature`
    plain_images: bool = False  # whether x is an image file's pixels in 0..1, so a saved model reads files
    preprocessor: Preprocessor | None = None  # what turned each text or image into x
    public: bool = False  # whether anyone may see the rows, so that a run folder can keep some
    kind: Kind = "classification"
    stated_kind: str | None = None  # the user's `task.kind`, which says what a fallback's outputs mean
    spec: Any = None  # as in `Purpose`
    classes: tuple[str, ...] = ()
    labelled: bool = True  # if False, every y is 0, and there are no classes until the fallback gives them
    positive: str | None = None  # with two classes: the one that precision, recall and the like refer to
    features: tuple[str, ...] = ()  # the names of a vector's inputs, if they have any
    ids: np.ndarray | None = None  # a name for each row of `train`; its position by default
    held_out_ids: np.ndarray | None = None
    test_ids: np.ndarray | None = None
    groups: np.ndarray | None = (
        None  # a label for each row of `train` and `held_out`; a group stays in one part
    )
    last_value: np.ndarray | None = None  # forecasts: the newest target known at each row of `train`
    gap: int = 0  # forecasts: rows left out between parts, whose targets lie in the next part's past
    notes: tuple[str, ...] = ()  # what the reader decided or left out, for the user to see

    @property
    def ordered(self) -> bool:
        """Whether rows are in time order, which splits must then keep."""
        return self.kind == "forecast"
