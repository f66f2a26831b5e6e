"""The closing summary of a run, and the other tables of the terminal."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from neuroevo.core.progress import escaping_output
from neuroevo.report import verdict
from neuroevo.report.formats import NOTHING, count, duration, metric, number, percent, points, times
from neuroevo.report.verdict import Figures

COUNTS = ("correct", "wrong", "deferred")


@escaping_output()
def show(report: Figures, console: Console) -> None:
    test = report["test"]
    table, lines = _cascade(report) if test["fallback"] else _alone(report)
    where = f"{test['folds']}-fold cross-validation" if test["folds"] else "test set"
    table.title = Text(f"{report['task']['name']}: {where}, {count(test['samples'])} rows")
    console.print(Text(f"\n{verdict.sentence(report)}\n", style="bold"))
    if test["stages"] or test["fallback"]:
        timed = verdict.time_line(report["latency"]), verdict.modelled_line(report)
        console.print(Text("\n".join(filter(None, timed)) + "\n"))
    console.print(table)
    lines += verdict.remarks(report)
    lines += [f"Formula of {name}: {formula}" for name, formula in verdict.formulas(test).items()]
    if report["rivals"]:
        console.print(rivals_table(report), "")
    if report["rivals"] is not None:
        lines += verdict.rival_lines(report)
    console.print(Text("\n".join(lines)))


def _cascade(report: Figures) -> tuple[Table, list[str]]:
    test, search = report["test"], report["search"]
    table = _table("", "Error", "Correct", "Wrong", "Deferred", "MACs", "Operations")
    table.caption = "MACs and all operations are counted, for each row that gets there."
    steps, counted = verdict.stages_and_fallback(test), report.get("operations")
    operations = [NOTHING] * (len(steps) + 2)
    if counted:
        table.add_row("  guard", "", "", "", "", "0", count(counted["guard"]))
        totals = (counted[key] for key in ("fallback", "per_sample", "fallback"))
        operations = [count(one) for one in (*counted["stages"], *totals)]
    for step, paid in zip(steps, operations, strict=False):
        table.add_row(Text(f"  {step['name']}"), "", *(count(step[key]) for key in (*COUNTS, "macs")), paid)
    table.add_section()
    for name, key, paid in (
        ("cascade", "cascade", operations[-2]),
        ("fallback alone", "fallback", operations[-1]),
    ):
        cells = (count(test[key][column]) for column in (*COUNTS, "macs_per_sample"))
        table.add_row(name, percent(test[key]["error"]), *cells, paid)

    promise = ": ".join(verdict.promise(report))
    if not (stages := test["stages"]):
        return table, [promise]
    accuracy = 1 - sum(stage["wrong"] for stage in stages) / test["samples"]
    completeness, payback = 1 - stages[-1]["deferred"] / test["samples"], search["payback"]
    shared = f" in {search['processes']} processes" if search["processes"] > 1 else ""
    return table, [
        verdict.compute_line(report),
        verdict.energy_line(report["energy"]),
        f"The search took {duration(search['seconds'])}{shared}. Repaid in time at batch "
        f"{payback['batch_size']}: {verdict.repaid(payback['by_time'])} (measured); "
        f"in MACs: {verdict.repaid(payback['by_macs'])} (modelled).",
        f"Stages before the fallback: accuracy {percent(accuracy)}, completeness {percent(completeness)}.",
        f"Added error on the test set: {points(test['added_error'])} points.",
        promise,
    ]


def _alone(report: Figures) -> tuple[Table, list[str]]:
    test, own, classes = report["test"], report["test"]["cascade"], report["task"]["classes"]
    rest = map(str.capitalize, COUNTS) if classes else ["MAE"]
    table = _table("", "Error" if classes else "RMSE", "95% interval", *rest)
    for name, arm in verdict.compared_models(test).items():
        error, low, high = (verdict.score(report, one) for one in (arm["error"], *arm["error_interval"]))
        cells = [count(arm[key]) for key in COUNTS] if classes else [number(arm["mae"])]
        table.add_row(name, error, f"{low} to {high}", *cells)

    lines = [f"Cost of the saved model: {count(test['stages'][0]['macs'])} MACs per sample (counted)."]
    if classes:
        lines.append(f"Accuracy {percent(own['accuracy'])}, completeness {percent(own['completeness'])}.")
    return table, lines


def rivals_table(report: Figures) -> Table:
    test, latency = report["test"], report["latency"]
    table = _table(
        "", *(f"Batch\n{row['batch_size']}" for row in latency), "MAC\nratio", "Added", "Certified"
    )
    table.title = "Simpler models, on the test set"
    table.caption = (
        "Batch: times faster than the fallback (measured). Added: error over the fallback's, in points."
    )
    own = {**test, **report["guarantee"], "name": "this cascade"}
    for row in (*report["rivals"], own):
        speeds = (verdict.rival_speed(timing, None if row is own else row["name"]) for timing in latency)
        figures = times(row["mac_ratio"]), points(row["added_error"]), "yes" if row["certified"] else "no"
        if row is own:
            table.add_section()
        table.add_row(Text(row["name"]), *speeds, *figures)
    return table


def latency_table(latency: Sequence[Figures]) -> Table:
    table = _table("", "Batch", "Median", "10% to 90%", "Rows/s", "")
    for row in latency:
        both = row["fallback_seconds"] is not None
        arms = {"cascade": verdict.speed(row), "fallback": row["fallback_form"]} if both else {"cascade": ""}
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
