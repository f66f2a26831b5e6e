"""The steps of `pipeline.py`: each takes what it needs from the run's settings to the components."""

from neuroevo.steps.agreement import check_agreement
from neuroevo.steps.checks import check
from neuroevo.steps.cost import search_cost
from neuroevo.steps.fallback import Fallback, get_fallback
from neuroevo.steps.job import History, Job
from neuroevo.steps.notes import with_notes
from neuroevo.steps.pool import Pool, combine, fill_pool, refit_families
from neuroevo.steps.rivals import get_rivals
from neuroevo.steps.stages import assemble

__all__ = [
    "Fallback",
    "History",
    "Job",
    "Pool",
    "assemble",
    "check",
    "check_agreement",
    "combine",
    "fill_pool",
    "get_fallback",
    "get_rivals",
    "refit_families",
    "search_cost",
    "with_notes",
]
