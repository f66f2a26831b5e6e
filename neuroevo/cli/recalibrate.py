"""`neuroevo recalibrate`."""

from pathlib import Path
from typing import Any

from neuroevo.cli.arguments import Reader, boolean, fraction, parse, path, texts, whole_number
from neuroevo.cli.predict import READING, given
from neuroevo.core.errors import InputError

USAGE = "neuroevo recalibrate run_dir=DIR input=PATH output=NEW_DIR"
SETTINGS: dict[str, Reader] = {
    "max_disagreement": fraction,
    "max_added_error": fraction,
    "max_class_loss": fraction,
    "cost": str,
    "keep_rows": boolean,
}
FALLBACK: dict[str, Reader] = {
    "fallback.weights": str,
    "fallback.weights_key": str,
    "fallback.name": str,
    "fallback.classes": texts,
}
OTHERS: dict[str, Reader] = {
    "labels": path,
    "trust_code": boolean,
    "device": str,
    "serve.batch_size": whole_number,
}


def main(arguments: list[str]) -> None:
    paths = dict.fromkeys(("run_dir", "input", "output"), path)
    settings = parse(arguments, paths, {**SETTINGS, **FALLBACK, **OTHERS, **READING}, USAGE)
    source, output, reading = settings["input"], settings["output"], given(settings, READING)

    # Imported here, so that a mistyped command does not wait for torch.
    import numpy as np

    from neuroevo.cascade.cost import ServeSettings
    from neuroevo.measure import new_rows
    from neuroevo.pipeline.recalibrate import Recalibration
    from neuroevo.pipeline.settings import Settings
    from neuroevo.serve.inputs import inputs_of

    _check_new(output)
    stated = given(settings, SETTINGS)
    if "serve.batch_size" in settings:
        stated["serve"] = ServeSettings(batch_size=settings["serve.batch_size"])
    device = Settings(device=settings.get("device", Settings.device), **stated).torch_device()
    fallback = {key.removeprefix("fallback."): value for key, value in given(settings, FALLBACK).items()}
    job = Recalibration(settings["run_dir"], fallback, output, trust_code=settings.get("trust_code", False))
    signature = job.cascade.to(device).signature

    labels: Any = (
        new_rows.read_labels(settings["labels"], signature.classes) if "labels" in settings else None
    )
    ids, x = inputs_of(source, signature, reading)
    if labels is None:
        try:
            labels = new_rows.labels_of(source, ids, signature, reading)
        except new_rows.NoLabels:
            pass
        except InputError as reason:
            job.note(f"The labels are not used. {reason}")
    if labels is not None:
        new_rows.check_count(labels, len(x))
        if missing := int((labels < 0).sum()):
            job.note(f"The labels are not used, as {missing:,} of the rows have none.")
            labels = None
    names = np.array(ids, dtype=object)
    job.on(x, names, labels, _groups(names) if signature.encoding else None, stated)
    print(f"Saved in {output}")


def _groups(ids: Any) -> Any:
    """As in a run, a table's rows with one identifier stay in one part, and count once."""
    import numpy as np

    named = np.array([str(one) or f"\0{row}" for row, one in enumerate(ids)])
    return named if len(np.unique(named)) < len(named) else None


def _check_new(output: Path) -> None:
    from neuroevo.runs.folder import UNFINISHED
    from neuroevo.runs.storage import REPORT

    unfinished = (output / UNFINISHED).is_dir() and not (output / REPORT).exists()
    if output.exists() and not unfinished and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"output={output} exists, and is never overwritten. Name a new or empty folder.")
