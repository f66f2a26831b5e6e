"""`neuroevo measure`."""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from neuroevo.cli.arguments import Reader, destination, parse, path, texts
from neuroevo.cli.predict import LOADING, READING, given
from neuroevo.core.errors import InputError

if TYPE_CHECKING:
    from neuroevo.cascade.module import Cascade
    from neuroevo.measure.workload import Workload

USAGE = "neuroevo measure run_dir=DIR [input=PATH] [output=FILE.json] [device=...]"
MARK = b'{\n "measured_run"'  # how its output starts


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
    **LOADING,
    **READING,
}


def main(arguments: list[str]) -> None:
    settings = parse(arguments, {"run_dir": path}, OPTIONS, USAGE)
    if "input" not in settings and (stray := [key for key in settings if key == "labels" or key in READING]):
        raise InputError(f"{stray[0]} describes new rows. Name them in input=PATH.")
    if "output" in settings and settings["output"].suffix.lower() != ".json":
        raise InputError(f"output must end in .json, unlike {settings['output']}.")

    # Imported here, so that a mistyped command does not wait for torch.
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
    import torch

    from neuroevo.measure.energy import measure_energy
    from neuroevo.measure.latency import measure_latency
    from neuroevo.measure.workload import THOROUGH, Workload
    from neuroevo.pipeline.settings import Settings
    from neuroevo.runs.sample import SAMPLE, read_sample, stand_in
    from neuroevo.runs.storage import load

    device = Settings(device=settings.get("device", Settings.device)).torch_device()
    cascade = load(settings["run_dir"], **given(settings, LOADING)).to(device)
    scoring: dict[str, Any] = {"scores": None, "not_scored": None}
    if made_up := "input" not in settings and not (settings["run_dir"] / SAMPLE).exists():
        cascade, rows = stand_in(cascade, (cascade.report or {})["test"])
    elif "input" not in settings:
        rows = Workload.of(cascade, read_sample(settings["run_dir"], cascade.signature.shape).to(device))
    else:
        rows = _new_rows(cascade, settings, scoring)
    scale, sizes = settings.get("effort", 1.0), settings.get("batch_sizes", THOROUGH.batch_sizes)
    effort = THOROUGH._replace(
        rounds=max(3, math.ceil(THOROUGH.rounds * math.sqrt(scale))),
        turn=THOROUGH.turn * math.sqrt(scale),
        longest_turn=THOROUGH.longest_turn * max(scale, 1),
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
        "rows": len(rows.x),
        "made_up_rows": made_up,
        "macs_per_sample": float(rows.macs.mean()),
        "fallback_macs": cascade.fallback_macs if has_fallback else None,
        "deferred_share": rows.deferred_share(cascade),
        "latency": latency,
        "too_slow": list(sizes[len(latency) :]),
        "energy": measure_energy(cascade, rows, latency[-1], effort),
        **scoring,
    }


def _new_rows(cascade: "Cascade", settings: dict[str, Any], scoring: dict[str, Any]) -> "Workload":
    """The rows to time. `scoring` gets their scores, or the reason for having none."""
    from neuroevo.measure import new_rows
    from neuroevo.measure.workload import Workload
    from neuroevo.serve.inputs import batches_of

    reading = given(settings, READING)
    labels = new_rows.read_labels(settings["labels"], cascade.classes) if "labels" in settings else None
    seen = new_rows.run_on(cascade, batches_of(settings["input"], cascade.signature, reading))
    try:
        if labels is None:
            labels = new_rows.labels_of(settings["input"], seen.ids, cascade.signature, reading)
        scoring["scores"] = new_rows.scored(cascade, seen, labels)
    except new_rows.NoLabels as reason:
        scoring["not_scored"] = str(reason)
    rows = Workload.of(cascade, seen.x)
    if not rows.macs.any():
        raise InputError(f"No model can read any row of {settings['input']}. Check their units and scaling.")
    return rows


def _show(figures: dict[str, Any]) -> None:
    from rich.console import Console
    from rich.text import Text

    from neuroevo.report import formats, summary, verdict

    console, macs, threads = Console(), figures["macs_per_sample"], figures["threads"]
    rows = "made-up rows, routed like the test rows" if figures["made_up_rows"] else "rows"
    console.print(
        f"Time per batch on {figures['device']} with {threads} thread{'s' * (threads > 1)}, "
        f"over {figures['rows']:,} {rows} (measured):",
        highlight=False,
    )
    console.print(summary.latency_table(figures["latency"]))
    lines = [
        f"Batch {size} is left out, as it would take too long. Raise effort." for size in figures["too_slow"]
    ]
    if figures["fallback_macs"]:
        lines.append(
            f"Compute: {formats.against(figures['fallback_macs'] / macs, 'fewer', 'more')} MACs; "
            f"{figures['deferred_share']:.2%} of the rows reach the fallback (counted)."
        )
    lines.append(verdict.energy_line(figures["energy"]))
    if figures["not_scored"]:
        lines.append(f"The rows are not scored: {figures['not_scored']}.")
    for line in lines + (verdict.score_lines(figures["scores"]) if figures["scores"] else []):
        console.print(Text(line))
