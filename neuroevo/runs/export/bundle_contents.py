"""Writing the files of a bundle into an empty folder. `bundle.folder` describes them."""

import json
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnx import ModelProto
from torch import nn

from neuroevo.bundle import folder as files
from neuroevo.bundle.models import StoredGraph
from neuroevo.cascade.arithmetic import compressed_models, fingerprint_of
from neuroevo.cascade.audit import DisagreementBudget
from neuroevo.cascade.compiled import routing_of
from neuroevo.cascade.fingerprint import TENSORS, SyntheticBatch, is_compressed, portable_forms
from neuroevo.cascade.module import Cascade
from neuroevo.cascade.outputs import Ranking
from neuroevo.core.batches import Batch, as_array, mapped, n_rows, take, tensors_of
from neuroevo.core.errors import InputError
from neuroevo.core.failures import tolerating_errors
from neuroevo.data.layout import Layout
from neuroevo.data.preprocessors import ImageTransform, QueryTokenizer, Tokenizer
from neuroevo.gp import tree
from neuroevo.nets.activations import require_built_in
from neuroevo.nets.graph import Graph
from neuroevo.nets.operations import NAMES
from neuroevo.runs.export.bundle_graphs import function_graphs, model_graph, net_graph
from neuroevo.runs.export.bundle_images import in_pillow
from neuroevo.runs.export.onnx_inputs import example_for, synthetic
from neuroevo.runs.export.rare_models import has_rare_copy, has_rare_fallback
from neuroevo.runs.sample import made_up_rows
from neuroevo.runtimes.chains import earlier_parts
from neuroevo.runtimes.functions import Estimator
from neuroevo.runtimes.model import is_external, spread_of
from neuroevo.runtimes.onnx import weight_file
from neuroevo.runtimes.onnx.fidelity import differing_shape, longest_axis
from neuroevo.runtimes.onnx.model import OnnxModel

TEST_FIGURES = ("samples", "disagreement", "disagreement_interval", "added_error")
CHECKED_ROWS = 4  # the made-up rows on which a trace is compared with its module
LEAST_SPREAD = 0.01  # as a share of the scores' size. Made-up rows may all get nearly the same scores


class BundleWriter:
    """Writes one cascade. It raises an InputError that names whatever a bundle cannot hold.

    Attributes:
        structure: the content of `bundle.json`, once it has been written.
    """

    def __init__(self, cascade: Cascade, folder: Path, stages_only: bool) -> None:
        self._cascade = cascade
        self._signature = cascade.signature
        self._folder = folder
        self._fallback = None if stages_only else cascade.fallback
        for field in self._signature.row_layout.fields:
            if field.dtype not in np.sctypeDict or "complex" in field.dtype:
                raise InputError(f"A bundle cannot read the input {field.name}, which is in {field.dtype}.")
        self._example = example_for(self._signature, cascade.guard.low.device)
        self._arrays: dict[str, np.ndarray] = {}
        self._traces: list[tuple[str, nn.Module, str]] = []  # the graph, module and noun of each to verify
        self._is_portable = False  # whether the bundle holds only the portable form of the stages
        self.structure: dict[str, Any] = {}

    def write(self) -> None:
        """Write every file but the requirements."""
        structure = {"format": files.FORMAT, "written_by": f"neuroevo {version('neuroevo')}"}
        structure |= {"inputs": self._inputs(), "output": self._output()}
        with (self._folder / weight_file.NAME).open("wb") as file:
            self._weights = weight_file.WeightWriter(file)
            fallback = self._fallback_entry()
            structure |= {"fallback": fallback, **self._stages(fallback)}
            graphs = function_graphs(self._signature, self._example, self._fallback is not None)
            structure["functions"] = [self._save_graph(name, graph) for name, graph in graphs]
        self._verify_traces()
        np.savez(self._folder / files.ARRAYS, **self._arrays)  # type: ignore[arg-type]
        self._save_json(files.CERTIFICATE, self._certificate())
        self.structure = structure | {"files": sorted(path.name for path in self._folder.iterdir())}
        self._save_json(files.STRUCTURE, self.structure)
        lines = [f"{files.checksum_of(path)}  {path.name}\n" for path in sorted(self._folder.iterdir())]
        (self._folder / files.CHECKSUMS).write_text("".join(lines), "utf-8")

    def _save_json(self, name: str, content: Any) -> None:
        (self._folder / name).write_text(json.dumps(content, indent=1), "utf-8")

    def _save_graph(self, name: str, model: ModelProto) -> str:
        self._weights.take_from(model)
        (self._folder / files.graph_file(name)).write_bytes(model.SerializeToString())
        return name

    def _inputs(self) -> dict[str, Any]:
        signature = self._signature
        preprocessor = signature.preprocessor
        settings = in_pillow(preprocessor) if isinstance(preprocessor, ImageTransform) else preprocessor
        saved = settings and settings.to_json()
        if saved and isinstance(preprocessor, Tokenizer):
            (self._folder / files.TOKENIZER).write_text(saved.pop("definition"), "utf-8")
        reads = "table" if signature.encoding else "images" if signature.plain_images else "arrays"
        if preprocessor:
            reads = "queries" if isinstance(preprocessor, QueryTokenizer) else preprocessor.reads
        estimator = getattr(self._cascade.fallback, "model", None)
        return {
            "reads": reads,
            "layout": signature.row_layout.to_json(),
            "lengths": [own._asdict() for own in signature.featurizer.lengths]
            if signature.featurizer
            else [],
            "columns": (isinstance(estimator, Estimator) and estimator.columns) or signature.columns,
            "encoding": signature.encoding.to_json() if signature.encoding else None,
            "preprocessor": saved,
        }

    def _output(self) -> dict[str, Any]:
        spec = self._signature.output
        return {
            "kind": spec.kind,
            "field": spec.field,
            "classes": self._signature.classes,
            "n_scores": spec.n_scores,
            "has_margin": spec.has_margin,
            "padded": isinstance(spec, Ranking) and spec.padded,
            "target_offset": self._signature.target_offset,
        }

    def _certificate(self) -> dict[str, Any]:
        report = self._cascade.report or {}
        budget = DisagreementBudget.of(report)
        return {
            "guarantee": report.get("guarantee"),
            "test": {key: value for key, value in (report.get("test") or {}).items() if key in TEST_FIGURES},
            "audit_budget": budget and budget._asdict(),
        }

    def _fallback_entry(self) -> dict[str, Any] | None:
        if self._fallback is None:
            return None
        graph = self._trace("fallback", self._fallback, "the fallback", is_raw=True)
        # If a model that was made from the fallback may skip its padding, then so may the fallback.
        made = [model for model in compressed_models(self._cascade) if isinstance(model, OnnxModel)]
        padding = next((model.padding for model in made if model.external and not model.before), None)
        return {
            "graph": graph,
            "settings": {"saves_memory": has_rare_fallback(self._cascade), "padding": padding},
        }

    def _trace(self, name: str, module: nn.Module, noun: str, is_raw: bool) -> str:
        signature = self._signature
        example = self._example if is_raw else signature.pooled(self._example)
        if not is_compressed(module):  # the fingerprint verifies those
            self._traces.append((name, module, noun))
        return self._save_graph(
            name, model_graph(module, noun, example, signature.layout if is_raw else None)
        )

    def _stages(self, fallback: dict[str, Any] | None) -> dict[str, Any]:
        """Return the entries for the stages, their models and the routing, given that of the fallback."""
        cascade = self._cascade
        routing = routing_of(cascade)._asdict()
        tables = {name: value for name, value in routing.items() if isinstance(value, np.ndarray)}
        self._arrays |= {f"routing.{name}": table for name, table in tables.items()}
        stages = list(cascade.stages)
        held, later = stages[: routing["n_stages"]], stages[routing["n_stages"] :]
        names = [name for name, _ in cascade.members]
        models = [model for _, model in cascade.members]
        compressed = [number for number, model in enumerate(models) if is_compressed(model)]
        entries: dict[int, Any] = {}
        if fallback and self._fallback_serves_last_stage():
            entries[compressed.pop()] = fallback | {"before": []}
        for number, form in zip(compressed, self._certified_forms(len(compressed)), strict=True):
            models[number] = form
        for name, model in zip(names, models, strict=True):
            if isinstance(model, Graph):
                require_built_in(model.activation.tolist(), f"A bundle of {name}")
        n_nets = sum(len(stage.group.names) for stage in held if stage.group)
        read_later = sorted({number for stage in later for number in stage.plan.combination.reads})
        return {
            "routing": {name: int(value) for name, value in routing.items() if name not in tables},
            "nets": [self._save_net(number, net) for number, net in enumerate(models[:n_nets])],
            "models": {
                number: entries.get(number) or self._model_entry(number, names[number], models)
                for number in read_later
            },
            "compressed": compressed,
            "is_portable": self._is_portable,
            "stages": [
                {
                    "name": stage.name,
                    "reads": stage.plan.combination.reads,
                    "formula": tree.to_json(stage.plan.combination.formula),
                    "is_direct": stage.model is not None
                    and (stage.model.external or not self._signature.featurizer),
                }
                for stage in stages
            ],
        }

    def _fallback_serves_last_stage(self) -> bool:
        """Return whether a seldom used copy of the fallback is left out, with its runtime and its memory.

        A copy in a lower precision goes only if the certificate counts harms, which the fallback never does.
        """
        cascade = self._cascade
        if not has_rare_copy(cascade):
            return False
        copy = cascade.arithmetic.fast_models[-1]  # type: ignore[union-attr]
        if isinstance(copy, OnnxModel) and copy.options.precision == "float32":
            return True
        counts_harms = cascade.report["guarantee"]["test"] == "harm"  # type: ignore[index]
        return counts_harms and not isinstance(self._signature.output, Ranking)

    def _save_net(self, number: int, net: Graph) -> list[str]:
        """Save the arrays of a net, and return the activations of its hidden nodes."""
        self._arrays |= {
            f"nets.{number}.{name}": getattr(net, name) for name in ("source", "target", "weight", "bias")
        }
        return [NAMES[code] for code in net.activation[net.n_outputs :]]

    def _model_entry(self, number: int, name: str, models: Sequence[Any]) -> dict[str, Any]:
        model = models[number]
        graph = f"model{number}"
        settings: dict[str, Any] = {"external": is_external(model)}
        if isinstance(model, Graph):
            self._save_graph(graph, net_graph(model, self._signature))
        else:
            self._trace(graph, model, f"the model {name!r}", is_external(model))
        if isinstance(model, OnnxModel):
            settings |= {"padding": model.padding, "options": model.options._asdict()}
        chain = [earlier for earlier in range(number) if getattr(models[earlier], "writes_state", False)]
        before = chain[len(chain) - len(earlier_parts(model)) :]
        return {"graph": graph, "settings": settings, "before": before}

    def _certified_forms(self, count: int) -> list[Any]:
        """Save the fingerprint of the first `count` compressed models, and return the forms to store."""
        if not count:
            return []
        cascade = self._cascade
        models = compressed_models(cascade)
        if check := cascade.arithmetic:
            fingerprint, models = check.fingerprint, check.fast_models
        elif not (fingerprint := fingerprint_of(cascade, self._synthetic_batch())):  # type: ignore[assignment]
            raise InputError(
                "The compressed stages of this run refuse made-up inputs, so a bundle could not notice a "
                "processor that computes otherwise. Serve the run with neuroevo.load."
            )
        models = models[:count]
        if any(not isinstance(model, OnnxModel) and model.portable() is not model for model in models):
            self._is_portable = True  # only PyTorch has their low precision
            models = portable_forms(models)
            fingerprint = fingerprint._replace(fast=fingerprint.portable)
        inputs = tensors_of(fingerprint.inputs.batch(torch.device("cpu")))
        self._arrays |= {f"fingerprint.inputs.{name}": as_array(tensor) for name, tensor in inputs.items()}
        self._arrays |= {
            f"fingerprint.{name}": as_array(getattr(fingerprint, name)[:count]) for name in TENSORS
        }
        return models

    def _synthetic_batch(self) -> SyntheticBatch:
        """Return inputs for the fingerprint of a run that has none, as it was made by an earlier release."""
        batch = self._made_up()[0]
        ranges: dict[str, torch.Tensor] = {}
        for name, tensor in tensors_of(batch).items():
            low, high = tensor.cpu().float().amin(0), tensor.cpu().float().amax(0)
            ranges |= {f"centre.{name}": (low + high) / 2, f"reach.{name}": (high - low) / 2}
        return SyntheticBatch(Layout.of(batch), ranges)

    def _made_up(self) -> list[Batch]:
        """Return batches that hold no private value. A user's model may refuse all but the first."""
        device = self._cascade.guard.low.device
        if (layout := self._signature.layout) is None:
            return [made_up_rows(self._cascade, CHECKED_ROWS).to(device)]
        length = longest_axis(self._example, layout) if layout.is_ragged else 1
        varied = synthetic(layout, length, layout.fields[:1])
        return [self._example, mapped(varied, lambda tensor: tensor.to(device))]

    @torch.no_grad()
    def _verify_traces(self) -> None:
        """Refuse a model whose trace does not give its scores, for several rows and for one."""
        for name, module, noun in self._traces:
            batches = self._made_up()
            if module is not self._fallback and not is_external(module):
                batches = list(map(self._signature.pooled, batches))
            scores = None
            for batch in batches:
                with tolerating_errors():
                    scores = module(batch)
            if scores is None:
                continue
            spread = max(spread_of(scores), LEAST_SPREAD * scores.abs().mean().item())
            graph = StoredGraph(self._folder / files.graph_file(name), saves_memory=True)
            batches += [take(batch, slice(1)) for batch in batches]
            if differing_shape(lambda batch, graph=graph: _scores_of(graph, batch), module, batches, spread):  # type: ignore[misc]
                raise InputError(
                    f"A bundle cannot hold {noun}, which gives other scores once it is traced to ONNX in "
                    "float32. Serve the run with neuroevo.load."
                )


def _scores_of(graph: StoredGraph, batch: Batch) -> torch.Tensor:
    return torch.from_numpy(graph.run(batch, np.arange(n_rows(batch)))[0])
