"""Finding the models that run so seldom that, in an export, their memory counts for more than their speed."""

from neuroevo.cascade.arithmetic import compressed_models
from neuroevo.cascade.machine_check import FLOAT_ROUNDING
from neuroevo.cascade.module import Cascade
from neuroevo.cascade.stage import Origin
from neuroevo.runtimes.chains import earlier_parts

RARE_FALLBACK = 0.05  # the share of the validation rows that reach it
RARE_COPY = 0.01  # this is lower, as a copy is there to be faster than the fallback


def _shares(cascade: Cascade) -> list[float]:
    """Return the share that reaches each stage and then the fallback. An older run has no record of it."""
    shares = ((cascade.report or {}).get("guarantee") or {}).get("validation_shares", ())
    return list(shares) if len(shares) == len(cascade.stages) + 1 else [1.0] * (len(cascade.stages) + 1)


def has_rare_fallback(cascade: Cascade) -> bool:
    """Return whether the stages leave only a few rows to the fallback."""
    return _shares(cascade)[-1] < RARE_FALLBACK


def has_rare_copy(cascade: Cascade) -> bool:
    """Return whether few rows reach the last stage, and its portable form gives the fallback's scores."""
    if not (check := cascade.arithmetic) or _shares(cascade)[-2] >= RARE_COPY:
        return False
    model = cascade.stages[-1].model if cascade.stages[-1].plan.origin == Origin.ROUNDED else None
    if model is None or model is not compressed_models(cascade)[-1] or earlier_parts(model):
        return False
    is_exact = check.fingerprint.error[-1] <= FLOAT_ROUNDING * check.fingerprint.scale[-1]
    # Without a margin, a stage also predicts its own error, which the fallback does not.
    return model.external and cascade.signature.output.has_margin and bool(is_exact)
