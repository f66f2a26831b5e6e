"""Copies of a whole model for onnxruntime: in float32, in 8 bits, and that with early exits."""

from collections.abc import Collection, Iterable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from neuroevo.backends.onnx_modules import exported
from neuroevo.cascade.harm import flip_chance, lead_error
from neuroevo.compress.exits import Exits, cuts_of
from neuroevo.compress.fidelity import batches_to_check, differing_shape
from neuroevo.compress.int8 import Quantiser
from neuroevo.core.batches import Batch, take, tensors_of
from neuroevo.core.failures import tolerating_errors
from neuroevo.data.inputs import subsample
from neuroevo.data.log import Inputs, Log, collated, layout_of, spans_of, typical, without_long_rows
from neuroevo.data.ranges import without_extremes
from neuroevo.nets.margin import margin
from neuroevo.runtimes.cost import Cost
from neuroevo.runtimes.model import run_batched
from neuroevo.runtimes.onnx.cost import stage_model, work_of
from neuroevo.runtimes.onnx.graph import OnnxGraph
from neuroevo.runtimes.onnx.model import OnnxModel
from neuroevo.runtimes.onnx.unpadding import Padding, marked
from neuroevo.train.featurizers import padding_of

# Of a pass over some training rows: its modelled seconds, and its least and most rows.
RANGES, TRIAL, HEADS = (2, 32, 256), (0.4, 8, 128), (45, 500, 16_000)
USUAL_ROWS = 4096  # a sample, whose longest and shortest rows are traced
OBSERVED_VALUES = 2**18  # of the inputs of a batch whose every inner value is kept
DEFERRAL_WORTH_A_SEARCH = 0.3  # of the 8-bit copy's own time
MAX_TRIALS, CLEAR_GAIN = 24, 0.9  # a few rows judge the layers, so a slight gain may be luck


class Copier:
    """`x` are the training rows, `scores` the fallback's, and `cluster` says which rows belong together.

    The exporter may raise anything.
    """

    def __init__(
        self, model: nn.Module, x: Inputs, scores: Tensor, batch_size: int, cluster: np.ndarray | None = None
    ) -> None:
        self._cluster = cluster
        self.x, self.scores, self.batch_size, self.layout = x, scores.cpu(), batch_size, layout_of(x)
        self._ragged = bool(self.layout and self.layout.is_ragged)
        # Rows of different lengths, so that the exporter follows the code for padding.
        usual = without_long_rows(x[subsample(len(x), USUAL_ROWS)] if self._ragged else x)
        if isinstance(usual, Tensor):
            self._example = usual[[0, -1]]
        else:
            varied = x if isinstance(x, Log) and not np.ptp(usual.sizes) else usual
            self._example = collated(varied[[int(varied.sizes.argmax()), int(varied.sizes.argmin())]])
        self._typical = take(typical(x), [0] * 3)
        self.source = OnnxGraph.simplified(exported(model, self._example, self.layout))
        self._tokens, self._padding = padding_of(x), None
        self.float_copy = self._model(self.source)
        self._padding = self._needless_padding()
        self._unpadding(self.float_copy)

    def check(self, model: nn.Module) -> None:
        """Raise an error unless the float copy gives the scores of `model` at every length and batch size."""
        copy, spread = self.float_copy, self.scores.std().item()
        shape = differing_shape(copy, model, batches_to_check(self.x, copy), spread)
        if shape and self._padding:  # the model may ask for the padded length
            self._padding = copy.padding = None
            shape = differing_shape(copy, model, batches_to_check(self.x, copy), spread)
        if shape:
            raise ValueError(f"its traced form gives other scores on inputs of shape {shape}")

    def _work(self, graph: OnnxGraph, outputs: Collection[str] = ()) -> dict[str, np.ndarray]:
        return work_of(graph, graph.shapes([self._typical], outputs)[0], 3)

    def _model(self, graph: OnnxGraph) -> OnnxModel:
        return self._unpadding(stage_model(graph, self._work(graph), [graph.output]))

    def _needless_padding(self) -> Padding | None:
        """If all that is ragged runs along the tokens, and cutting their padding leaves the scores alone."""
        if not (self._tokens and self.layout):
            return None
        batch, (name, token) = self._example, self._tokens
        tensors, ragged = tensors_of(batch), [one for one in self.layout.fields if None in one.shape]
        along = all(tensors[one.name].shape[:2] == tensors[name].shape for one in ragged)
        if not along or any(None in one.shape[1:] or one.shape[0] for one in ragged):
            return None
        real = (tensors[name] != token).numpy()
        masks = [
            one.name
            for one in self.layout.fields
            if one.name != name and one.shape in ((), (None,))
            if marked(tensors[one.name].numpy(), real.shape[1])[real].all()
        ]
        expected = (model := self.float_copy)(batch)
        model.padding = Padding(name, token, tuple(masks))
        with tolerating_errors():  # onnxruntime's errors share no other base
            if torch.allclose(model(batch), expected, atol=1e-3 * self.scores.std().item()):
                return model.padding
        return None

    def _unpadding(self, model: OnnxModel) -> OnnxModel:
        model.padding = self._padding
        if model.padding:
            (row, call), tokens = model.seconds or (), tensors_of(self._typical)[model.padding.name].shape[1]
            model.padding = model.padding._replace(call_tokens=call / row * tokens)
        return model

    def seconds(self, model: OnnxModel) -> float:
        return Cost(*model.seconds or ()).mean(1, self.batch_size)

    def _rows(self, model: OnnxModel, seconds: float, least: int, most: int) -> np.ndarray:
        return subsample(len(self.x), int(np.clip(seconds / Cost(*model.seconds or ()).row, least, most)))

    @cached_property
    def _quantiser(self) -> Quantiser:
        x = without_long_rows(self.x[self._rows(self.float_copy, *RANGES)])
        batches: Iterable[Batch] = x.split(int(np.clip(OBSERVED_VALUES // x.shape[1:].numel(), 1, 16)))
        if not self.layout or any(field.is_float for field in self.layout.fields):
            # The ranges are saved, and must not give away what only a few rows hold.
            batches = map(without_extremes(self.x, self._cluster), batches)
        return Quantiser(self.source, self.source.shapes([self._typical])[0], batches, not self._ragged)

    def int8_graph(self, budget: float | None = None) -> OnnxGraph | None:
        """Given the `budget`, a layer stays in float32 if its rounding costs more time than it saves."""
        if not (layers := [node.output[0] for node in self._quantiser.layers]):
            return None
        whole = self._quantiser.graph()
        if budget is None:
            return whole
        model, rows = self._model(whole), self._rows(self.float_copy, *TRIAL)
        noise, seconds = self._noise(model, rows), self.seconds(model)
        if self._deferral(noise, budget) < DEFERRAL_WORTH_A_SEARCH * seconds:
            return whole

        groups = [set(one) for one in np.array_split(layers, min(len(layers), MAX_TRIALS))]
        work = self._work(self.source)
        alone = [self._noise(self._model(self._quantiser.graph(group)), rows) ** 2 for group in groups]
        order = np.argsort(-np.array(alone) / [sum(work[name][1] for name in group) for group in groups])
        best, least, kept = whole, CLEAR_GAIN * (seconds + self._deferral(noise, budget)), set(layers)
        for number in order[:-1]:
            kept -= groups[number]
            if (own := self.seconds(model := self._model(graph := self._quantiser.graph(kept)))) >= least:
                break
            if (total := own + self._deferral(self._noise(model, rows), budget)) < least:
                best, least = graph, total
        return best

    def _noise(self, model: OnnxModel, rows: np.ndarray) -> float:
        return lead_error(run_batched(model, self.x[rows]).cpu(), self.scores[rows]).abs().mean().item()

    def _deferral(self, noise: float, budget: float) -> float:
        """The seconds for each row that go to those which a copy with this noise must pass on."""
        margins = margin(self.scores, self.scores.shape[1]).sort(descending=True).values.numpy()
        deferred = np.mean(flip_chance(margins, noise).cumsum() > budget / 2 * len(margins))
        return float(deferred) * self.seconds(self.float_copy)

    def stages(self, graph: OnnxGraph, rng: np.random.Generator | None = None) -> list[OnnxModel]:
        """The graph's exits, if there is a generator to train them with, and the rest of it."""
        return list(map(self._unpadding, self._parts(graph, rng)))

    def _parts(self, graph: OnnxGraph, rng: np.random.Generator | None) -> list[OnnxModel]:
        work = self._work(graph)
        whole = stage_model(graph, work, [graph.output])
        seconds = {name: Cost(*one[1:]).mean(1, self.batch_size) for name, one in work.items()}
        if rng is None or not (cuts := cuts_of(graph, seconds)):
            return [whole]
        exits = Exits(graph, cuts, graph.shapes([self._example, self._typical]), self._ragged, self._tokens)
        if not exits.states:
            return [whole]
        x = self.x[rows := self._rows(whole, *HEADS)]
        spans = spans_of(x)
        order = np.concatenate([rows[span] for span in spans])
        exits.fit((collated(x[span]) for span in spans), self.scores[order], rng)
        return exits.models(self._work(exits.graph, exits.heads), self._example)
