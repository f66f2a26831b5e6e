"""Fallbacks that are not PyTorch modules: any function of a batch, and estimators such as scikit-learn's."""

import inspect
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from neuroevo.core.batches import Batch, mapped
from neuroevo.core.errors import InputError, one_line
from neuroevo.core.failures import tolerating_errors

# The methods that give an estimator's scores, the preferred one first. XGBoost's Booster has the third.
METHODS = ("predict_proba", "decision_function", "inplace_predict", "predict")
READING_FLOAT32 = ("sklearn.tree.", "sklearn.ensemble._forest", "sklearn.ensemble._gb", "xgboost.")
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
    return Function(model) if callable(model) else model


def as_read_by(model: Any, rows: Any) -> Any:
    """Return a DataFrame or an array as the model reads it, if that is an estimator. Others are unchanged."""
    is_table = hasattr(rows, "columns") or isinstance(rows, np.ndarray)
    return model.array_of(rows) if is_table and isinstance(model := as_module(model), Estimator) else rows


class Function(nn.Module):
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
        return _as_scores(self.function(mapped(x, lambda tensor: tensor.numpy(force=True))))  # type: ignore[arg-type,return-value]


class Estimator(Function):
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

    @property
    def kind(self) -> str | None:
        """The kind of its outputs, if it shows that."""
        classes = getattr(self.estimator, "classes_", None)
        if classes is None:
            is_regressor = any(base.__name__ == "RegressorMixin" for base in type(self.estimator).__mro__)
            last = getattr(self.estimator, "steps", [(None, None)])[-1][1]
            return "regression" if is_regressor else last and Estimator(last).kind
        binarizer = getattr(
            self.estimator, "label_binarizer_", getattr(self.estimator, "_label_binarizer", None)
        )
        has_several = isinstance(classes, list) or "multilabel" in getattr(binarizer, "y_type_", "")
        return "multilabel" if has_several else "classification"

    @property
    def classes(self) -> tuple[str, ...]:
        """The names of its classes, if it is a classifier with one label."""
        return tuple(map(str, self.estimator.classes_)) if self.kind == "classification" else ()

    @property
    def columns(self) -> list[Any] | None:
        """The names of the columns of the DataFrame that it was fitted on, if it was fitted on one."""
        names = getattr(self.estimator, "feature_names_in_", None)
        return None if names is None else list(names)

    @cached_property
    def _reads_float32(self) -> bool:
        """Whether its own code rounds its inputs to float32, which a cascade serves fastest."""
        return type(self.estimator).__module__.startswith(READING_FLOAT32)

    def array_of(self, rows: Any) -> np.ndarray:
        """Return rows as an array of floats. A DataFrame's columns are put in the order of the fit."""
        columns = self.columns
        if columns and hasattr(rows, "columns") and list(rows.columns) != columns:
            missing = [name for name in columns if name not in rows.columns]
            if not missing:
                rows = rows[columns]
            elif not len(missing) == len(columns) == len(rows.columns):  # some libraries make up names
                raise InputError(
                    f"The estimator was fitted on a column {missing[0]!r}, which these rows lack."
                )
        values = np.asarray(rows)
        try:
            return values.astype(np.float32 if self._reads_float32 or values.dtype == np.float32 else float)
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
        scores = _as_scores(self.function(self._rows(x)))
        self.n_outputs = scores.numel() // max(len(x), 1)
        return scores

    def labels(self, x: Tensor) -> np.ndarray:
        """Return the `[N]` positions in `classes` of what `predict` answers."""
        found = np.asarray(self.estimator.predict(self._rows(x))).reshape(-1, 1)
        return (found == self.estimator.classes_).argmax(1)

    def _rows(self, x: Tensor) -> Any:
        if not isinstance(x, Tensor):
            raise InputError(
                "An estimator reads one array. Give it a transform that makes one from the batch."
            )
        rows = x.numpy(force=True)
        if (columns := self.columns) is None:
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
    """Yield the object that a method belongs to, or the objects that a function names."""
    if inspect.isfunction(function):
        names = inspect.getclosurevars(function)
        yield from (*names.nonlocals.values(), *names.globals.values())
    else:
        yield getattr(function, "__self__", function)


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
