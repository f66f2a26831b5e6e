"""The closing summary of a run, and the other tables of the terminal."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from neuroevo.core.progress import escaping_output
from neuroevo.report import verdict
from neuroevo.report.formats import count, duration, metric, number, percent, points, times
from neuroevo.report.verdict import Figures

COUNTS = ("correct", "wrong", "deferred")


@escaping_output()
def show(report: Figures, console: Console) -> None:
    test = report["test"]
    table, lines = _cascade(report) if test["fallback"] else _alone(report)
    where = f"{test['folds']}-fold cross-validation" if test["folds"] else "test set"
    table.title = Text(f"{report['task']['name']}: {where}, {count(test['samples'])} rows")
    console.print(Text(f"\n{verdict.sentence(report)}\n", style="bold"), table)
    lines += verdict.remarks(report)
    lines += [f"Formula of {name}: {formula}" for name, formula in verdict.formulas(test).items()]
    if report["rivals"]:
        console.print(rivals_table(report), "")
    if report["rivals"] is not None:
        lines.append(verdict.rivals_line(report))
    console.print(Text("\n".join(lines)))


def _cascade(report: Figures) -> tuple[Table, list[str]]:
    test, search = report["test"], report["search"]
    table = _table("", "Error", "Correct", "Wrong", "Deferred", "MACs/sample")
    for stage in verdict.stages_and_fallback(test):
        table.add_row(Text(f"  {stage['name']}"), "", *(count(stage[key]) for key in (*COUNTS, "macs")))
    table.add_section()
    for name, arm in (("cascade", test["cascade"]), ("fallback alone", test["fallback"])):
        table.add_row(name, percent(arm["error"]), *(count(arm[key]) for key in (*COUNTS, "macs_per_sample")))

    promise = ": ".join(verdict.promise(report))
    if not (stages := test["stages"]):
        return table, [promise]
    accuracy = 1 - sum(stage["wrong"] for stage in stages) / test["samples"]
    completeness, payback = 1 - stages[-1]["deferred"] / test["samples"], search["payback"]
    shared = f" in {search['processes']} processes" if search["processes"] > 1 else ""
    return table, [
        f"Compute: {percent(1 - 1 / test['mac_ratio'], 1)} of the fallback's MACs saved (counted).",
        verdict.time_line(report["latency"]),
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

    lines = [
        f"Cost of the saved model: {count(test['stages'][0]['macs'])} MACs per sample (counted).",
        verdict.time_line(report["latency"]),
    ]
    if classes:
        lines.append(f"Accuracy {percent(own['accuracy'])}, completeness {percent(own['completeness'])}.")
    return table, lines


def rivals_table(report: Figures) -> Table:
    test, table = report["test"], _table("", "MACs", "Accuracy", "Certified", "Added", "MAC ratio")
    table.title = "Simpler models, on the test set"
    table.caption = "Added: error over the fallback's, in points."
    macs = sum(stage["macs"] for stage in test["stages"])
    own = {**test, **report["guarantee"], "name": "this cascade", "macs": macs, "accuracy": None}
    for row in (*report["rivals"], own):
        figures = "yes" if row["certified"] else "no", points(row["added_error"]), times(row["mac_ratio"])
        if row is own:
            table.add_section()
        table.add_row(Text(row["name"]), count(row["macs"]), percent(row["accuracy"]), *figures)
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
