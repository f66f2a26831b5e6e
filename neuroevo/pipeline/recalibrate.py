"""Certifying a finished run's stages again, on new inputs or against a retrained fallback, with no search."""

import copy
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from rich.console import Console
from torch import Tensor

from neuroevo.cascade.assemble import Assembly
from neuroevo.cascade.audit import BudgetWarning
from neuroevo.cascade.certify import check_feasible
from neuroevo.cascade.cost import ServeSettings
from neuroevo.cascade.machine_check import ArithmeticWarning
from neuroevo.cascade.models.vetting import digest_of
from neuroevo.cascade.module import Cascade
from neuroevo.cascade.outputs import OutputSpec
from neuroevo.core.checkpoints import Checkpoints
from neuroevo.core.errors import InputError
from neuroevo.core.progress import Progress
from neuroevo.core.threads import sharing_cores
from neuroevo.core.torch_state import torch_defaults
from neuroevo.data.datasets import task_from_datasets
from neuroevo.data.fingerprint import fitted_rows
from neuroevo.data.groups import with_groups
from neuroevo.data.log import Inputs, layout_of, typical
from neuroevo.data.rows import LogDataset, stack
from neuroevo.data.splits import Parts, Splits, SplitSettings
from neuroevo.data.splitter import Splitter
from neuroevo.data.task import Purpose, Task
from neuroevo.measure.new_rows import class_indices
from neuroevo.measure.search_cost import SearchCost
from neuroevo.pipeline.answers import with_scores
from neuroevo.pipeline.checks import check_thin_classes
from neuroevo.pipeline.clock import table_for
from neuroevo.pipeline.context import Context
from neuroevo.pipeline.forms import fastest_certifier
from neuroevo.pipeline.kinds import for_the_models
from neuroevo.pipeline.retrained import fallback_for
from neuroevo.pipeline.settings import Settings
from neuroevo.pipeline.stages import cost_figures
from neuroevo.report import summary
from neuroevo.report.figures import build_report
from neuroevo.report.files import write_run
from neuroevo.report.outcomes import outcomes_on_test
from neuroevo.report.result import Result
from neuroevo.runs.folder import claimed
from neuroevo.runs.storage import load_cascade, saved_fallback
from neuroevo.runs.unfinished import pin
from neuroevo.runtimes.functions import as_read_by
from neuroevo.runtimes.model import is_external, run_batched
from neuroevo.train.lengths import fit_lengths

# Nothing is trained, so the rest of the new rows are for validation.
CALIBRATION_SHARE = 0.5
TEST_SHARE = 0.2
MIN_ROWS = 20
MIN_NEW_SHARE = 0.05  # of the rows, at least this share must be unknown to the run


def recalibrate(
    run: Cascade | str | Path,
    inputs: Any,
    fallback: Any = None,
    *,
    max_disagreement: float | None = None,
    max_added_error: float | None = None,
    max_class_loss: float | None = None,
    groups: Any = None,
    near_duplicates: bool = True,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    size: int | Sequence[int] | None = None,
    transform: Any = None,
    candidates: Mapping[str, Any] | None = None,
    trust_code: bool = False,
    kind: OutputSpec | None = None,
    run_dir: str | Path | None = None,
    verbose: bool = True,
) -> Cascade:
    """Choose among the stages of a finished run, and certify new thresholds for them on new inputs.

    Args:
        run: a cascade, or the folder of its run.
        inputs, groups, collate_fn, size: as `fit_cascade` takes them. Rows that the run was fitted on are
            left out. Only `max_added_error` needs labels.
        near_duplicates: False if the rows are known to be independent, however alike some are.
        fallback: the run's own or a retrained one. It is a module, a hub model's name, or a dict of
            the fields of `FallbackSettings`, such as `weights`.
        max_disagreement, max_added_error, max_class_loss: by default those of the run. `max_added_error`
            needs rows that the fallback never trained on.
        transform: the fallback's input transform, if the run does not have it.
        candidates, trust_code, kind: as in `load`.
        run_dir: a new folder, in which the result is saved as a whole run.
        verbose: whether to show the progress and a summary.

    Returns:
        A new cascade. `run` is left as it was.
    """
    if isinstance(fallback, str | Path):
        fallback = {"name": str(fallback)}
    given = dict(fallback) if isinstance(fallback, Mapping) else {"model": fallback}
    given = {key: value for key, value in ({"transform": transform} | given).items() if value is not None}
    budgets = {
        "max_disagreement": max_disagreement,
        "max_added_error": max_added_error,
        "max_class_loss": max_class_loss,
    }
    folder = None if run_dir is None else Path(run_dir).expanduser()
    with torch_defaults():
        job = Recalibration(run, given, folder, candidates, trust_code, verbose, near_duplicates, kind)
        signature = job.cascade.signature
        if signature.encoding and isinstance(inputs, pd.DataFrame):
            inputs = signature.encode(inputs)
        model = given.get("model", getattr(job.cascade.fallback, "model", None))
        inputs = as_read_by(model, inputs, signature.columns)
        purpose = Purpose(
            own_model=True,
            is_log=True,
            preprocessor=signature.preprocessor,
            classes=signature.classes,
            spec=signature.spec,
        )
        task = task_from_datasets(
            inputs, kind="classification", size=size, collate_fn=collate_fn, purpose=purpose
        )
        task = with_groups(task, groups)
        x, y = stack(task.train)
        if layout_of(x) and signature.input_layout.is_plain:
            job.cascade.admits(typical(x))  # this refuses every difference except the dtype
            x = run_batched(Tensor.float, x)
        for note in task.notes:
            job.note(note)
        labels = None
        if task.labelled:
            try:
                labels = class_indices(task.classes, job.cascade.classes)[y.numpy()]
            except InputError as reason:
                job.note(f"The labels are not used. {reason}")
        stated = {key: value for key, value in budgets.items() if value is not None}
        return job.on(x, task.ids, labels, task.groups, stated)


class Recalibration:
    """One recalibration. The arguments are as in `recalibrate`, and `on` does the work.

    The constructor opens the run, so that a problem with it is reported before any input is read.

    Attributes:
        cascade: a duplicate of the run's cascade, which shares the user's own models with it.
    """

    def __init__(
        self,
        run: Cascade | str | Path,
        fallback: Mapping[str, Any],
        folder: Path | None,
        candidates: Mapping[str, Any] | None = None,
        trust_code: bool = False,
        verbose: bool = True,
        near_duplicates: bool = True,
        kind: OutputSpec | None = None,
    ) -> None:
        self._near_duplicates = near_duplicates
        self._given = fallback
        self._folder = folder
        self._trust_code = trust_code
        self._verbose = verbose
        self._progress = Progress(Console(stderr=True, quiet=not verbose))
        self._notes: list[str] = []
        if isinstance(run, Cascade):
            shared = {id(module): module for module in run.modules() if is_external(module)}
            self.cascade = copy.deepcopy(run, shared)
            self._source = "a cascade"
            own: Any = run.fallback
            saved = own and own.saved()
            self._saved = saved and saved._replace(data=saved.data | {"macs": run.fallback_macs})
        else:
            if folder and folder.resolve().is_relative_to(Path(run).expanduser().resolve()):
                raise InputError(f"The run in {run} is left as it is. Name a new folder outside it.")
            replaced = "model" in fallback or "name" in fallback
            with warnings.catch_warnings():  # they would advise a recalibration
                warnings.simplefilter("ignore", ArithmeticWarning)
                warnings.simplefilter("ignore", BudgetWarning)
                self.cascade = load_cascade(
                    run, trust_code=trust_code, candidates=candidates, stages_only=replaced, kind=kind
                )
            self._source = str(run)
            self._saved = saved_fallback(run)
        if not self._saved or not self.cascade.report:
            raise InputError("Only a cascade with a fallback is certified, and this model has none.")
        if not self.cascade.stages:
            raise InputError("This run kept no stage, so there is none to certify. Fit a new cascade.")
        self._report = self.cascade.report

    def note(self, text: str) -> None:
        """Show a note to the user, and keep it for the report."""
        self._notes.append(text)
        self._progress.say(f"Note: {text}")

    def on(
        self,
        x: Inputs,
        ids: np.ndarray | None,
        labels: np.ndarray | None,
        groups: np.ndarray | None,
        stated: Mapping[str, Any],
        grouping: Mapping[str, Any] | None = None,
    ) -> Cascade:
        """Certify the stages on the rows `x`, and return the new cascade.

        Args:
            x: the new rows, in the form that the cascade takes.
            ids: a name for each row, for the report.
            labels: the `[N]` positions of their labels among the run's classes, if they have any.
            groups: the `[N]` groups of rows that belong together.
            stated: the fields of `Settings` that the user has set.
            grouping: the settings that gave the `groups`, which the run folder records.
        """
        old = self.cascade
        say = self._progress.say
        old.admits(typical(x))  # this refuses rows of another form
        if len(x) < MIN_ROWS:
            raise InputError(
                f"{len(x)} rows are too few to certify anything. Bring some hundreds or thousands."
            )
        splits = self._split(x, ids, labels, groups, self._left_out(x)).to(old.guard.low.device)
        splits = for_the_models(splits)
        fallback, changed = fallback_for(
            old, self._saved, self._given, self._trust_code, splits.validation.x, say
        )
        context = Context(
            splits, self._settings(stated, labels is not None, changed), self._progress, own=fallback
        )
        context = replace(context, splits=_labelled(splits, context.settings))
        _check_enough(context, len(x))

        chosen = {key: getattr(context.settings, key) for key in ("max_class_loss", "confidence", "cost")}
        chosen |= {"serve.batch_size": context.settings.serve.batch_size, **(grouping or {})}
        record = {"recalibrated_from": self._source, context.budget.key: context.settings.budget, **chosen}
        with claimed(self._folder, record) if self._folder else nullcontext() as kept, sharing_cores():
            checkpoints = kept or Checkpoints()
            latency = table_for(context.settings, checkpoints, context.ranks)
            context = replace(context, checkpoints=checkpoints, latency=latency)
            if message := pin(
                context.checkpoints,
                digest_of(x) + digest_of(*getattr(fallback, "identity", fallback.weights)()),
                False,
            ):
                say(message)
            against = "a retrained fallback" if changed else "its fallback"
            self.note(f"The stages of {self._source} are certified again, against {against}, with no search.")
            result = self._certified(context, fallback)
            if self._folder:
                write_run(self._folder, result, "csv")
        summary.show(result.report, Console(quiet=not self._verbose))
        return result.cascade

    def _left_out(self, x: Inputs) -> np.ndarray:
        """Return the positions of the rows that the run may have been fitted on."""
        rows = np.flatnonzero(fitted_rows(x, self._report.get("fitted_on")))
        if len(x) - len(rows) < max(MIN_ROWS, MIN_NEW_SHARE * len(x)):
            raise InputError(
                "The inputs are, all or nearly all, rows that the run was fitted on. Its stages have learnt "
                "those, so a certificate on them would promise too much. Bring other rows, or fit again."
            )
        if len(rows):
            self.note(
                f"Some of the inputs are rows that the run was fitted on. The {len(rows):,} of the "
                f"{len(x):,} that may be such rows are left out."
            )
        return rows

    def _split(
        self,
        x: Inputs,
        ids: np.ndarray | None,
        labels: np.ndarray | None,
        groups: np.ndarray | None,
        left_out: np.ndarray,
    ) -> Splits:
        y = torch.zeros(len(x), dtype=torch.long) if labels is None else torch.from_numpy(labels)
        task = Task(
            name=self._report["task"]["name"],
            train=LogDataset(x, y),
            plain_images=self.cascade.signature.plain_images,
            classes=self.cascade.classes,
            spec=self.cascade.signature.spec,
            labelled=labels is not None,
            positive=(self._report["test"]["cascade"].get("rates") or {}).get("positive"),
            ids=ids,
            groups=groups,
        )
        sizes = SplitSettings(
            validation=1,
            calibration=CALIBRATION_SHARE,
            test=TEST_SHARE,
            near_duplicates=self._near_duplicates,
        )
        splitter = Splitter(task, sizes, log=True)
        train, validation, calibration, test = (
            np.setdiff1d(rows, left_out) for rows in splitter.parts(calibrate=True, test=True)
        )
        splits = splitter.splits(Parts(train[:0], np.union1d(train, validation), calibration, test))
        for note in splits.notes:
            self.note(note)
        return replace(splits, encoding=self.cascade.signature.encoding)

    def _settings(self, stated: Mapping[str, Any], labelled: bool, changed: bool) -> Settings:
        """Return the run's settings with the `stated` changes, and a budget that these rows can certify."""
        guarantee = self._report["guarantee"]
        cost = self._report.get("cost") or {"kind": "macs"}
        own = {
            "max_class_loss": guarantee["max_class_loss"] or Settings.max_class_loss,
            "confidence": guarantee["confidence"],
            "max_stages": len(self.cascade.stages),
            "cost": cost["kind"],
            "serve": ServeSettings(batch_size=cost.get("batch_size", ServeSettings.batch_size)),
        }
        if "max_added_error" in stated:
            if spec := self.cascade.signature.spec:
                raise InputError(
                    f"The kind {spec.kind} is not certified against labels. Set max_disagreement."
                )
            if "max_disagreement" in stated:
                raise InputError("Set max_disagreement or max_added_error, not both; the first bounds both.")
            if not labelled:
                raise InputError("max_added_error needs a label for every row. Set max_disagreement instead.")
        elif "max_disagreement" not in stated:
            budget = guarantee["max_added_error"]
            by_labels = not guarantee.get("max_disagreement")
            if by_labels and (changed or not labelled):
                cause = "the fallback may have trained on these rows" if labelled else "there are no labels"
                self.note(
                    f"As {cause}, the run's budget is met by max_disagreement={budget:g}, which is stricter."
                )
            own["max_added_error" if by_labels and labelled and not changed else "max_disagreement"] = budget
        return Settings(**{**own, **stated})

    def _certified(self, context: Context, fallback: Any) -> Result:
        old = self.cascade
        settings = context.settings
        featurizer = old.signature.featurizer
        if featurizer and not featurizer.lengths:  # a run of format 2 has no checked lengths
            featurizer.lengths = fit_lengths(context.splits.validation.x, context.splits.validation.cluster)
        macs = int(fallback.macs)
        splits = with_scores(context, fallback, macs).splits
        context = _choosing(replace(context, splits=splits))
        check_thin_classes(context, [stage.plan.origin for stage in old.stages])
        splits = replace(splits, task=replace(splits.task, notes=(*self._notes, *context.notes)))
        specs = [stage.plan._replace(threshold=-math.inf) for stage in old.stages]
        certifier = fastest_certifier(context, old, fallback, specs)
        assembly = Assembly(*certifier.certify(specs))
        cascade = assembly.cascade
        outcomes = outcomes_on_test(cascade, splits, certifier.parts, None)
        search = SearchCost(
            **{key: value for key, value in self._report["search"].items() if key in SearchCost._fields}
        )
        cascade.report = build_report(assembly, splits, outcomes, search, None, context.time_cost)
        cascade.report["cost"] = cost_figures(context, cascade, outcomes, cascade.report["curve"])
        cascade.report |= {key: self._report.get(key) for key in ("fitted_on", "plans")}
        return Result(
            cascade, cascade.report, [], outcomes, splits, bool(settings.keep_rows), latency=context.latency
        )


def _labelled(splits: Splits, settings: Settings) -> Splits:
    """Under `max_disagreement`, move any labels to `Rows.truth`, as the fallback's answers replace them."""
    if not (settings.max_disagreement and splits.task.labelled):
        return splits
    moved: dict[str, Any] = {
        name: replace(rows, y=torch.zeros_like(rows.y), truth=rows.y) for name, rows in splits.named().items()
    }
    return replace(splits, **moved)


def _choosing(context: Context) -> Context:
    """Use the validation rows as the training rows, which define the rare classes and a typical input."""
    return replace(context, splits=replace(context.splits, train=context.splits.validation))


def _check_enough(context: Context, total: int) -> None:
    held = context.class_counts(context.splits.calibration)
    try:
        check_feasible(held, np.zeros_like(held), context.classes, _choosing(context).budget)
    except InputError as error:
        share = (
            f"Half of the {total:,} rows are for calibration, and duplicates and near-duplicates count once"
        )
        raise InputError(f"{error} {share}, so more rows would do too.") from None
