"""`neuroevo predict`: write a saved model's answers for a file of inputs to a CSV file."""

import sys
from typing import Any

from neuroevo.cli.arguments import Reader, boolean, destination, fraction, parse, path, texts, whole_number
from neuroevo.core.errors import InputError

USAGE = "neuroevo predict run_dir=DIR input=PATH output=FILE.csv"
LOADING: dict[str, Reader] = {"trust_code": boolean, "rival": str}  # arguments of `neuroevo.load`
AUDITING: dict[str, Reader] = {"audit": fraction, "max_disagreement": fraction}
READING: dict[str, Reader] = {
    "task.column": texts,
    "task.header": boolean,
    "task.skip_rows": whole_number,
    "task.separator": str,
    "task.encoding": str,
    "task.sheet": str,
    "task.decimal": str,
    "task.day_first": boolean,
    "task.missing": texts,
}


def given(settings: dict[str, Any], keys: dict[str, Reader]) -> dict[str, Any]:
    """Return the settings that are among `keys`, without the prefix `task.`."""
    return {key.removeprefix("task."): value for key, value in settings.items() if key in keys}


def main(arguments: list[str]) -> None:
    """Run the command with these KEY=VALUE arguments."""
    paths = dict.fromkeys(("run_dir", "input", "output"), path)
    settings = parse(arguments, paths, {**LOADING, **AUDITING, **READING}, USAGE)
    if "max_disagreement" in settings and not settings.get("audit"):
        raise InputError("max_disagreement is the budget of an audit. Add audit=0.02.")
    if settings["output"].suffix.lower() != ".csv":
        raise InputError(f"output must end in .csv, but it is {settings['output']}.")

    # Imported here, so that a mistyped command does not wait for torch.
    from neuroevo.runs.storage import load_cascade
    from neuroevo.serve.inputs import batches_of
    from neuroevo.serve.predictions import (
        COLUMNS,
        audit_line,
        drift_warning,
        range_warnings,
        write_predictions,
    )

    output = destination(settings["output"], f"{','.join(COLUMNS)}\n".encode(), settings["input"])
    cascade = load_cascade(settings["run_dir"], **given(settings, LOADING))
    cascade.audit(settings.get("audit", 0), max_disagreement=settings.get("max_disagreement"))
    warnings: list[str] = []
    batches = batches_of(settings["input"], cascade.signature, given(settings, READING), warnings.append)
    output.parent.mkdir(parents=True, exist_ok=True)
    tally = write_predictions(cascade, batches, output)

    names = [f"stage {number}" for number in range(len(cascade.stages))] + ["the fallback"]
    counts = [f"{count:,} by {name}" for count, name in zip(tally.by_stage, names, strict=True) if count]
    if tally.unanswered:
        counts.append(f"{tally.unanswered:,} unanswered")
    rows = "1 row" if tally.rows == 1 else f"{tally.rows:,} rows"
    print(f"Wrote {rows} to {settings['output']}: {', '.join(counts)}.")
    if cascade.auditor:
        print(audit_line(cascade.auditor.counters()))
    warnings += range_warnings(tally)
    if cascade.auditor and tally.broken_at is not None:
        warnings.append(
            f"The audit found more disagreement than the budget of {100 * cascade.auditor.budget.rate:.3g}%, "
            f"so the fallback answered all but the first {tally.broken_at:,} rows. Certify the stages on "
            "such inputs with `neuroevo recalibrate`."
        )
    elif warning := drift_warning(tally, cascade.report and cascade.report.get("guarantee")):
        warnings.append(warning)
    for warning in warnings:
        print(f"Warning: {warning}", file=sys.stderr)
