"""scikit-learn estimators whose whole model is an evolved network, or an ensemble of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import assert_all_finite, check_random_state
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch.utils.data import TensorDataset

from neuroevo.candidates.ensemble.combiner import EnsembleSettings
from neuroevo.cascade.models.settings import FallbackSettings
from neuroevo.core.errors import InputError
from neuroevo.core.threads import sharing_cores
from neuroevo.data.centring import offset_of
from neuroevo.data.splits import Parts, SplitSettings
from neuroevo.data.splitter import Splitter
from neuroevo.data.task import Task
from neuroevo.evolve.objectives import ObjectiveSettings, OwnObjective, SquaredError
from neuroevo.evolve.search import SearchSettings
from neuroevo.pipeline import flow
from neuroevo.pipeline.context import Context
from neuroevo.pipeline.settings import Settings

_FEW_INPUTS = 30  # with fewer distinct rows, a validation part would be too small, so all rows do both jobs


@dataclass(kw_only=True, repr=False, eq=False)  # scikit-learn prints and compares estimators itself
class _Evolved(BaseEstimator):
    """The parameters are those of `neuroevo run fallback=none`. A value of None is chosen from the data.

    Args:
        designer: the method that evolves topologies, as a name or an object.
        tuner: the method that sets the weights, as a name or an object.
        objective: what the search minimises, as a name, an object or a function.
        population: the nets in each generation.
        generations: the generations of each search.
        restarts: the number of independent searches.
        members: the most members that the ensemble may have.
        families: the names of other kinds of model that may join the ensemble.
        validation_fraction: the share of the rows that is held out to choose nets.
        device: the torch device for `fit`. The fitted model is on the CPU.
        random_state: the seed, as in scikit-learn.

    Attributes:
        model_: the fitted torch module. Its input is `X - feature_offsets_`.
        feature_offsets_: `[features]`, which is 0 except for columns that would lose precision in float32.
        formula_: how the members' outputs are combined.
        history_: a list with a dict for each generation.
    """

    designer: Any = "neat"
    tuner: Any = "hybrid"
    objective: Any = "auto"
    population: int | None = None
    generations: int | None = None
    restarts: int | None = None
    members: int = EnsembleSettings.members
    families: Sequence[str] = ()
    validation_fraction: float = SplitSettings.validation
    device: str = "cpu"
    random_state: int | np.random.RandomState | None = None

    def _fit(
        self, x: np.ndarray, y: np.ndarray, classes: tuple[str, ...], weights: dict, offset: float = 0
    ) -> Self:
        """Evolve the model. In regression, `classes` is empty and `offset` has been subtracted from `y`."""
        objective = self.objective
        if callable(objective) and not classes:
            objective = OwnObjective(objective, SquaredError()).unscaling(offset, 1, torch.tensor(y)).function
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        settings = Settings(
            seed=seed,
            device=self.device,
            designer=self.designer,
            tuner=self.tuner,
            fallback=FallbackSettings(kind="none"),
            objective=ObjectiveSettings(scoring=objective, class_weights=weights),
            search=SearchSettings(
                population=self.population, generations=self.generations, restarts=self.restarts
            ),
            ensemble=EnsembleSettings(
                members=self.members,
                families=[self.families] if isinstance(self.families, str) else list(self.families),
            ),
            split=SplitSettings(validation=self.validation_fraction, seed=seed),
        )
        self.feature_offsets_ = np.array([offset_of(column) for column in x.T])
        inputs = self._inputs(x)
        dataset = TensorDataset(inputs, torch.tensor(np.ascontiguousarray(y)))
        kind: Any = "classification" if classes else "regression"
        task = Task(name="array", train=dataset, kind=kind, classes=classes)
        splitter = Splitter(task, settings.split)
        if len(inputs.unique(dim=0)) < _FEW_INPUTS:
            rows = np.arange(len(x))
            parts = Parts(train=rows, validation=rows, calibration=rows[:0], test=rows[:0])
        else:
            parts = splitter.parts(calibrate=False, test=False)
        splits = splitter.splits(parts).to(settings.torch_device())
        with sharing_cores():
            fitted = flow.fit(Context(splits, settings))
        self.model_ = fitted.cascade.cpu()
        self.history_ = fitted.history
        self.formula_ = self.model_.stages[0].formula
        return self

    def _inputs(self, x: np.ndarray) -> torch.Tensor:
        with np.errstate(over="ignore"):
            inputs = (x - self.feature_offsets_).astype(np.float32, order="C")
        assert_all_finite(inputs)
        return torch.from_numpy(inputs)

    def _scores(self, X: ArrayLike) -> np.ndarray:
        """Return the model's outputs, `[N, classes]` or `[N, 1]`."""
        check_is_fitted(self)
        x = self._inputs(validate_data(self, X, dtype=np.float64, reset=False))
        scores = self.model_.predict(x).scores.numpy().astype(np.float64)
        # The range check leaves rows far outside the training range unscored, but an estimator must answer.
        if (outside := np.isnan(scores[:, 0])).any():
            with torch.no_grad():
                scores[outside] = self.model_.stages[0](x[outside])[:, : scores.shape[1]].numpy()
        return scores


@dataclass(kw_only=True, repr=False, eq=False)
class EvolvedClassifier(ClassifierMixin, _Evolved):
    __doc__ = f"""A classifier. `class_weight` is a dict by class, or "balanced".\n\n    {_Evolved.__doc__}"""

    class_weight: dict | str | None = None

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Evolve a model from `[N, features]` rows and their `[N]` labels."""
        x, labels = validate_data(self, X, y, dtype=np.float64, ensure_min_samples=3)
        check_classification_targets(labels)
        self.classes_, indices = np.unique(labels, return_inverse=True)
        if len(self.classes_) < 2:
            raise InputError("y has only one class; a classifier needs at least two.")
        names = tuple(map(str, self.classes_))
        weights = {}
        if self.class_weight is not None:
            values = compute_class_weight(self.class_weight, classes=self.classes_, y=labels)
            weights = dict(zip(names, values.tolist(), strict=True))
        return self._fit(x, indices, names, weights)

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Return `[N, classes]` probabilities, in the order of `classes_`."""
        return softmax(self._scores(X), axis=1)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return the most probable label for each row."""
        best = self._scores(X).argmax(axis=1)
        return self.classes_[best]


class EvolvedRegressor(RegressorMixin, _Evolved):
    __doc__ = f"""A regressor. `model_` predicts the target minus `offset_`.\n\n    {_Evolved.__doc__}"""

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Evolve a model from `[N, features]` rows and their `[N]` targets, whose mean becomes `offset_`."""
        x, values = validate_data(self, X, y, dtype=np.float64, y_numeric=True, ensure_min_samples=3)
        self.offset_ = float(np.mean(values, dtype=np.float64))  # float32 would round small changes away
        centred = (values.astype(np.float64) - self.offset_).astype(np.float32)
        return self._fit(x, centred, (), {}, self.offset_)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return the `[N]` predicted targets."""
        return self._scores(X)[:, 0] + self.offset_
