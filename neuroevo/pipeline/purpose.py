"""Telling the readers of the data what the rows will be used for."""

from functools import partial

from neuroevo.cascade.models import hub
from neuroevo.cascade.models.hub_check import check_against_library
from neuroevo.core.errors import InputError
from neuroevo.data.task import Purpose, check_kind
from neuroevo.pipeline.settings import Settings


def purpose_of(settings: Settings, kind: str | None = None) -> Purpose:
    """Return how to read the rows, given the user's `task.kind`.

    A hub model is loaded now, so that one which cannot work is refused before any row is read.
    """
    fallback = settings.fallback
    is_log = fallback.is_own and bool(settings.max_disagreement)
    purpose = Purpose(fallback.is_own, is_log, stated_kind=kind)
    if not fallback.name:
        return purpose
    check_kind(kind)
    model = hub.pretrained(fallback.name)
    if model.single_output_kind and kind != "binary":
        raise InputError(
            f"{fallback.name} is {model.single_output_kind}, and a cascade keeps only a class, not the "
            "value. If its output is in fact the logit of a yes or no, set task.kind=binary "
            '(kind="binary" in Python).'
        )
    return purpose._replace(
        preprocessor=model.preprocessor,
        classes=tuple(map(str, fallback.classes or model.classes)),
        check=partial(check_against_library, fallback.name),
    )
