"""Building the objects that serve a bundle from its files."""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from neuroevo.bundle.folder import ARRAYS, READING_LIBRARIES, TOKENIZER, graph_file
from neuroevo.bundle.inputs import InputReader
from neuroevo.bundle.models import CombinedStage, StoredFallback, StoredGraph
from neuroevo.bundle.routers import ROUTERS, BundleRouter
from neuroevo.cascade.machine_check import Serves, chained_scores, form_to_serve
from neuroevo.core.batches import Batch
from neuroevo.data.document_batches import layout_of_queries
from neuroevo.data.layout import Layout
from neuroevo.data.lengths import Lengths, at_allowed_width
from neuroevo.data.preprocessors import Preprocessor
from neuroevo.gp import tree
from neuroevo.gp.formula import check_formula
from neuroevo.kernels.cpu import WIDTH
from neuroevo.kernels.program import TYPES, Program, Routing, lower
from neuroevo.nets.graph import Graph


class BundleLoader:
    """Reads a bundle whose checksums have been verified. `structure` is the content of `bundle.json`.

    Attributes:
        expected: the fastest form of the compressed models that the bundle holds.
        serves: the form in which the compressed models compute here as they were certified.
        missing: the runtimes of their fast form that cannot run here.
    """

    def __init__(self, folder: Path, structure: dict[str, Any], threads: int) -> None:
        self._folder = folder
        self._structure = structure
        self._threads = threads
        with np.load(folder / ARRAYS, allow_pickle=False) as arrays:
            self._arrays = dict(arrays)
        self._row_layout = Layout.from_json(structure["inputs"]["layout"])
        self._lengths = [Lengths(**entry) for entry in structure["inputs"]["lengths"]]
        self.functions = {name: StoredGraph(self._path(name)) for name in structure["functions"]}
        self._fallback = None
        if entry := structure["fallback"]:
            self._fallback = StoredFallback(self._path(entry["graph"]), threads, **entry["settings"])
        self._models = {int(number): self._model(entry) for number, entry in structure["models"].items()}
        for model in self._models.values():
            model.serve_in_stage(structure["output"]["n_scores"])
        self.missing = sorted({model.runtime for model in self._models.values() if not model.is_open})
        self.expected = Serves.PORTABLE if structure["is_portable"] else Serves.FAST
        self.serves = self._choose_form() if structure["compressed"] else Serves.FAST

    def _path(self, graph: str) -> Path:
        if graph_file(graph) not in self._structure["files"]:
            raise ValueError(f"it has no graph {graph!r}")
        return self._folder / graph_file(graph)

    def _model(self, entry: dict[str, Any]) -> StoredGraph:
        if self._fallback and entry["graph"] == self._structure["fallback"]["graph"]:
            return copy(self._fallback)  # which shares its session
        return StoredGraph(self._path(entry["graph"]), self._threads, **entry["settings"])

    def _under(self, prefix: str) -> dict[str, np.ndarray]:
        found = ((name.removeprefix(f"{prefix}."), name) for name in self._arrays)
        return {short: self._arrays[name] for short, name in found if short != name}

    def reader(self) -> InputReader:
        """Return what turns a caller's inputs into batches."""
        entry = self._structure["inputs"]
        output = self._structure["output"]
        encoding = preprocessor = None
        if entry["encoding"]:
            from neuroevo.data.tables.encoding import TableEncoding  # only tables need pandas

            encoding = TableEncoding.from_json(entry["encoding"])
        if settings := entry["preprocessor"]:
            if TOKENIZER in self._structure["files"]:
                settings = settings | {"definition": (self._folder / TOKENIZER).read_text("utf-8")}
            preprocessor = Preprocessor.from_json(settings)
        if library := READING_LIBRARIES.get(entry["reads"]):
            import_module(library.module)  # so that a missing one is reported now, and not to a caller
        layout, lengths = self._row_layout, self._lengths
        if output["kind"] == "ranking":
            layout = layout_of_queries(layout)
            lengths = [own._replace(axes=[(name, axis + 1) for name, axis in own.axes]) for own in lengths]
        return InputReader(
            entry["reads"], layout, lengths, output["padded"], entry["columns"], encoding, preprocessor
        )

    def _choose_form(self) -> Serves:
        """Compare the compressed models with their fingerprint, and keep the form that matches it."""
        numbers = self._structure["compressed"]
        batch = self._row_layout.packed(self._under("fingerprint.inputs"))
        raw = at_allowed_width(batch, self._lengths)
        fast = [self._models[number] for number in numbers]
        pooled = None if all(model.external for model in fast) else self._features(batch)
        portable = [model.portable() for model in fast]

        def scores_here(models: Sequence[StoredGraph]) -> Iterator[np.ndarray | None]:
            width = self._structure["output"]["n_scores"]
            yield chained_scores(models, raw, pooled, width)
            if self._threads > 1:
                yield chained_scores([model.on_one_thread() for model in models], raw, pooled, width)

        fingerprint = SimpleNamespace(**self._under("fingerprint"))
        serves = form_to_serve(fingerprint, None if self.missing else fast, portable, scores_here)
        if serves == Serves.FAST:
            return self.expected
        self._models |= zip(numbers, portable, strict=True)
        return serves

    def _features(self, batch: Batch) -> np.ndarray:
        function = self.functions.get("featurizer") or self.functions.get("pooling")
        return function.apply(batch) if function else batch

    def routers(self) -> tuple[BundleRouter, BundleRouter]:
        """Return the router that serves, and one that sends every row to the fallback."""
        structure = self._structure
        program, routing = self._program()
        kind = ROUTERS.get(structure["output"]["kind"], BundleRouter)
        unstaged = routing._replace(n_stages=0)
        settings = self.functions, structure["output"], self._lengths, self._threads
        bypass = kind(program, unstaged, [], self._fallback, *settings)
        if self.serves == Serves.FALLBACK:
            return bypass, bypass
        later = [self._stage(stage) for stage in structure["stages"][routing.n_stages :]]
        return replace(bypass, routing=routing, later=later), bypass

    def share_calls(self) -> None:
        """Let requests share the calls of each model, or whole chain, in which that changes no bit."""
        chains = [self._chain(number) for number in self._models]
        kept_apart = {
            id(part) for chain in chains if not all(own.can_share_calls for own in chain) for part in chain
        }
        for model in self._models.values():
            if id(model) not in kept_apart:
                model.share_calls()

    def _chain(self, number: int) -> list[StoredGraph]:
        return [self._models[part] for part in (*self._structure["models"][str(number)]["before"], number)]

    def _stage(self, entry: dict[str, Any]) -> StoredGraph | CombinedStage:
        if entry["is_direct"]:
            return self._models[entry["reads"][0]]
        chains = list(map(self._chain, entry["reads"]))
        predicts_errors = not self._structure["output"]["has_margin"]
        n_outputs = self._structure["routing"]["n_outputs"]
        return CombinedStage(chains, _formula_of(entry), self._features, n_outputs, predicts_errors)

    def _program(self) -> tuple[Program, Routing]:
        """Return what the kernel reads. It checks no bounds, so the sizes are checked here."""
        structure = self._structure
        tables: Any = {name: array.astype(TYPES[name]) for name, array in self._under("routing").items()}
        routing = Routing(**structure["routing"], **tables)
        n_inputs = routing.n_values
        if routing.height:
            n_inputs = (
                n_inputs // (routing.height * routing.width) * routing.pooled_height * routing.pooled_width
            )
        if not (
            min(structure["routing"].values()) >= 0
            and routing.low.shape == routing.high.shape == (routing.n_bounds,)
            and routing.n_bounds in (1, routing.n_values)
            and routing.threshold.size == routing.min_margin.size == routing.macs.size - 1 == routing.last
            and routing.n_stages <= routing.last == len(structure["stages"])
            and routing.n_classes <= routing.n_outputs
        ):
            raise ValueError("the sizes of its routing do not fit together")
        graphs = [
            Graph.from_edges(n_inputs, routing.n_outputs, activation=hidden, **self._under(f"nets.{number}"))
            for number, hidden in enumerate(structure["nets"])
        ]
        held = [(stage["reads"], _formula_of(stage)) for stage in structure["stages"][: routing.n_stages]]
        return lower(graphs, held, WIDTH), routing


def _formula_of(stage: dict[str, Any]) -> tree.Tree:
    formula = tree.from_json(stage["formula"])
    check_formula(formula, len(stage["reads"]))
    return formula
