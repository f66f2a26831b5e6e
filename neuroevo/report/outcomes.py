"""The outcomes: a table of what happened to each test row. All test figures are computed from it."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from neuroevo.candidates.ensemble.build import Ensembles
from neuroevo.candidates.families import fit_family
from neuroevo.cascade.answers import ScoredRows
from neuroevo.cascade.assemble import Components
from neuroevo.cascade.group import Member, ModelGroup
from neuroevo.cascade.module import Cascade, predict_batched
from neuroevo.core.files import as_text
from neuroevo.data.inputs import subsample
from neuroevo.data.splits import Splits
from neuroevo.data.tables.dataset import TableDataset
from neuroevo.measure.workload import Workload
from neuroevo.report.kinds import kind_outcomes
from neuroevo.runtimes.model import run_batched

NOT_ANSWERS = ("id", "row", "weight", "stage", "margin", "macs", "fold")  # the other columns hold answers
MAX_LINEAR_VALUES = 50_000_000  # the linear model is fitted on a sample of the rows with this many values


@torch.no_grad()
def outcomes_on_test(
    cascade: Cascade,
    splits: Splits,
    parts: Components,
    ensembles: Ensembles | None,
    weights: np.ndarray | None = None,
) -> pd.DataFrame:
    """Run the cascade on the test rows, and return a table with a line for each.

    The columns up to `macs` describe the cascade's answer. `target` is the true label, and is missing in a
    run without labels. The later columns hold the answers of the fallback or, without one, of simpler models.
    A class is given by its index, and -1 means no answer.

    Args:
        cascade: The finished model.
        splits: The rows of the run.
        parts: The models from which the stages were chosen.
        ensembles: The ways to combine those models, if an ensemble was built.
        weights: A weight for each class, if the classes are weighted.
    """
    test = splits.test
    if cascade.signature.spec:
        return kind_outcomes(cascade, test)
    n_classes = len(cascade.classes)
    predicted = predict_batched(cascade, test.x)
    truth = test.y if test.truth is None else test.truth

    def answer(scores: Tensor) -> np.ndarray:
        return scores[:, :n_classes].argmax(1).cpu().numpy() if n_classes else in_units(scores[:, 0])

    def in_units(y: Tensor) -> np.ndarray:
        return (y.double() + splits.target_offset if splits.target_offset else y).cpu().numpy()

    columns = {
        "id": test.ids,
        "cluster": np.arange(len(test)) if test.cluster is None else test.cluster,
        "target": in_units(truth),
        "prediction": (predicted.label if n_classes else predicted.value).numpy(),
        "stage": predicted.stage.numpy(),
        "margin": predicted.margin.numpy(),
        **({} if weights is None else {"weight": weights[truth.cpu().numpy()]}),
        "macs": predicted.macs.numpy(),
    }
    if not splits.task.labelled:
        columns = {name: column for name, column in columns.items() if name not in ("target", "weight")}
    if cascade.fallback is not None:
        scores = run_batched(cascade.fallback, test.x) if test.scores is None else test.scores
        return pd.DataFrame({**columns, "fallback": answer(scores)})

    x, y = splits.fitting_rows()
    x = cascade.signature.pooled(x)
    kept = subsample(len(x), MAX_LINEAR_VALUES // x[0].numel())
    by_row = None if weights is None else weights[y[kept].cpu().numpy()]
    linear = Member("linear", fit_family("linear", x[kept], y[kept], n_classes, by_row))
    group = ModelGroup([linear], n_classes or 1, x.device)
    columns["linear"] = answer(group(cascade.signature.pooled(test.x))[0])
    if test.last_value is not None:
        columns["last_value"] = test.last_value
    if ensembles:
        outputs = parts.outputs(test.x)
        for name, combination in ensembles.combinations.items():
            columns[f"combiner_{name}"] = answer(combination(outputs))
    return pd.DataFrame(columns)


def scored_test(splits: Splits, outcomes: pd.DataFrame) -> ScoredRows:
    """Return the test rows, with whether the fallback is right on each.

    Under a budget of disagreement, the labels are the fallback's own answers.
    """
    if splits.task.spec:
        return ScoredRows(splits.test, np.ones(len(splits.test), bool), splits.test.scores)
    return ScoredRows(splits.test, outcomes["fallback"].to_numpy() == splits.test.y.cpu().numpy())


def differing(outcomes: pd.DataFrame, n_stages: int) -> pd.Series:
    """Return, for each row, whether a stage answered it otherwise than the fallback."""
    if "differs" in outcomes:
        return (outcomes["stage"] < n_stages) & outcomes["differs"]
    return (outcomes["stage"] < n_stages) & (outcomes["prediction"] != outcomes["fallback"])


def workload_of(cascade: Cascade, splits: Splits, outcomes: pd.DataFrame) -> Workload:
    """Return the rows to time: the test rows, or the validation rows after cross-validation."""
    if "fold" in outcomes:
        return Workload.of(cascade, splits.validation.x)
    return Workload(splits.test.by_input().x, outcomes["stage"].to_numpy(), outcomes["macs"].to_numpy())


def anonymous(outcomes: pd.DataFrame, splits: Splits) -> pd.DataFrame:
    """Return the outcomes without what belongs to single rows: identifiers, file names and numeric targets.

    In place of an `id` that is more than a row's number, `row` gives that number, from 0.
    """
    task = splits.task
    if not task.classes:
        outcomes = outcomes.drop(columns=["target", "last_value"], errors="ignore")
    has_identifier = splits.encoding is not None and splits.encoding.source.identifier is not None
    if pd.api.types.is_integer_dtype(outcomes["id"].infer_objects()) and not has_identifier:
        return outcomes
    if task.test is not None and "fold" not in outcomes:
        dataset, ids = task.test, task.test_ids
    elif task.held_out is not None:
        dataset, ids = task.held_out, task.held_out_ids
    else:
        dataset, ids = task.train, task.ids
    if ids is None:
        return outcomes
    numbers = dataset.numbers if isinstance(dataset, TableDataset) else range(len(ids))
    number_of = dict(zip(map(str, ids), numbers, strict=True))
    rows = [number_of[str(name)] for name in outcomes["id"]]
    return outcomes.assign(id=rows).rename(columns={"id": "row"})


def outcomes_csv(outcomes: pd.DataFrame, classes: tuple[str, ...]) -> bytes:
    """Return test_results.csv, with the names of the classes, and an empty cell for no answer."""
    table = outcomes.drop(columns="cluster")
    if "id" in table:
        table = table.assign(id=table["id"].map(as_text))
    if classes and "prediction" in table:
        names = np.array([*map(as_text, classes), ""], dtype=object)
        table = table.assign(**{name: names[table[name]] for name in table if name not in NOT_ANSWERS})
    return table.to_csv(index=False).encode()
