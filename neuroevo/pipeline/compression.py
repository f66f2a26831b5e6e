"""Getting the copies of the fallback that will compete as stages, and the views that a copy can label."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from neuroevo.cascade.group import Member
from neuroevo.cascade.models.frozen import Frozen
from neuroevo.compress.precision import in_float32
from neuroevo.core.errors import one_line
from neuroevo.core.failures import raise_if_transient
from neuroevo.core.seeds import generator
from neuroevo.data.inputs import subsample
from neuroevo.data.log import Log, batch_size_for, collated, layout_of, short_rows, without_long_rows
from neuroevo.data.rows import Rows
from neuroevo.pipeline.clock import check_costs
from neuroevo.pipeline.context import Context
from neuroevo.pipeline.fallback import Fallback
from neuroevo.pipeline.searches import fitness_for
from neuroevo.report.reading import COMPILED_COPY
from neuroevo.runtimes.chains import joined, link
from neuroevo.runtimes.model import run_batched
from neuroevo.runtimes.onnx.model import OnnxModel
from neuroevo.runtimes.unrolling import MAX_MACS, unrolled
from neuroevo.train.distillation import distil
from neuroevo.train.featurizers import holds_tokens, is_signal
from neuroevo.train.views import views_of

COMPILED, FLOAT, INT8, SLIM = COMPILED_COPY, "float copy", "int8 copy", "slim copy"
WHOLE_COPIES = (COMPILED, FLOAT, INT8)  # the stages that learn nothing from the rows
HEAVY_MACS = 10**6  # a lighter model gains little from anything but a whole copy
VIEW_SECONDS, VIEWS_PER_ROW, MOST_VIEWS = 30, 64, 100_000  # the seconds are modelled
SLIM_MACS, SLIM_EPOCHS, SLIM_BATCH, SLIM_RATE = 8e12, 12, 64, 0.008  # the MACs are all of its training
REPORTS = 20  # steps of a progress bar


def whole_copies(context: Context, fallback: Fallback) -> list[Member]:
    """A small network is compiled. Any other of the user's, or a heavy one, gets copies in ONNX."""
    module, x = fallback.module, context.splits.train.x
    if module is None or not context.wants_copies:
        return []
    if fallback.macs <= MAX_MACS and not (context.pooling or context.featurized or isinstance(x, Log)):
        n_outputs = fitness_for(context, fallback).objective.n_outputs
        if graph := context.ranks.first(lambda: unrolled(module, x[subsample(len(x), 256)], n_outputs)):
            return [Member(COMPILED, graph)]
    if not isinstance(module, Frozen) and fallback.macs < HEAVY_MACS:
        return []
    if any(weight.is_cuda for weight in module.parameters()):
        context.note("Copies of the fallback run on a CPU, so it gets none on a card. device=cpu makes them.")
        return []
    return _kept(context, "copies", lambda: _onnx_copies(context, module))


def _kept(context: Context, name: str, make: Callable[[], list[Member]]) -> list[Member]:
    """Made by rank 0, or read from where an interrupted run left them."""

    def own() -> list[Member]:
        if (state := context.checkpoints.load(name)) is None:
            notes_before = len(context.notes)
            members = make()
            if len(context.notes) > notes_before:  # something failed, and a resumed run tries it again
                return members
            entries = [
                [name, np.frombuffer(one.content, np.uint8), one.macs, one.seconds, one.padding]
                for name, one in members
            ]
            context.checkpoints.save(name, {"models": entries})
            return members
        models = state["models"]
        members = [Member(one[0], OnnxModel(one[1].tobytes(), one[2], True, *one[3:])) for one in models]
        link(model for _, model in members)
        return members

    return context.ranks.first(own)


@contextmanager
def _or_note(context: Context, what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the user's code, the exporter and onnxruntime may raise anything
        raise_if_transient(error)
        context.note(
            f"The fallback gets no {what} ({one_line(error):.200}). The other stages are still tried."
        )


def _onnx_copies(context: Context, fallback: Any) -> list[Member]:
    from neuroevo.compress.whole import Copier  # onnx is slow to import

    train, settings, members = context.splits.train, context.settings, list[Member]()
    scores = run_batched(fallback, train.x) if train.scores is None else train.scores
    with context.progress.phase("Copies", 3) as advance:
        with _or_note(context, "copies in onnxruntime, as it cannot be traced"):
            model, x = in_float32(fallback, train.x.to("cpu"))
            copier = Copier(model, x, scores, settings.serve.batch_size, train.cluster)
            copier.check(model)
            members.append(Member(FLOAT, copier.float_copy))
        if not members:
            return []
        advance("in float32")
        with _or_note(context, "8-bit copy"):
            graph = copier.int8_graph(settings.budget)
            advance("in 8 bits")
            if graph:
                rng = generator(settings.seed, "exits") if _learns(context, fallback.macs) else None
                *exits, rest = copier.stages(graph, rng)
                members += [*(Member(f"exit {n}", one) for n, one in enumerate(exits, 1)), Member(INT8, rest)]
                advance(f"with {len(exits)} early exits")
    return members


def _learns(context: Context, macs: int) -> bool:
    """Whether it is worth training exits, a slim copy, and the nets on views."""
    return context.settings.fallback.is_own and macs >= HEAVY_MACS and context.has_rows_to_learn


def standalone(copies: list[Member]) -> dict[str, OnnxModel]:
    """The float and the 8-bit copy, each as one model."""
    named = {key: dict(copies).get(name) for key, name in (("float", FLOAT), ("int8", INT8))}
    return {key: joined([*one.before, one]) if one.before else one for key, one in named.items() if one}


def get_views(context: Context, fallback: Fallback, copies: list[Member]) -> Rows | None:
    """Of images and signals, scored by the cheapest copy. `augment` takes their place where it is set."""
    train, settings, shape = context.splits.train, context.settings, context.shape
    suits = not layout_of(train.x) and (len(shape) == 3 or is_signal(shape)) and not settings.augment.active
    if not (suits and train.scores is not None and context.wants_copies and _learns(context, fallback.macs)):
        return None
    models = [fallback.module, *standalone(copies).values()]
    row_seconds = [context.cost.of_model(model, fallback.macs).row for model in models]
    teacher: Any = models[int(np.argmin(row_seconds))]
    extra = int(VIEW_SECONDS / min(row_seconds))
    count = min(len(train) + extra, VIEWS_PER_ROW * len(train), MOST_VIEWS)
    if count < 1.5 * len(train):
        return None
    views = views_of(train.x, count, generator(settings.seed, "views"))

    def scored() -> np.ndarray:
        if (state := context.checkpoints.load("views")) is None:
            parts = []
            with context.progress.phase("Views", REPORTS) as advance:
                for rows in np.array_split(np.arange(len(train), count), REPORTS):
                    parts += [run_batched(teacher, views[rows]).cpu()] if len(rows) else []
                    advance("altered copies of the training rows are scored")
            context.checkpoints.save("views", state := {"scores": torch.cat(parts).numpy()})
        return state["scores"]

    scores = torch.cat([train.scores, train.scores.new_tensor(context.ranks.first(scored))])
    return Rows(views, scores.argmax(1), np.arange(count), scores=scores)


def slim_copy(context: Context, fallback: Fallback, copies: list[Member], views: Rows | None) -> list[Member]:
    """A model on tokens gets none: exits share its work, and have done better than a brief distillation."""
    module, layout = fallback.module, layout_of(context.splits.train.x)
    if layout and any(map(holds_tokens, layout.fields)):
        return []
    if not (isinstance(module, Frozen) and INT8 in dict(copies) and _learns(context, fallback.macs)):
        return []
    slim = _kept(context, "slim", lambda: _slim(context, module, views or context.splits.train))
    if slim:
        check_costs(context, module, slim, "slim_clock")
    return slim


def _slim(context: Context, fallback: Frozen, rows: Rows) -> list[Member]:
    from neuroevo.compress.slim import slimmed
    from neuroevo.compress.whole import Copier

    assert rows.scores is not None
    scores, settings = rows.scores.cpu(), context.settings
    with _or_note(context, "slim copy"):
        fallback, x = in_float32(fallback, rows.x.to("cpu"))
        size = min(SLIM_BATCH, max(batch_size_for(x), 16))
        if not (found := slimmed(fallback, collated(without_long_rows(x[subsample(len(x), size)])))):
            return []
        (model, macs), rng = found, generator(settings.seed, "slim copy")
        seen = min(SLIM_MACS / (3 * macs), SLIM_EPOCHS * len(x))
        steps = REPORTS * math.ceil(seen / size / REPORTS)

        def batches(advance: Callable[[str], None]) -> Iterator[Any]:
            for step, drawn in enumerate(rng.integers(len(x), size=(steps, size)), 1):
                drawn = drawn[short_rows(x[drawn])] if isinstance(x, Log) else drawn
                yield collated(x[drawn]), scores[drawn]
                if not step % (steps // REPORTS):
                    advance(f"distilling {macs:,} MACs")

        with context.progress.phase("Slim copy", REPORTS) as advance, torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.seed)
            normalised = any(module.training for module in model.modules())
            distil(model, batches(advance), steps, SLIM_RATE if normalised else SLIM_RATE / 25)
        for module in model.modules():
            module.training = False
        copier = Copier(model, x, scores, settings.serve.batch_size, rows.cluster)
        return [Member(SLIM, copier.stages(copier.int8_graph() or copier.source)[0])]
    return []
