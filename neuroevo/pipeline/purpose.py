"""What the settings mean for reading the rows."""

from neuroevo.cascade.models import hub
from neuroevo.data.task import Purpose
from neuroevo.pipeline.settings import Settings


def purpose_of(settings: Settings, kind: str | None = None) -> Purpose:
    """A hub model is loaded now, so that one which cannot work is refused before any row is read."""
    fallback = settings.fallback
    preprocessor = hub.pretrained(fallback.name).preprocessor if fallback.name else None
    is_log = fallback.is_own and bool(settings.max_disagreement)
    return Purpose(fallback.is_own, is_log, preprocessor, binary=kind == "binary")
