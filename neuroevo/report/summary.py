"""The closing summary of a run, and the other tables of the terminal."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from neuroevo.core.progress import escaping_output
from neuroevo.report import comparisons, control, reading, verdict
from neuroevo.report.formats import count, duration, metric, number, percent, points, times
from neuroevo.report.reading import Figures

COUNTS = ("correct", "wrong", "deferred")


@escaping_output()
def show(report: Figures, console: Console) -> None:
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
        timed = (
            verdict.time_line(report["latency"]),
            comparisons.copies_line(report),
            verdict.modelled_line(report),
        )
        console.print(Text("\n".join(filter(None, timed)) + "\n"))
    console.print(table)
    lines += verdict.remarks(report)
    lines += [f"Formula of {name}: {formula}" for name, formula in reading.formulas(test).items()]
    if report["rivals"]:
        console.print(rivals_table(report), "")
    if report["rivals"] is not None:
        lines += comparisons.rival_lines(report)
    console.print(Text("\n".join(lines)))


def _cascade(report: Figures) -> tuple[Table, list[str]]:
    test, search, promise = report["test"], report["search"], ": ".join(verdict.promise(report))
    if not test["stages"]:
        return _stages_table(report), [promise]
    payback, shared = search["payback"], f" in {search['processes']} processes" * (search["processes"] > 1)
    in_macs = f"; in MACs: {verdict.repaid(payback['by_macs'])} (modelled)" * (not reading.has_copies(report))
    return _stages_table(report), [
        verdict.compute_line(report),
        verdict.energy_line(report["energy"]),
        f"The search took {duration(search['seconds'])}{shared}. Repaid in time at batch "
        f"{payback['batch_size']}: {verdict.repaid(payback['by_time'])} (measured){in_macs}.",
        *verdict.outcome_lines(report),
        promise,
    ]


def _stages_table(report: Figures) -> Table:
    budget, operations = reading.budget_of(report), reading.counted_operations(report)
    counts, labelled = (*budget.counts, "deferred"), not budget.is_disagreement
    table = _table(
        "", *["Error"] * labelled, *map(str.capitalize, counts), "MACs", *["Operations"] * bool(operations)
    )
    table.caption = (
        f"MACs {'and all operations ' * bool(operations)}are counted, for each row that gets there."
    )

    def add(name: str, error: str, figures: Figures, macs: float, paid: float) -> None:
        rows = (count(figures[key]) if figures else "" for key in counts)
        table.add_row(Text(name), *[error] * labelled, *rows, count(macs), *[count(paid)] * bool(operations))

    paid = operations or {"stages": [0] * len(report["test"]["stages"]), "fallback": 0, "per_sample": 0}
    if operations:
        add("  guard", "", {}, 0, operations["guard"])
    for step, own in zip(
        reading.stages_and_fallback(report), (*paid["stages"], paid["fallback"]), strict=True
    ):
        add(f"  {step['name']}", "", step, step["macs"], own)
    table.add_section()
    for (name, arm), key in zip(reading.totals(report).items(), ("per_sample", "fallback"), strict=True):
        add(name, percent(arm["error"]), arm, arm["macs_per_sample"], paid[key])
    return table


def _alone(report: Figures) -> tuple[Table, list[str]]:
    test, own, classes = report["test"], report["test"]["cascade"], report["task"]["classes"]
    rest = map(str.capitalize, COUNTS) if classes else ["MAE"]
    table = _table("", "Error" if classes else "RMSE", "95% interval", *rest)
    for name, arm in reading.compared_models(test).items():
        error, low, high = (verdict.score(report, one) for one in (arm["error"], *arm["error_interval"]))
        cells = [count(arm[key]) for key in COUNTS] if classes else [number(arm["mae"])]
        table.add_row(name, error, f"{low} to {high}", *cells)

    lines = [f"Cost of the saved model: {count(test['stages'][0]['macs'])} MACs per sample (counted)."]
    if classes:
        lines.append(f"Accuracy {percent(own['accuracy'])}, completeness {percent(own['completeness'])}.")
    return table, lines


def rivals_table(report: Figures) -> Table:
    test, latency = report["test"], report["latency"]
    budget = reading.budget_of(report)
    title, meaning, write = (
        ("Differs", "rows on which it and the fallback differ", percent)
        if budget.is_disagreement
        else ("Added", "error over the fallback's, in points", points)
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
    table = _table("", "Batch", "Median", "10% to 90%", "Rows/s", "")
    for row in latency:
        both = row["fallback_seconds"] is not None
        arms = {"cascade": reading.speed(row), "fallback": row["fallback_form"]} if both else {"cascade": ""}
        for arm, remark in arms.items():
            spread = " to ".join(metric(seconds, "s") for seconds in row[f"{arm}_spread"])
            median, rate = metric(row[f"{arm}_seconds"], "s"), count(row[f"{arm}_rows_per_second"])
            table.add_row(arm if both else "model", str(row["batch_size"]), median, spread, rate, remark)
    return table


def _table(*columns: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, column in enumerate(columns):
        table.add_column(column, justify="right" if index else "left")
    return table
