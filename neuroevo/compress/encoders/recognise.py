"""Recognising a transformer encoder by what it computes, and rebuilding it as an `Encoder`.

One call of the model shows its dense layers and layer norms. What happens between them is guessed: each guess
is computed, and the one that is nearest to the model's own values wins. The result must then give the model's
scores on other rows. So a model with rotary positions or causal attention, for example, is turned down.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from neuroevo.cascade.models.frozen import Frozen
from neuroevo.compress.encoders.layers import Attention, EncoderLayer, FeedForward, linear
from neuroevo.compress.encoders.model import (
    Embeddings,
    Encoder,
    Head,
    Logits,
    MaskRule,
    TokenHead,
    UnitLength,
    stop_after,
    stop_before,
)
from neuroevo.compress.encoders.recording import ModuleVisit, RecordedCall, Recording
from neuroevo.compress.job import CompressionJob
from neuroevo.compress.plan import Transform
from neuroevo.core.batches import Batch, n_rows, tensors_of
from neuroevo.core.failures import tolerating_errors
from neuroevo.core.torch_state import without_tf32
from neuroevo.data.inputs import subsample
from neuroevo.data.log import as_log, collated
from neuroevo.runtimes.runtime import NotApplicable

TOLERANCE = 1e-3  # the largest error of the scores, as a share of the largest score
CONSIDERED_ROWS = 4096  # the rows to watch and to check are chosen by length among so many
WATCHED_QUANTILES = (0.5, 0.0, 0.25)  # of the rows' lengths; the first row has no padding
CHECKED_QUANTILES = ((0.9, 0.1, 0.4, 0.6), (1.0,))  # two batches
PROJECTION_ORDERS = ((0, 1, 2), (2, 0, 1))  # where the query, key and value are among a block's calls
NORMS_IN_BLOCK = 2
LINEARS_IN_BLOCK = (4, 6)  # the query, key and value come from one layer or from three
ROUNDING = 1e-6

T = TypeVar("T")


@dataclass(frozen=True)
class SkipUnreadWork(Transform):
    """Rebuilds a transformer as an `Encoder`, whose last layer computes only the tokens that are read."""

    only_rounds = True

    def apply(self, model: nn.Module, job: CompressionJob, rng: np.random.Generator) -> Encoder:
        return recognised(model, job)


@torch.no_grad()
@without_tf32()
def recognised(model: nn.Module, job: CompressionJob) -> Encoder:
    """Return an `Encoder` with the scores of `model`, which must be a duplicate: it is taken apart.

    Raises:
        NotApplicable: if the model is not a stack of standard encoder layers with a plain head.
    """
    batch = _rows_at(WATCHED_QUANTILES, job)
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False  # it would hide the padding from its layers
    recording = Recording(model, batch)
    blocks = _blocks(recording)
    first = blocks[0]
    guess = _best_guess(first, recording.calls[first.start : first.stop], batch, job)
    layers = [_layer(recording.calls[block.start : block.stop], guess) for block in blocks]

    x, mask = guess.states(first.input, batch)
    for layer in layers:
        x, mask = layer(x, mask)
    head = _head(model, recording.calls[blocks[-1].stop :], x, mask, recording.scores)
    for layer in layers:
        layer.n_leading = head.n_leading
    if head.n_leading:
        layers[-1].keep = 0.0

    checks = [_rows_at(quantiles, job) for quantiles in CHECKED_QUANTILES]
    expected = [model(rows) for rows in checks]
    _cut_after_embeddings(recording, blocks)
    encoder = Encoder(Embeddings(model, guess.mask_rule, guess.tokens_first), layers, head)
    for rows, scores in zip(checks, expected, strict=True):
        if not _error(encoder(rows), scores) <= TOLERANCE * scores.abs().max():
            raise NotApplicable("its layers are not those of a standard encoder")
    return encoder.requires_grad_(False)


def _rows_at(quantiles: Sequence[float], job: CompressionJob) -> Batch:
    rows = subsample(len(job.x), CONSIDERED_ROWS)
    by_length = rows[np.argsort(as_log(job.x[rows]).sizes, kind="stable")]
    return collated(job.x[by_length[(np.array(quantiles) * (len(rows) - 1)).astype(int)]])


def _error(found: Tensor, expected: Tensor) -> float:
    if found.shape != expected.shape:
        return np.inf
    return (found - expected).abs().nan_to_num(np.inf, np.inf).max().item()


def _nearest(guesses: Iterable[T], error: Callable[[T], float]) -> T:
    """Return the first of the guesses whose error is the least, apart from rounding."""
    guesses = list(guesses)
    errors = np.array(list(map(error, guesses)))
    if errors.min(initial=np.inf) == np.inf:
        raise NotApplicable("its layers are not those of a standard encoder")
    return guesses[int(np.argmax(errors <= 2 * errors.min() + ROUNDING))]


def _activations() -> list[nn.Module]:
    return [nn.Identity(), nn.ReLU(), nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Tanh()]


def _blocks(recording: Recording) -> list[ModuleVisit]:
    """Return the innermost modules that make the calls of one encoder layer. They must follow one another."""
    blocks: list[ModuleVisit] = []
    for visit in recording.visits:
        calls = recording.calls[visit.start : visit.stop]
        n_norms = sum(call.is_norm for call in calls)
        has_calls = n_norms == NORMS_IN_BLOCK and len(calls) - n_norms in LINEARS_IN_BLOCK
        keeps_shape = visit.input is not None and visit.input.shape == visit.output.shape
        if has_calls and keeps_shape and (not blocks or visit.start >= blocks[-1].stop):
            blocks.append(visit)
    if not blocks or any(block.input.shape != blocks[0].input.shape for block in blocks):
        raise NotApplicable("it has no stack of encoder layers")
    return blocks


class _Guess(NamedTuple):
    """What the calls do not show. It is the same for all the layers."""

    head_size: int
    order: tuple[int, ...]
    tokens_first: bool
    mask_rule: MaskRule | None = None

    def states(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """Return a block's input or output as `[N, T, W]`, and its mask."""
        x = x.transpose(0, 1) if self.tokens_first else x
        return x, self.mask_rule.mask(batch, x.shape[1]) if self.mask_rule else None


def _best_guess(
    block: ModuleVisit, calls: Sequence[RecordedCall], batch: Batch, job: CompressionJob
) -> _Guess:
    """Find the heads on the first row, which has no padding, and then the mask on all the rows."""

    def error(guess: _Guess, rows: slice) -> float:
        x, mask = guess.states(block.input, batch)
        expected, _ = guess.states(block.output, batch)
        if len(x) != n_rows(batch):
            return np.inf
        found, _ = _layer(calls, guess)(x[rows], None if mask is None else mask[rows])
        return _error(found, expected[rows])

    inner = [call.layer for call in calls if not call.is_norm][-3].in_features
    sizes = [size for size in range(inner, 1, -1) if inner % size == 0]
    guesses = [_Guess(*choice) for choice in product(sizes, PROJECTION_ORDERS, (False, True))]
    # The mask may hide tokens of the first row too, if all rows are padded to one length.
    rules = list(_mask_rules(batch, job, max(block.input.shape[:2])))
    masked = (guess._replace(mask_rule=rule) for guess in guesses for rule in dict.fromkeys([rules[0], None]))
    best = _nearest(masked, lambda guess: error(guess, slice(1)))
    return _nearest(
        (best._replace(mask_rule=rule) for rule in rules), lambda guess: error(guess, slice(None))
    )


def _mask_rules(batch: Batch, job: CompressionJob, n_tokens: int) -> Iterator[MaskRule | None]:
    """Yield the ways in which the batch may mark its padding, the likeliest first."""
    tensors = tensors_of(batch)
    per_token = {name: x for name, x in tensors.items() if x.ndim == 2 and x.shape[1] <= n_tokens}
    for name, x in per_token.items():
        if ((x == 0) | (x == 1)).all() and (x[:, 0] == x[0, 0]).all() and not (x == 0).all():
            yield MaskRule(name, "differs" if x[0, 0] else "equals")
    for name, x in tensors.items():
        if x.ndim == 1 and len(tensors) > 1 and not x.is_floating_point():
            yield MaskRule(name, "length")
    if job.tokens and job.tokens[0] in per_token:
        yield MaskRule(job.tokens[0], "differs", job.tokens[1])
    yield None


def _layer(calls: Sequence[RecordedCall], guess: _Guess) -> EncoderLayer:
    """Return the layer that makes these calls."""
    attention_norm, feed_forward_norm = (call.layer for call in calls if call.is_norm)
    *projections, output, up, down = (call for call in calls if not call.is_norm)
    parts = [call.layer for call in projections]
    if len(parts) == 1:
        parts = list(map(linear, parts[0].weight.tensor_split(3), parts[0].bias.tensor_split(3)))
    inner, width = parts[0].weight.shape
    fits = all(part.weight.shape == (inner, width) for part in parts) and inner % guess.head_size == 0
    fits &= output.layer.weight.shape == (width, inner) and up.layer.in_features == width
    fits &= attention_norm.weight.shape == feed_forward_norm.weight.shape == (width,)
    if not fits or down.layer.weight.T.shape != up.layer.weight.shape or up.input is None:
        raise NotApplicable("its layers are not those of a standard encoder")

    before = up.layer(up.input.flatten(0, -2)[:8])
    after = down.input.flatten(0, -2)[:8]
    activation = _nearest(_activations(), lambda function: _error(function(before), after))
    query, key, value = (parts[place] for place in guess.order)
    attention = Attention(query, key, value, output.layer, guess.head_size)
    feed_forward = FeedForward(up.layer, activation, down.layer)
    return EncoderLayer(attention, attention_norm, feed_forward, feed_forward_norm, calls[0].is_norm)


def _head(
    model: nn.Module, calls: Sequence[RecordedCall], x: Tensor, mask: Tensor | None, scores: Tensor
) -> Head:
    """Return the head that makes the `scores` from the last states `x`. It may leave out unused calls."""
    per_token = [call.layer for call in calls[:1] if call.is_norm and call.input.ndim == 3]
    heads = [Head(per_token, 1), *(Head(per_token, 0, n_skipped=count) for count in range(3))]
    if scores.ndim == 3:
        heads = [TokenHead(per_token)]
        calls = calls[len(per_token) :]
    calls = [call for call in calls if call.input is not None and call.input.ndim == scores.ndim]
    for call in calls:
        guesses = (_with(head, function) for head in heads for function in _activations())
        nearest = _nearest(guesses, lambda head, call=call: _error(_unmasked(head, x, mask), call.input))  # type: ignore[misc]
        heads.append(nearest.followed_by(call.layer))
    if [call.layer.weight.shape[1:] for call in calls] == [x.shape[2:]] * 2:
        # A distilled DeiT takes the mean of two classifiers, each of which reads its own token.
        first, second = (call.layer for call in calls)
        if first.out_features == second.out_features:
            mean = linear(torch.cat([first.weight, second.weight], 1) / 2, (first.bias + second.bias) / 2)
            heads.append(Head(per_token, 2, [mean]))
    endings: list[list[nn.Module]] = [
        [],
        [nn.LogSoftmax(-1)],
        [nn.Softmax(-1)],
        [nn.Sigmoid()],
        [UnitLength()],
    ]
    if isinstance(model, Frozen):
        endings += [[*ending, Logits(model.reading)] for ending in endings]

    def error(head: Head) -> float:
        with tolerating_errors():  # a wrong guess may lack the columns that the reading selects
            return _error(head(x, mask), scores)
        return np.inf

    return _nearest((head.followed_by(*ending) for ending in endings for head in heads), error)


def _unmasked(head: Head, x: Tensor, mask: Tensor | None) -> Tensor:
    """Return the head's result as the model's own layers see it, which includes a tagger's padding."""
    return head(x, None if isinstance(head, TokenHead) else mask)


def _with(head: Head, function: nn.Module) -> Head:
    return head if isinstance(function, nn.Identity) else head.followed_by(function)


def _cut_after_embeddings(recording: Recording, blocks: Sequence[ModuleVisit]) -> None:
    """Make the model stop as soon as it has its embeddings, and free the weights of its blocks.

    Stopping early skips the model's own work on the mask, which would wait for a GPU.
    """
    first = blocks[0]
    visits = recording.visits
    for visit in visits:
        runs_once = sum(other.module is visit.module for other in visits) == 1
        if visit.stop <= first.start and runs_once and torch.equal(visit.output, first.input):
            visit.module.register_forward_hook(stop_after)
            break
    first.module.register_forward_pre_hook(stop_before, with_kwargs=True)
    for block in blocks:
        for weight in block.module.parameters():
            weight.data = weight.new_empty(0)
