"""`neuroevo measure`: times a finished run on this machine, and checks its guarantee on new rows.

The slow libraries are imported only after the arguments have been checked.
"""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from neuroevo.cli.arguments import Reader, destination, fraction, parse, path, texts
from neuroevo.cli.forms import form_lines
from neuroevo.cli.predict import LOADING, READING, given
from neuroevo.core.errors import InputError

if TYPE_CHECKING:
    from neuroevo.cascade.module import Cascade
    from neuroevo.measure.workload import Workload

USAGE = "neuroevo measure run_dir=DIR [input=PATH] [output=FILE.json] [device=...]"
MARK = b'{\n "measured_run"'  # a file that begins like this is our own output, and may be overwritten
MAX_BATCH_SECONDS = 4.0  # a batch size that would take longer is timed only if the user names it


def _count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 65_536:
        raise ValueError("from 1 to 65536")
    return int(text)


def _counts(text: str) -> list[int]:
    return sorted({_count(item) for item in texts(text) or [""]})


def _effort(text: str) -> float:
    try:
        if 0.001 <= float(text) <= 100:
            return float(text)
    except ValueError:
        pass
    raise ValueError("a number from 0.001 to 100")


OPTIONS: dict[str, Reader] = {
    "input": path,
    "labels": path,
    "output": path,
    "device": str,
    "threads": _count,
    "batch_sizes": _counts,
    "effort": _effort,
    "max_disagreement": fraction,
    **LOADING,
    **READING,
}
FOR_NEW_ROWS = ("labels", "max_disagreement", *READING)


def main(arguments: list[str]) -> None:
    """Print the measurements, and save them as JSON if an output is named."""
    settings = parse(arguments, {"run_dir": path}, OPTIONS, USAGE)
    if "input" not in settings and (stray := [key for key in settings if key in FOR_NEW_ROWS]):
        raise InputError(f"{stray[0]} is for new rows. Name them in input=PATH.")
    if "output" in settings and settings["output"].suffix.lower() != ".json":
        raise InputError(f"output must end in .json, unlike {settings['output']}.")

    import torch

    from neuroevo.core.files import write_whole

    output: Path | None = destination(settings["output"], MARK) if "output" in settings else None
    if output:
        output.parent.mkdir(parents=True, exist_ok=True)
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(settings.get("threads", threads))
        figures = _measured(settings)
    finally:
        torch.set_num_threads(threads)
    _show(figures)
    if output:
        write_whole(output, json.dumps(figures, indent=1, allow_nan=False).encode())
        print(f"Saved in {settings['output']}")


def _measured(settings: dict[str, Any]) -> dict[str, Any]:
    """Measure on the new rows, or else on the run's saved sample, or else on synthetic rows."""
    import torch

    from neuroevo.cascade.machine_check import Serves
    from neuroevo.measure.energy import measure_energy
    from neuroevo.measure.latency import measure_latency
    from neuroevo.measure.workload import THOROUGH, Workload
    from neuroevo.pipeline.settings import Settings
    from neuroevo.runs.sample import SAMPLE, read_sample, stand_in
    from neuroevo.runs.storage import load_cascade

    device = Settings(device=settings.get("device", Settings.device)).torch_device()
    cascade = load_cascade(settings["run_dir"], **given(settings, LOADING)).to(device)
    forms = form_lines(cascade)
    serves = cascade.arithmetic.serves if cascade.arithmetic else None
    if serves == Serves.FALLBACK and "input" not in settings:
        raise InputError(f"{forms[-1]} Certify the stages for it with `neuroevo recalibrate`.")
    scoring: dict[str, Any] = dict.fromkeys(("verdict", "disagreement", "scores", "not_scored"))
    made_up = "input" not in settings and not (settings["run_dir"] / SAMPLE).exists()
    if made_up:
        cascade, rows = stand_in(cascade, (cascade.report or {})["test"])
    elif "input" not in settings:
        rows = Workload.of(cascade, read_sample(settings["run_dir"], cascade.signature).to(device))
    else:
        rows = _new_rows(cascade, settings, scoring)
    scale = settings.get("effort", 1.0)
    sizes = settings.get("batch_sizes", THOROUGH.batch_sizes)
    effort = THOROUGH._replace(
        rounds=max(3, math.ceil(THOROUGH.rounds * math.sqrt(scale))),
        turn=THOROUGH.turn * math.sqrt(scale),
        longest_turn=(THOROUGH.longest_turn if "batch_sizes" in settings else MAX_BATCH_SECONDS)
        * max(scale, 1),
        window=THOROUGH.window * scale,
        batch_sizes=sizes,
    )
    latency = measure_latency(cascade, rows, effort)
    has_fallback = cascade.fallback is not None
    return {
        "measured_run": str(settings["run_dir"]),
        "rival": settings.get("rival"),
        "device": str(device),
        "threads": torch.get_num_threads(),
        "serves": serves and serves.name.lower(),
        "forms": forms,
        "rows": len(rows.x),
        "made_up_rows": made_up,
        "macs_per_sample": float(rows.macs.mean()),
        "fallback_macs": _fallback_macs(cascade, rows) if has_fallback else None,
        "deferred_share": rows.deferred_share(cascade),
        "latency": latency,
        "too_slow": list(sizes[len(latency) :]),
        "energy": measure_energy(cascade, rows, latency[-1], effort),
        **scoring,
    }


def _fallback_macs(cascade: "Cascade", rows: "Workload") -> int | None:
    """Return the fallback's MACs for one of these rows, with all its documents, or None if unknown."""
    from neuroevo.cascade.outputs import Ranking
    from neuroevo.data.documents import present_in
    from neuroevo.data.log import map_batches

    if (cascade.report or {}).get("test", {}).get("mac_ratio", 1) is None:
        return None
    if not isinstance(spec := cascade.signature.spec, Ranking):
        return cascade.fallback_macs
    documents = map_batches(lambda queries: present_in(queries, spec.padded).sum(1), rows.x)
    return round(cascade.fallback_macs * documents.double().mean().item())


def _new_rows(cascade: "Cascade", settings: dict[str, Any], scoring: dict[str, Any]) -> "Workload":
    """Answer the new rows, and return those to time. The verdict and the scores are put into `scoring`."""
    from rich.console import Console

    from neuroevo.cascade.audit import DisagreementBudget
    from neuroevo.measure import new_rows
    from neuroevo.measure.disagreement import check_disagreement
    from neuroevo.serve.inputs import batches_of, inputs_of

    source = settings["input"]
    signature = cascade.signature
    reading = given(settings, READING)
    stated = settings.get("max_disagreement")
    budget = DisagreementBudget.of(cascade.report, stated)
    if stated and cascade.fallback is None:
        raise InputError(
            "max_disagreement needs a fallback to compare with, and this run has none. Remove it."
        )
    labels = new_rows.read_labels(settings["labels"], signature.top_classes) if "labels" in settings else None
    # Batches that are not plain tensors cannot be joined, so such rows are fetched again to be timed.
    parts = (
        batches_of(source, signature, reading)
        if signature.input_layout.is_plain
        else [inputs_of(source, signature, reading)]
    )
    with Console(stderr=True).status("Answering the rows") as status:
        seen = new_rows.run_on(cascade, parts, lambda rows: status.update(f"Answered {rows:,} rows"))
    if not seen.rows.macs.any() or (seen.fallback_label is not None and (seen.label < 0).all()):
        raise InputError(f"No model can read any row of {source}. Check their units and scaling.")
    by_answers = budget is not None and budget.basis != "tested"
    try:
        if labels is None:
            labels = new_rows.labels_of(source, seen.ids, signature, reading)
        scoring["scores"] = new_rows.scored(cascade, seen, labels)
    except (new_rows.NoLabels, InputError) as reason:
        if isinstance(reason, InputError) and ("labels" in settings or not by_answers):
            raise
        scoring["not_scored"] = str(reason).rstrip(".")
    if seen.fallback_label is not None:
        scoring["disagreement"] = found = check_disagreement(seen, cascade.classes, cascade.report, stated)
        by_labels = (scoring["scores"] or {}).get("budget")
        scoring["verdict"] = (found if by_answers or not by_labels else by_labels)["verdict"]
    return seen.rows


def _show(figures: dict[str, Any]) -> None:
    from rich.console import Console
    from rich.text import Text

    from neuroevo.measure.disagreement import disagreement_lines
    from neuroevo.report import formats, summary, verdict

    console = Console()
    macs = figures["macs_per_sample"]
    threads = figures["threads"]
    rows = "made-up rows, routed like the test rows" if figures["made_up_rows"] else "rows"
    console.print(
        f"Time per batch on {figures['device']} with {threads} thread{'s' * (threads > 1)}, "
        f"over {figures['rows']:,} {rows} (measured):",
        highlight=False,
    )
    console.print(summary.latency_table(figures["latency"]))
    lines = [
        f"Batch {size} is left out, as it would take too long. Name it in batch_sizes, or raise effort."
        for size in figures["too_slow"]
    ]
    if figures["fallback_macs"]:
        lines.append(
            f"Compute: {formats.against(figures['fallback_macs'] / macs, 'fewer', 'more')} MACs; "
            f"{figures['deferred_share']:.2%} of the rows reach the fallback (counted)."
        )
    lines += figures["forms"] if figures["serves"] else []
    lines.append(verdict.energy_line(figures["energy"]))
    if figures["not_scored"]:
        lines.append(f"The error is not scored: {figures['not_scored']}.")
    scores = figures["scores"]
    found = figures["disagreement"]
    by_labels = bool(scores and scores["budget"]) and found["basis"] in (None, "tested")
    # The first two lines about the error are figures. The rest are its verdict, which may not apply.
    lines += verdict.score_lines(scores)[: None if by_labels else 2] if scores else []
    lines += disagreement_lines(found, not by_labels) if found else []
    for line in lines:
        console.print(Text(line))
