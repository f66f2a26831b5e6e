"""The one shape in which data enters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from torch.utils.data import Dataset

from neuroevo.core.errors import InputError, check_choice
from neuroevo.data.preprocessors import Preprocessor

Kind = Literal["classification", "regression", "forecast"]
UNSUPPORTED_KINDS = ("multilabel", "tagging", "embedding", "ranking")


def check_kind(kind: str | None) -> None:
    """Refuse a `task.kind` (`kind=` in Python) that is not None, classification, binary or regression."""
    if kind in UNSUPPORTED_KINDS:
        raise InputError(
            f"The kind {kind!r} is not supported: a cascade keeps only the top class of each input. "
            "Use a model that gives each input one class."
        )
    if kind is not None:
        check_choice("task.kind", kind, ("classification", "binary", "regression"))


class Purpose(NamedTuple):
    """What the rows are read for."""

    own_model: bool = False  # the user brings the fallback, which takes inputs of any form and number
    is_log: bool = False  # and the budget is max_disagreement, so labels are optional
    preprocessor: Preprocessor | None = None  # that of a hub model
    stated_kind: str | None = None  # the user's `task.kind`, if they gave one
    classes: tuple[str, ...] = ()  # a hub model's, by which a label is told from the second text of a pair
    # Refuses a hub model that would answer these inputs otherwise here than in its own library.
    check: Callable[[Sequence[Any]], None] | None = None


TRAINING = Purpose()


@dataclass(frozen=True, kw_only=True)
class Task:
    """Datasets of `(x, y)`, where y is an index into `classes` or, for the other kinds, a number.

    A table's `train` is a `TableDataset`, whose columns are encoded only once the splits are known. Rows that
    no tensor holds come as a `LogDataset`.
    """

    name: str
    train: Dataset
    test: Dataset | None = None  # None: the test rows are split off `train`
    held_out: Dataset | None = None  # if given, validation, calibration and test rows all come from it
    plain_images: bool = False  # x is an image file's pixels in 0..1, so a saved model can read such files
    preprocessor: Preprocessor | None = None  # what made x of a text or an image
    public: bool = False  # whether anyone may see the rows, so that a run folder can keep some
    kind: Kind = "classification"
    stated_kind: str | None = None  # the user's `task.kind`, which says what a fallback's outputs mean
    classes: tuple[str, ...] = ()
    labelled: bool = True  # false: every y is 0, and there are no classes until the fallback gives them
    positive: str | None = None  # the class that the two-class rates are about
    features: tuple[str, ...] = ()
    ids: np.ndarray | None = None  # a name for each row of `train`; its position by default
    held_out_ids: np.ndarray | None = None
    test_ids: np.ndarray | None = None
    groups: np.ndarray | None = None  # of `train`, then `held_out`: rows with one value stay in one part
    last_value: np.ndarray | None = None  # forecasts: the newest target known at each row of `train`
    gap: int = 0  # forecasts: rows left out between parts, whose targets lie in the next part's past
    notes: tuple[str, ...] = ()  # what the reader decided or left out, for the user to see

    @property
    def ordered(self) -> bool:
        """Whether rows are in time order, which splits must then keep."""
        return self.kind == "forecast"
