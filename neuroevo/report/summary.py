"""The summary that a run prints at its end, and the other tables for the terminal."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from neuroevo.core.escaping import escaping_output
from neuroevo.report import comparisons, control, reading, verdict
from neuroevo.report.formats import count, duration, metric, number, percent, points, times
from neuroevo.report.reading import Figures

COUNTS = ("correct", "wrong", "deferred")


@escaping_output()
def show(report: Figures, console: Console) -> None:
    """Print the summary of a finished run: the verdict, the tables, and the remarks on them."""
    if control.is_control(report):
        console.print(Text(f"\n{control.sentence(report)}\n", style="bold"))
        console.print(Text("\n".join(control.lines(report))))
        return
    test = report["test"]
    table, lines = _cascade(report) if test["fallback"] else _alone(report)
    where = f"{test['folds']}-fold cross-validation" if test["folds"] else "test set"
    table.title = Text(f"{report['task']['name']}: {where}, {count(test['samples'])} rows")
    console.print(Text(f"\n{verdict.sentence(report)}\n", style="bold"))
    if test["stages"] or test["fallback"]:
        console.print(Text(verdict.time_line(report["latency"])))
        for line in filter(None, (comparisons.conversions_line(report), verdict.modelled_line(report))):
            console.print(Text(line))
        console.print()
    console.print(table)
    lines += verdict.remarks(report)
    lines += [f"Formula of {name}: {formula}" for name, formula in reading.formulas(test).items()]
    if report["rivals"]:
        console.print(rivals_table(report), "")
    if report["rivals"] is not None:
        lines += comparisons.rival_lines(report)
    console.print(Text("\n".join(lines)))


def _cascade(report: Figures) -> tuple[Table, list[str]]:
    """Return the table, and the lines below it, for a run with a fallback."""
    promise = ": ".join(verdict.promise(report))
    if not report["test"]["stages"]:
        return _stages_table(report), [promise]
    return _stages_table(report), [
        verdict.compute_line(report),
        verdict.energy_line(report["energy"]),
        _search_line(report),
        *verdict.outcome_lines(report),
        promise,
    ]


def _search_line(report: Figures) -> str:
    search = report["search"]
    payback = search["payback"]
    shared = f" in {search['processes']} processes" if search["processes"] > 1 else ""
    line = (
        f"The search took {duration(search['seconds'])}{shared}. At batch {payback['batch_size']}, "
        f"that time is {verdict.repaid(payback['by_time'])} (measured)."
    )
    if reading.is_judged_by_time(report):
        return line
    return f"{line} Its MACs are {verdict.repaid(payback['by_macs'])} (modelled)."


def _stages_table(report: Figures) -> Table:
    """Return a table with a line for each stage and the fallback, and then the totals."""
    budget = reading.budget_of(report)
    operations = reading.counted_operations(report)
    counts = (*budget.counts, "deferred")
    labelled = not budget.is_disagreement
    has_macs = report["test"]["mac_ratio"] is not None
    headings = ["Error"] * labelled + [*map(str.capitalize, counts)] + ["MACs"] * has_macs
    table = _table("", *headings, *["Operations"] * bool(operations))
    if report["task"]["kind"] == "ranking" and has_macs:
        table.caption = "A stage's MACs are counted per document, and the others per query."
    elif has_macs:
        table.caption = (
            f"MACs {'and operations ' * bool(operations)}are counted per row that reaches the step."
        )

    def add(name: str, error: str, figures: Figures, macs: float, paid: float) -> None:
        rows = (count(figures[key]) if figures else "" for key in counts)
        work = [count(macs)] * has_macs + [count(paid)] * bool(operations)
        table.add_row(Text(name), *[error] * labelled, *rows, *work)

    paid = operations or {"stages": [0] * len(report["test"]["stages"]), "fallback": 0, "per_sample": 0}
    if operations:
        add("  range check", "", {}, 0, operations["guard"])
    steps = reading.stages_and_fallback(report)
    for step, step_operations in zip(steps, (*paid["stages"], paid["fallback"]), strict=True):
        add(f"  {step['name']}", "", step, step["macs"], step_operations)
    table.add_section()
    for (name, total), key in zip(reading.totals(report).items(), ("per_sample", "fallback"), strict=True):
        add(name, percent(total["error"]), total, total["macs_per_sample"], paid[key])
    return table


def _alone(report: Figures) -> tuple[Table, list[str]]:
    """Return the table, and the lines below it, for a model that has no fallback."""
    test = report["test"]
    classes = report["task"]["classes"]
    rest = map(str.capitalize, COUNTS) if classes else ["MAE"]
    table = _table("", "Error" if classes else "RMSE", "95% interval", *rest)
    for name, model in reading.compared_models(test).items():
        error, low, high = (verdict.score(report, end) for end in (model["error"], *model["error_interval"]))
        cells = [count(model[key]) for key in COUNTS] if classes else [number(model["mae"])]
        table.add_row(name, error, f"{low} to {high}", *cells)

    lines = [f"Cost of the saved model: {count(test['stages'][0]['macs'])} MACs per sample (counted)."]
    if classes:
        answered, not_wrong = (percent(test["cascade"][key]) for key in ("completeness", "accuracy"))
        lines.append(f"It answers {answered} of the rows (completeness), and its accuracy is {not_wrong}.")
    return table, lines


def rivals_table(report: Figures) -> Table:
    """Return a table of each rival's speed, MACs and error, with the cascade in the last line."""
    test, latency = report["test"], report["latency"]
    budget = reading.budget_of(report)
    title, meaning, write = (
        ("Differs", "rows on which it and the fallback differ", percent)
        if budget.is_disagreement
        else ("Added", "error above the fallback's, in percentage points", points)
    )
    table = _table("", *(f"Batch\n{row['batch_size']}" for row in latency), "MAC\nratio", title, "Certified")
    table.title = "Simpler models, on the test set"
    table.caption = f"Batch: times faster than the fallback (measured). {title}: {meaning}."
    own = {**test, **report["guarantee"], "name": "this cascade"}
    for row in (*report["rivals"], own):
        speeds = (comparisons.rival_speed(timing, None if row is own else row["name"]) for timing in latency)
        figures = times(row["mac_ratio"]), write(row[budget.key]), "yes" if row["certified"] else "no"
        if row is own:
            table.add_section()
        table.add_row(Text(row["name"]), *speeds, *figures)
    return table


def latency_table(latency: Sequence[Figures]) -> Table:
    """Return a table of the times at each batch size, from the result of `measure_latency`."""
    table = _table("", "Batch", "Median", "10% to 90%", "Rows/s", "")
    for row in latency:
        has_fallback = row["fallback_seconds"] is not None
        remarks = (
            {"cascade": reading.speed(row), "fallback": row["fallback_form"]}
            if has_fallback
            else {"cascade": ""}
        )
        for model, remark in remarks.items():
            spread = " to ".join(metric(seconds, "s") for seconds in row[f"{model}_spread"])
            median, rate = metric(row[f"{model}_seconds"], "s"), count(row[f"{model}_rows_per_second"])
            table.add_row(
                model if has_fallback else "model", str(row["batch_size"]), median, spread, rate, remark
            )
    return table


def _table(*columns: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, column in enumerate(columns):
        table.add_column(column, justify="right" if index else "left")
    return table
