"""What the settings mean for reading the rows."""

from neuroevo.cascade.models import hub
from neuroevo.data.task import Purpose
from neuroevo.pipeline.settings import Settings


def purpose_of(settings: Settings) -> Purpose:
    """A hub model is loaded now, so that one which cannot work is refused before any row is read."""
    fallback = settings.fallback
    preprocessor = hub.pretrained(fallback.name).preprocessor if fallback.name else None
    return Purpose(fallback.is_own, fallback.is_own and bool(settings.max_disagreement), preprocessor)
