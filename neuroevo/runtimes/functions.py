"""Fallbacks that are not PyTorch modules: any function of a batch, and estimators such as scikit-learn's."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from neuroevo.core.batches import Batch, mapped
from neuroevo.core.errors import InputError, one_line
from neuroevo.core.failures import tolerating_errors
from neuroevo.data.records import places_of

# The methods that give an estimator's scores, the preferred one first. XGBoost's Booster has the third.
METHODS = ("predict_proba", "decision_function", "inplace_predict", "predict")
READING_FLOAT32 = ("sklearn.tree.", "sklearn.ensemble._forest", "sklearn.ensemble._gb", "xgboost.")
HOLDING_NO_ROWS = (
    *("xgboost.", "lightgbm.", "sklearn.tree.", "sklearn.ensemble.", "sklearn.linear_model."),
    *("sklearn.neural_network.", "sklearn.naive_bayes", "sklearn.discriminant_analysis", "sklearn.pipeline"),
    *("sklearn.multi", "sklearn.model_selection.", "sklearn.calibration", "sklearn.preprocessing._data"),
)
NAME_ATTRIBUTES = ("feature_names_in_", "feature_names", "feature_name")  # scikit-learn, XGBoost, LightGBM
PLACEHOLDER = "neuroevo::Estimator"  # the operator that stands for an estimator while a model is traced


def as_module(model: Any) -> Any:
    """Wrap a function or an estimator in a module. Anything else is returned as it is."""
    if isinstance(model, nn.Module | type):
        return model
    owner = getattr(model, "__self__", None)
    if owner is not None and not isinstance(owner, nn.Module) and model.__name__ in METHODS:
        return Estimator(owner, None if model.__name__ == "predict" else model.__name__)
    if any(hasattr(model, name) for name in METHODS):
        return Estimator(model)
    return ScoringFunction(model) if callable(model) else model


def as_read_by(model: Any, rows: Any, columns: Sequence[str] = ()) -> Any:
    """Return a DataFrame or an array as the model reads it. Anything else is returned as it is.

    A DataFrame gets the columns that an estimator was fitted on or, if it shows none, these `columns`.
    """
    is_frame = hasattr(rows, "columns")
    if not (is_frame or isinstance(rows, np.ndarray)):
        return rows
    estimator = model if isinstance(model := as_module(model), Estimator) else None
    if is_frame and (names := (estimator and estimator.columns) or columns):
        rows = rows if (places := places_of(names, rows.columns)) is None else rows.iloc[:, places]
    return estimator.array_of(rows) if estimator else rows


class ScoringFunction(nn.Module):
    """Calls a function from a batch to scores. It gets tensors if it returns some, and otherwise arrays.

    Attributes:
        networks: the modules that it refers to by name, so that they are put in eval mode.
        watched: the estimators that it refers to. A new fit shows in their attributes.
    """

    def __init__(self, function: Callable[[Any], Any]) -> None:
        super().__init__()
        self.function = function
        used = list(_used_by(function))
        self.networks = nn.ModuleList(value for value in used if isinstance(value, nn.Module))
        self.watched = [part for value in used for part in _estimators_in(value)]
        self._takes_arrays: bool | None = None

    def forward(self, x: Batch) -> Any:
        if self._takes_arrays is None:
            with tolerating_errors():
                if not isinstance(scores := self.function(mapped(x, torch.clone)), np.ndarray | list):
                    self._takes_arrays = False
                    return scores
            scores = self._on_arrays(x)
            self._takes_arrays = True
            return scores
        return self._on_arrays(x) if self._takes_arrays else self.function(x)

    def _on_arrays(self, x: Batch) -> Tensor:
        if torch.compiler.is_exporting():
            raise ValueError("it is a function of arrays; pass the estimator itself, if it calls one")
        return _as_scores(self.function(mapped(x, lambda tensor: tensor.numpy(force=True))))


class Estimator(ScoringFunction):
    """A fitted model of scikit-learn, XGBoost or LightGBM, or any other with such methods.

    Attributes:
        method: the name of the method that gives its scores.
        follows_predict: whether that method was chosen here, so that it must give the answers of `predict`.
    """

    def __init__(self, estimator: Any, method: str | None = None) -> None:
        self.follows_predict = method is None
        self.method = method or next(name for name in METHODS if hasattr(estimator, name))
        super().__init__(getattr(estimator, self.method))
        self.estimator = estimator
        self.n_outputs = 0

    @cached_property
    def kind(self) -> str | None:
        """The kind of its outputs, if it shows that."""
        classes = getattr(self.estimator, "classes_", None)
        with tolerating_errors():  # it may be no scikit-learn estimator, or refuse a made-up row
            if classes is None and self.estimator.__sklearn_tags__().estimator_type == "regressor":
                return "regression"
            if classes is not None and self.predicted(torch.zeros(1, self.estimator.n_features_in_)).size > 1:
                return "multilabel"
        return None if classes is None else "multilabel" if isinstance(classes, list) else "classification"

    @property
    def may_hold_rows(self) -> bool:
        """Whether its weights may include whole training rows, as support vectors and neighbours do."""
        return not all(type(part).__module__.startswith(HOLDING_NO_ROWS) for part in self.watched)

    @property
    def classes(self) -> tuple[str, ...]:
        """The names of its classes, if it is a classifier with one label."""
        return tuple(map(str, self.estimator.classes_)) if self.kind == "classification" else ()

    @cached_property
    def columns(self) -> list[str]:
        """The names of the columns of the DataFrame that it was fitted on, if it was fitted on one."""
        found = (getattr(self.estimator, attribute, None) for attribute in NAME_ATTRIBUTES)
        names = next((names for names in found if names is not None), ())
        names = list(map(str, names() if callable(names) else names))
        return [] if names[:1] == ["Column_0"] else names  # LightGBM makes those up

    @cached_property
    def reads_float32(self) -> bool:
        """Whether its own code rounds its inputs to float32, which a cascade serves fastest."""
        return type(self.estimator).__module__.startswith(READING_FLOAT32)

    def array_of(self, rows: Any) -> np.ndarray:
        """Return an array or a DataFrame as an array of floats."""
        if hasattr(rows, "columns") and "category" in map(str, rows.dtypes):
            raise InputError(
                "A cascade reads numbers, and these rows have a column of categories. Replace it by its "
                "codes (column.cat.codes), both to fit the model and to serve it."
            )
        values = np.asarray(rows)
        try:
            return values.astype(np.float32 if self.reads_float32 or values.dtype == np.float32 else float)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"A cascade reads numbers ({one_line(error)}). Encode the table first, and pass the step "
                "that follows that encoding, as in fallback=pipeline[-1]."
            ) from None

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_exporting():
            shape = (x.shape[0], self.n_outputs)
            return torch.onnx.ops.symbolic(
                PLACEHOLDER, [x.float()], dtype=torch.float32, shape=shape, version=1
            )
        return self.scores(x)

    def scores(self, x: Tensor) -> Tensor:
        """Return what its method gives, even while a trace is being made."""
        scores = _as_scores(self.function(self._rows(x)))
        self.n_outputs = scores.numel() // max(len(x), 1)
        return scores

    def predicted(self, x: Tensor) -> np.ndarray:
        """Return the `[N, targets]` answers of its `predict`."""
        return np.asarray(self.estimator.predict(self._rows(x))).reshape(len(x), -1)

    def _rows(self, x: Tensor) -> Any:
        if not isinstance(x, Tensor):
            raise InputError(
                "An estimator reads one array. Give it a transform that makes one from the batch."
            )
        rows = x.numpy(force=True)
        if (columns := getattr(self.estimator, "feature_names_in_", None)) is None:
            return rows
        import pandas as pd  # it is slow to import

        return pd.DataFrame(rows, columns=columns)


def _as_scores(found: Any) -> Tensor:
    if isinstance(found, list) and found and np.ndim(found[0]) == 2:  # the classes of each of several labels
        if any(part.shape[1] != 2 for part in found):
            raise InputError("The estimator has several targets, so each must have exactly two classes.")
        found = np.stack([part[:, 1] for part in found], 1)
    if (scores := np.asarray(found)).dtype.kind != "f":
        raise InputError(
            f"The function returns {scores.dtype} values, which look like labels. Return scores, as "
            "predict_proba does."
        )
    return torch.tensor(scores, device="cpu")


def _used_by(function: Any) -> Iterator[Any]:
    """Yield the objects that a function names, or a method's or callable's object and its attributes."""
    if inspect.isfunction(function):
        names = inspect.getclosurevars(function)
        yield from (*names.nonlocals.values(), *names.globals.values())
    elif isinstance(function, partial):
        yield from (*_used_by(function.func), *function.args, *function.keywords.values())
    else:
        owner = getattr(function, "__self__", function)
        yield owner
        if not (isinstance(owner, nn.Module) or _estimators_in(owner)):
            yield from getattr(owner, "__dict__", {}).values()


def _estimators_in(value: Any) -> list[Any]:
    """Return `value` if it is an estimator, and the estimators among its parameters, as in a pipeline."""

    def is_estimator(part: Any) -> bool:
        is_object = hasattr(part, "__dict__") and not (
            isinstance(part, type | nn.Module) or inspect.ismodule(part)
        )
        return is_object and (hasattr(part, "fit") or hasattr(part, "predict"))

    if not is_estimator(value):
        return []
    parameters = value.get_params().values() if hasattr(value, "get_params") else ()
    return [value, *filter(is_estimator, parameters)]
