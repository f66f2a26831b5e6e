"""Connecting a bundle's models to the routing that `Cascade` uses, for each kind of output.

The methods of the cascade's `OutputSpec` are in PyTorch. A bundle holds those that it needs as graphs.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from neuroevo.bundle.models import StoredGraph
from neuroevo.bundle.padding import padded_together
from neuroevo.bundle.requests import RequestRelay
from neuroevo.cascade.dispatch import CpuDispatch
from neuroevo.cascade.query_routing import QueryRouting, RankingRules
from neuroevo.core.batches import Batch, n_rows
from neuroevo.data.document_batches import documents_in, presence
from neuroevo.data.lengths import Lengths, at_allowed_width
from neuroevo.kernels import cpu
from neuroevo.kernels.program import Program, Routing, Rule
from neuroevo.kernels.results import DEFERRED, SETTLED, field
from neuroevo.runtimes.relay import Relay

Judge = Callable[[np.ndarray, np.ndarray], np.ndarray]  # from outputs and their rows to scores and margins


@dataclass(eq=False)
class ArrayPrediction:
    """The answers of a `Predictor`. The fields are those of a cascade's `Prediction`, as NumPy arrays."""

    label: np.ndarray
    stage: np.ndarray
    margin: np.ndarray
    answered: np.ndarray
    value: np.ndarray
    scores: np.ndarray
    macs: np.ndarray

    def __getitem__(self, rows: Any) -> "ArrayPrediction":
        return ArrayPrediction(*(getattr(self, name)[rows] for name in FIELDS))


FIELDS = [column.name for column in fields(ArrayPrediction)]


class _Packed(ArrayPrediction):
    """A prediction in the kernel's buffer. To save time, a field is made only when it is read."""

    def __init__(self, results: np.ndarray, n: int, n_classes: int) -> None:
        self._buffer = results, n, n_classes

    def __getattr__(self, name: str) -> np.ndarray:
        if name not in FIELDS:
            raise AttributeError(name)
        array = vars(self)[name] = field(*self._buffer, name)
        return array

    def __reduce__(self) -> tuple[type, tuple[np.ndarray, ...]]:
        return ArrayPrediction, tuple(getattr(self, name) for name in FIELDS)


class _Judged(NamedTuple):
    """A relay that passes each model's outputs through a `Judge`."""

    relay: Any
    judge: Judge

    def scores(self, model: Any, rows: np.ndarray) -> np.ndarray:
        return self.judge(self.relay.scores(model, rows), rows)


@dataclass
class BundleRouter(CpuDispatch):
    """Routes batches whose rows all have the same number of scores.

    Attributes:
        functions: the bundle's graphs that are no models, by name.
        output: the entry of `bundle.json` that describes the kind of output.
        lengths: the widths that the stages may get.
        threads: the most threads for one call.
    """

    program: Program
    routing: Routing
    later: Sequence[Any]
    fallback: StoredGraph | None
    functions: Mapping[str, StoredGraph]
    output: Mapping[str, Any]
    lengths: Sequence[Lengths]
    threads: int

    def __post_init__(self) -> None:
        self._compile(cpu)
        no_rows = np.zeros(0, np.int64)
        self._record(
            0, np.zeros((0, self.routing.n_classes + 1), np.float32), no_rows, no_rows, 0
        )  # compiles it
        self._featurizer = self.functions.get("featurizer")
        self._judge = self._with_margin if self.routing.rule == Rule.GIVEN else None

    def predict_each(self, batches: Sequence[Batch]) -> list[ArrayPrediction]:
        """Answer the batches of several requests together."""
        if self._judge:  # a user's own margin may be rounded differently in a larger batch
            return list(map(self.predict, batches))
        guarded = np.concatenate(list(map(self._guarded, batches)))
        return _split(self._decoded(self._routed(guarded, batches, None)), batches)

    def predict(self, batch: Batch) -> ArrayPrediction:
        """Answer one batch."""
        return self._decoded(self._routed(self._guarded(batch), [batch], self._judge))

    def _guarded(self, batch: Batch) -> np.ndarray:
        """Return the values that the kernel reads. It checks no bounds, so their number is checked here."""
        guarded = np.ascontiguousarray(
            self._featurizer.apply(batch) if self._featurizer else batch, np.float32
        )
        if guarded.size != len(guarded) * self.routing.n_values:
            raise ValueError(f"The range check reads {self.routing.n_values} values of each row.")
        return guarded

    def _routed(self, guarded: np.ndarray, batches: Sequence[Batch], judge: Judge | None) -> ArrayPrediction:
        n = len(guarded)
        return _Packed(self.route(guarded.ctypes.data, n, (batches, judge)), n, self.routing.n_classes)

    def _relay(self, raw: Any, for_stages: bool) -> Any:
        batches, judge = raw
        batches = [at_allowed_width(batch, self.lengths) for batch in batches] if for_stages else batches
        relay = Relay(batches[0]) if len(batches) == 1 else RequestRelay(batches)
        return _Judged(relay, judge) if judge else relay

    def _threads(self) -> int:
        return self.threads

    def _with_margin(self, outputs: np.ndarray, rows: np.ndarray) -> np.ndarray:
        scores = outputs[:, : self.routing.n_classes]
        return np.column_stack([scores, self.functions["margin"].apply((scores,))])

    def _decoded(self, found: ArrayPrediction) -> ArrayPrediction:
        """Fill in the answers, unless they are the top classes or single values that the kernel has found."""
        if decode := self.functions.get("answers"):
            found.label = np.full(len(found.stage), -1)
            setattr(found, self.output["field"], decode.apply((found.scores, found.answered)))
        elif offset := self.output["target_offset"]:
            found.value, found.scores = (
                values.astype(float) + offset for values in (found.value, found.scores)
            )
        return found


class TagRouter(BundleRouter):
    """The scores of a tagger differ in length. They stay here, and the kernel sees only the margins."""

    def predict(self, batch: Batch) -> ArrayPrediction:
        return self.predict_each([batch])[0]

    def predict_each(self, batches: Sequence[Batch]) -> list[ArrayPrediction]:
        masks = list(map(self.functions["real_tokens"].apply, batches))
        real = padded_together(masks)
        scores = np.full((*real.shape, self.output["n_scores"]), np.nan, np.float32)

        def judge(outputs: np.ndarray, rows: np.ndarray) -> np.ndarray:
            name, outputs = (
                ("tags_of_net", outputs[:, :1]) if outputs.ndim == 2 else ("tags_of_model", outputs)
            )
            scores[rows] = own = self.functions[name].apply((outputs, real[rows]))
            margin = self.functions["margin"].apply((own,))
            return np.column_stack([np.where(np.isnan(margin), margin, 0), margin])

        found = self._routed(np.concatenate(list(map(self._guarded, batches))), batches, judge)
        found.scores = scores
        parts = _split(self._decoded(found), batches)
        for part, mask in zip(parts, masks, strict=True):
            part.label, part.scores = part.label[:, : mask.shape[1]], part.scores[:, : mask.shape[1]]
        return parts


class RankRouter(BundleRouter):
    """Routes queries. The kernel only checks the range of their documents."""

    def __post_init__(self) -> None:
        settled, chosen, confidence = (self.functions[name].apply for name in RankingRules._fields)
        rules = RankingRules(
            lambda standing, scores, threshold: settled(
                (standing, scores, np.full((len(scores), 1), threshold))
            ),
            lambda standing, scores: chosen((standing, scores)),
            lambda scores: confidence((scores,)),
        )
        self._queries = QueryRouting(
            rules,
            self.later,
            self.routing.threshold.tolist(),
            self.fallback,
            self.routing.macs.tolist(),
            lambda documents: at_allowed_width(documents, self.lengths),
        )
        super().__post_init__()

    def _hand_on(self, raw: Any, results: Any, n: int) -> None:
        """Leave the deferred documents to `QueryRouting`."""

    def predict_each(self, batches: Sequence[Batch]) -> list[ArrayPrediction]:
        return list(map(self.predict, batches))  # the documents of one query already fill a call

    def predict(self, batch: Batch) -> ArrayPrediction:
        present = presence(batch, self.output["padded"])
        documents = documents_in(batch, present)
        guarded = self._guarded(documents)
        fates = self._fates(self.route(guarded.ctypes.data, len(guarded), None), len(guarded))
        found = self._queries.route(documents, present, fates == DEFERRED, fates != SETTLED)
        return ArrayPrediction(value=np.full(len(present), np.nan, np.float32), **found)


ROUTERS = {"tagging": TagRouter, "ranking": RankRouter}  # by the kind of output; others get a `BundleRouter`


def _split(found: ArrayPrediction, batches: Sequence[Batch]) -> list[ArrayPrediction]:
    starts = np.cumsum([0, *map(n_rows, batches)]).tolist()
    return [found[start:stop] for start, stop in pairwise(starts)]
