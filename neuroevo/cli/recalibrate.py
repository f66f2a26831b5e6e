"""`neuroevo recalibrate`: certify a run's stages again, on new inputs or for a new fallback."""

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
GROUPING: dict[str, Reader] = {"split.group": str, "task.keep": texts}
OTHERS: dict[str, Reader] = {
    "labels": path,
    "split.near_duplicates": boolean,
    "trust_code": boolean,
    "device": str,
    "serve.batch_size": whole_number,
}


def main(arguments: list[str]) -> None:
    """Run the command with these KEY=VALUE arguments."""
    paths = dict.fromkeys(("run_dir", "input", "output"), path)
    settings = parse(arguments, paths, {**SETTINGS, **FALLBACK, **GROUPING, **OTHERS, **READING}, USAGE)
    source = settings["input"]
    output = settings["output"]
    reading = given(settings, READING)

    # Imported here, so that a mistyped command does not wait for torch.
    import numpy as np

    from neuroevo.cascade.cost import ServeSettings
    from neuroevo.measure import new_rows
    from neuroevo.pipeline.recalibrate import Recalibration
    from neuroevo.pipeline.settings import Settings
    from neuroevo.serve.arrays import SUFFIXES
    from neuroevo.serve.inputs import inputs_of, text_groups

    _check_new(output)
    stated = given(settings, SETTINGS)
    if "serve.batch_size" in settings:
        stated["serve"] = ServeSettings(batch_size=settings["serve.batch_size"])
    device = Settings(device=settings.get("device", Settings.device), **stated).torch_device()
    fallback = {key.removeprefix("fallback."): value for key, value in given(settings, FALLBACK).items()}
    job = Recalibration(
        settings["run_dir"],
        fallback,
        output,
        trust_code=settings.get("trust_code", False),
        near_duplicates=settings.get("split.near_duplicates", True),
    )
    signature = job.cascade.to(device).signature

    labels = new_rows.read_labels(settings["labels"], signature.top_classes) if "labels" in settings else None
    ids, x = inputs_of(source, signature, reading)
    has_target = False
    if labels is None:
        try:
            labels = new_rows.labels_of(source, ids, signature, reading)
            has_target = True
        except new_rows.NoLabels:
            pass
        except InputError as reason:
            job.note(f"The labels are not used. {reason}")
    if labels is not None:
        new_rows.check_count(labels, len(x))
        if missing := int((labels < 0).sum()):
            job.note(f"The labels are not used, because {missing:,} of the rows have none.")
            labels = None
    groups = None
    grouping: dict[str, Any] = {}
    is_text = signature.preprocessor is not None and signature.preprocessor.reads == "text"
    if signature.encoding and source.suffix.lower() not in SUFFIXES:
        grouping = _grouping(settings)
        groups = _groups(source, signature.encoding, reading, grouping, has_target, len(x))
    elif is_text and "task.keep" not in settings:
        if group := _grouping(settings).get("split.group"):
            grouping = {"split.group": group}
            groups = text_groups(source, signature, reading, group)
    elif given(settings, GROUPING):
        raise InputError(f"{next(key for key in GROUPING if key in settings)} is for tables only. Remove it.")
    try:
        job.on(x, np.array(ids, dtype=object), labels, groups, stated, grouping)
    except InputError as error:  # in this command, run_dir is the old folder and output is the new one
        raise InputError(str(error).replace("Set another run_dir", "Name another output")) from None
    print(f"Saved in {output}")


def _grouping(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the `GROUPING` settings of this command, or else those of the original run."""
    import yaml

    from neuroevo.runs.folder import CONFIG, flattened

    try:
        before = flattened(yaml.safe_load((settings["run_dir"] / CONFIG).read_bytes()))
    except FileNotFoundError:  # serving does not need this file, so a deployed run may lack it
        before = {}
    except (yaml.YAMLError, AttributeError):
        raise InputError(f"{settings['run_dir'] / CONFIG} is damaged. Restore it, or delete it.") from None
    return {key: value for key in GROUPING if (value := settings.get(key, before.get(key))) not in (None, [])}


def _groups(
    source: Path,
    encoding: Any,
    reading: dict[str, Any],
    grouping: dict[str, Any],
    has_target: bool,
    rows: int,
) -> Any:
    """Return the group of each row of a table, or None. As in a run, the rows of one group count once."""
    from neuroevo.data.tables.options import ReadOptions
    from neuroevo.data.tables.roles import group_labels, read_roles

    # Naming the target only stops it from being taken for an identifier, so a feature can stand in for it.
    feature = next(column.name for column in encoding.columns if column.encoder)
    target = encoding.source.target if has_target else feature
    group = grouping.get("split.group")
    keep = grouping.get("task.keep", ())
    groups = read_roles(source, ReadOptions(**reading), target=target, group=group, keep=keep).groups
    if groups is not None and len(groups) != rows:
        raise InputError(f"{source.name} has empty rows. Remove them.")
    return None if groups is None else group_labels(groups)


def _check_new(output: Path) -> None:
    """Refuse an output folder that holds anything but an unfinished run."""
    from neuroevo.runs.folder import UNFINISHED
    from neuroevo.runs.storage import REPORT

    unfinished = (output / UNFINISHED).is_dir() and not (output / REPORT).exists()
    if output.exists() and not unfinished and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"output={output} exists, and is never overwritten. Name a new or empty folder.")
