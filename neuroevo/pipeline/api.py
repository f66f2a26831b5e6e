"""`fit_cascade`: a whole run from Python, without Hydra."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.console import Console
from torch import Tensor

from neuroevo.cascade.group import Member
from neuroevo.cascade.models.frozen import Frozen
from neuroevo.cascade.models.settings import FallbackSettings, candidate_settings
from neuroevo.cascade.module import Cascade
from neuroevo.cascade.outputs import OutputSpec
from neuroevo.core.checkpoints import Checkpoints
from neuroevo.core.errors import InputError
from neuroevo.core.process_group import joined
from neuroevo.core.progress import Progress
from neuroevo.core.ranks import Ranks
from neuroevo.core.threads import sharing_cores
from neuroevo.core.torch_state import torch_defaults
from neuroevo.data.datasets import task_from_datasets
from neuroevo.data.groups import with_groups
from neuroevo.data.labels import plain_label
from neuroevo.data.task import Task, check_kind
from neuroevo.pipeline import flow
from neuroevo.pipeline.purpose import purpose_of
from neuroevo.pipeline.settings import Settings, recorded
from neuroevo.report import summary
from neuroevo.report.files import write_run
from neuroevo.report.result import Result
from neuroevo.runs.folder import claimed
from neuroevo.runs.history import HistoryLog
from neuroevo.runtimes.functions import as_read_by


def fit_cascade(
    inputs: Any = None,
    held_out: Any = None,
    fallback: Any = None,
    max_added_error: float | None = None,
    *,
    max_disagreement: float | None = None,
    groups: Any = None,
    kind: str | OutputSpec | None = None,
    tolerance: float | None = None,
    top_k: int | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    train_set: Any = None,
    candidates: Mapping[str, Any] | None = None,
    test_set: Any = None,
    transform: Callable[[Tensor], Tensor] | None = None,
    classes: Sequence[Any] | None = None,
    threshold: float | None = None,
    output: int | str | None = None,
    size: int | Sequence[int] | None = None,
    max_gigabytes: float | None = None,
    settings: Settings | None = None,
    run_dir: str | Path | None = None,
    verbose: bool = True,
    distributed: bool = True,
) -> Cascade:
    """Build a cascade of cheap stages in front of a model, and certify how rarely it changes an answer.

    The guarantee is about the model's answer, as its `kind` defines it, and not about its scores.

    Args:
        inputs: a Dataset, DataLoader, list, tensor or array, whose items are x, (x,) or (x, y).
        held_out: rows that none of your models trained on. They become the validation, calibration and test
            rows.
        fallback: a module, a fitted estimator, any function from a batch to scores, or the name or folder of
            a transformers or timm model. A module is only called, and keeps its mode, device, dtype and
            buffers. By default a built-in network is trained.
        max_added_error: how far the cascade's error rate may exceed the fallback's. It needs labels. The
            default is 0.005, unless `settings` has another.
        max_disagreement: the share of the answers that may differ from those of `fallback`. It replaces
            `max_added_error`, and with your own `fallback` it needs no labels and no `held_out`.
        groups: for each row of `inputs` and then of `held_out`, what it belongs to, such as a clip or a
            patient. A group stays in one part of the split, and counts once in the guarantee.
        kind: what the outputs of `fallback` mean: "classification", "binary", "multilabel", "tagging",
            "regression", "embedding", "ranking", or an `OutputSpec` of your own. A hub model or an estimator
            usually shows its kind, and otherwise the default is classification.
        tolerance: how far off a value of a regression may be, or the cosine distance that an embedding may
            have. For an embedding, the default is 0.01.
        top_k: the number of best documents that a ranking must keep.
        collate_fn: turns a list of items into a batch for `fallback`, as in a DataLoader.
        train_set: another name for `inputs`.
        candidates: small models of yours that compete as stages, by name. Each is a module, or a dict of
            the fields of `ModelSettings`.
        test_set: rows that are used only for the test figures. By default those are split from the others.
        transform, classes, threshold, output: how to feed and read `fallback`, as in `FallbackSettings`.
        size, max_gigabytes: the size in which PIL images are read, and the memory that the rows may take.
        settings: everything else that `neuroevo run` can set.
        run_dir: the folder to save the run in. If the run is interrupted, the same call continues it.
        verbose: whether to show the progress and a summary.
        distributed: under torchrun, whether all ranks make this call together. Each then gets the cascade.

    Returns:
        The cascade. Its `report` holds the guarantee and the test figures.
    """
    if (inputs is None) == (train_set is None):
        raise InputError("Pass the rows to fit_cascade once, as its first argument.")
    with torch_defaults(), joined() if distributed else nullcontext(Ranks()) as ranks:
        settings = settings or Settings()
        if max_added_error is not None:
            settings = replace(settings, max_added_error=max_added_error)
        if max_disagreement is not None:
            settings = replace(settings, max_disagreement=max_disagreement)
        names = None if classes is None else [str(plain_label(name)) for name in classes]
        settings = _with_fallback(
            settings, fallback, transform=transform, classes=names, threshold=threshold, output=output
        )
        if candidates is not None:
            settings = replace(settings, candidates=settings.candidates | candidate_settings(candidates))
        purpose = purpose_of(settings, kind, tolerance, top_k)
        check_kind(purpose.stated_kind)
        if purpose.stated_kind == "regression" and settings.has_fallback:
            raise InputError('With kind="regression", pass your trained model as fallback, and a tolerance.')
        inputs = train_set if inputs is None else inputs
        is_encoded = purpose.preprocessor or collate_fn or not purpose.own_model
        columns = () if is_encoded else tuple(map(str, getattr(inputs, "columns", ())))
        inputs, test_set, held_out = (
            as_read_by(settings.fallback.model, rows, columns) for rows in (inputs, test_set, held_out)
        )
        with Progress(Console(stderr=True, quiet=not (verbose and ranks.leads))).waiting("Reading"):
            task = task_from_datasets(
                inputs,
                test_set,
                held_out,
                # A model with one output is usually trained on float labels.
                kind="classification" if settings.has_fallback else purpose.stated_kind,
                size=size,
                max_gigabytes=max_gigabytes,
                seed=settings.split.seed,
                collate_fn=collate_fn,
                purpose=purpose,
            )
        task = with_groups(replace(task, columns=columns), groups)
        if not ranks.leads:
            return _assist(task, settings, ranks)
        folder = None if run_dir is None else Path(run_dir).expanduser()
        cascade = lead(task, settings, ranks, folder, folder and recorded(settings), verbose)
        if ranks.size > 1:
            ranks.first(lambda: _for_other_ranks(cascade))
        return cascade


def _for_other_ranks(cascade: Cascade) -> Cascade:
    """Return the cascade without the fallback and the user's candidates, which may not be picklable."""
    held = [cascade.fallback, *(module for module in cascade.modules() if isinstance(module, Frozen))]
    return copy.deepcopy(cascade, dict.fromkeys(map(id, held))).cpu()


def _assist(task: Task, settings: Settings, ranks: Ranks) -> Cascade:
    """Help rank 0, and then rebuild the cascade that it sends with this rank's own models."""
    own, fallback = flow.assist(task, settings, ranks)
    sent: Any = ranks.first(lambda: None)
    pool = [Member(name, dict(own).get(name, model)) for name, model in sent.members]
    guard = sent.guard.to(settings.torch_device(ranks.local_rank))
    specs = [stage.plan for stage in sent.stages]
    cascade = Cascade(sent.signature, guard, pool, specs, fallback.module, fallback.macs)
    cascade.report = sent.report
    cascade.arithmetic = sent.arithmetic
    return cascade


def _with_fallback(settings: Settings, model: Any, **reading: Any) -> Settings:
    """Return the settings with this fallback, and with the arguments that say how to feed and read it."""
    given = {name: value for name, value in reading.items() if value is not None}
    if model is not None and settings.fallback.kind == "hub":
        raise InputError("Pass a fallback, or name one from the hub in the settings, but not both.")
    if isinstance(model, str | Path):
        return replace(settings, fallback=replace(settings.fallback, kind="hub", name=str(model), **given))
    if model is not None:
        custom = settings.fallback if settings.fallback.kind == "custom" else FallbackSettings(kind="custom")
        return replace(settings, fallback=replace(custom, model=model, **given))
    if settings.fallback.kind == "hub":
        return replace(settings, fallback=replace(settings.fallback, **given))
    if given:
        raise InputError(f"{next(iter(given))} describes your own fallback, and none was passed.")
    return settings


def lead(
    task: Task, settings: Settings, ranks: Ranks, folder: Path | None, record: Any, verbose: bool = True
) -> Cascade:
    """Fit a cascade as rank 0, and return it. The last three arguments are those of `lead_run`."""

    def work(progress: Progress, checkpoints: Checkpoints | None) -> Result:
        for note in task.notes:
            progress.say(f"Note: {note}")
        return flow.run(task, settings, progress, checkpoints, ranks)

    return lead_run(work, settings.logger, folder, record, verbose).cascade


def lead_run(
    work: Callable[[Progress, Any], Any], logger: str, folder: Path | None, record: Any, verbose: bool = True
) -> Any:
    """Do rank 0's part of any run: claim its folder, do the work, save the result and print a summary.

    Args:
        work: takes the progress display and the checkpoints, and returns the result.
        logger: the format of the history, as in `Settings`.
        folder: the run folder, or None to save nothing.
        record: the settings as plain data, which the folder stores and a resumed run must match.
        verbose: whether to print anything.
    """
    console = Console(stderr=True, quiet=not verbose)
    progress = Progress(console, HistoryLog(folder, logger)) if folder else Progress(console)
    with claimed(folder, record) if folder else nullcontext() as checkpoints, sharing_cores():
        result = work(progress, checkpoints)
        if folder:
            write_run(folder, result, logger)
    summary.show(result.report, Console(quiet=not verbose))
    return result
