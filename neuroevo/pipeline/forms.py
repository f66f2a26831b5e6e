"""Choosing the form in which the stages of a finished run are certified again on this machine."""

from collections.abc import Sequence
from typing import Any

from neuroevo.cascade.arithmetic import compressed_models
from neuroevo.cascade.assemble import Certifier, Components
from neuroevo.cascade.fingerprint import is_compressed
from neuroevo.cascade.module import Cascade
from neuroevo.cascade.stage import StageSpec
from neuroevo.pipeline.context import Context
from neuroevo.pipeline.stages import certifier_of


def fastest_certifier(context: Context, old: Cascade, fallback: Any, specs: Sequence[StageSpec]) -> Certifier:
    """Return the certifier of the stages of `old`, in the form that is fastest on the validation rows.

    There is a choice only if this machine computes the fast form otherwise than the one that chose it. That
    form may then be slower or less exact than the portable one.
    """

    def certifier_with(compressed: Sequence[Any]) -> Certifier:
        forms = iter(compressed)
        pool = [
            member._replace(model=next(forms).beside(fallback)) if is_compressed(member.model) else member
            for member in old.members
        ]
        return certifier_of(context, Components(old.signature, old.guard, pool, fallback, int(fallback.macs)))

    def seconds(certifier: Certifier) -> float:
        choice, _ = certifier.choose(specs)
        cascade = certifier.parts.cascade([specs[index] for index in choice.stages])
        return context.time_cost.through(cascade, choice.answering_stage)

    if old.fallback is None:  # it was left out, and a stage may share its weights
        old.fallback = fallback
    forms = old.arithmetic.forms(old) if old.arithmetic else [compressed_models(old)]
    certifiers = list(map(certifier_with, forms))
    return min(certifiers, key=seconds) if len(certifiers) > 1 else certifiers[0]
