"""Exporting the evolved stages as one C99 file. A user's text appears only in escaped string literals."""

import math
from collections.abc import Sequence

from neuroevo.backends import c_text
from neuroevo.backends.c_networks import WIDTH, run_stage
from neuroevo.cascade.compiled import lowered
from neuroevo.cascade.module import Cascade
from neuroevo.cascade.stage import Origin
from neuroevo.core.errors import InputError

OPENING = "/* Written by neuroevo export"  # a file that begins like this may be overwritten

HEAD = """\
{opening}: the evolved stages of a cascade, in C99. Link with -lm.
 *
 * x is one input of shape {shape}, row-major and scaled as in training.
{returns}
 * Unless it is NULL, stage receives the number of the stage that answered, or {n_stages} if none did.
{left_out} * A call keeps no state and allocates nothing; its arrays take {stack} bytes of stack.
 */
#include <float.h>
#include <math.h>
#include <stddef.h>
#include <stdint.h>

#if defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__
#error "Compile this file without -ffast-math, which removes the checks for NaN."
#endif

{prototypes}

#define where(test, yes, no) ((test) ? (yes) : (no))
enum {{ N_CLASSES = {n_classes}, N_OUTPUTS = {n_outputs}, N_STAGES = {n_stages} }};
"""
RETURNS_CLASS = """\
 * {name}_predict returns a class from 0, or -1 for "don't know".
 * Unless it is NULL, margin receives the margin of the last stage to see x, or NaN if none did."""
RETURNS_VALUE = """ * {name}_predict returns the predicted value, or NaN for "don't know"."""

GUARD = """\
/* Whether x is finite and not far outside the training range. */
static int inside(const float *x)
{{
    long i;
    int all = 1;
    for (i = 0; i < {size}; i++)
        all &= (x[i] >= low[{index}]) & (x[i] <= high[{index}]);
    return all;
}}
"""

# A sigmoid keeps the order of scores, so the margin after it needs only the two best scores.
SURE = """\
/* The best class if it leads every other output by enough, or else -1. */
static int sure(const float *score, float threshold, float min_margin, float *margin)
{
    int i, best = 0;
    float rival = -INFINITY;
    for (i = 1; i < N_CLASSES; i++)
        if (score[i] > score[best])
            best = i;
    for (i = 0; i < N_OUTPUTS; i++)
        if (isnan(score[i]) || (i != best && score[i] > rival))
            rival = score[i];
    *margin = score[best] - rival;
    if (min_margin > 0 && !(1 / (1 + expf(-score[best])) - 1 / (1 + expf(-rival)) >= min_margin))
        return -1;
    return *margin >= threshold && *margin < INFINITY ? best : -1;
}
"""

PREDICT_CLASS = """\
{prototype}
{{
    float value[{n_values}], score[N_OUTPUTS], lead = NAN;
    int number = inside(x) ? 0 : N_STAGES, label = -1;
    for (; number < N_STAGES; number++) {{
        run_stage(number, x, value, score);
        label = sure(score, threshold[number], min_margin[number], &lead);
        if (label >= 0)
            break;
    }}
    if (stage)
        *stage = number;
    if (margin)
        *margin = lead;
    return label;
}}
"""
PREDICT_VALUE = """\
{prototype}
{{
    float value[{n_values}], score[N_OUTPUTS] = {{0}};
    int number = inside(x) ? 0 : N_STAGES;
    for (; number < N_STAGES; number++) {{
        run_stage(number, x, value, score);
        if (isfinite(score[0]))
            break;
    }}
    if (stage)
        *stage = number;
    return number < N_STAGES ? score[0]{offset} : NAN;
}}
"""

LOOK_UP = """\
/* In UTF-8; NULL if there is none with this number. */
{prototype}
{{
    static const char *const names[] = {{
{names}    }};
    return index >= 0 && index < {count} ? names[index] : NULL;
}}
"""


def held_stages(cascade: Cascade) -> int:
    """Return how many stages the C file can hold: the first ones, while they use only graphs.

    Raises an InputError if it can hold none.
    """
    signature = cascade.signature
    if signature.spec:
        raise InputError(
            f"The C file gives only a class or an uncertified value, and this model's kind is "
            f"{signature.spec.kind}. Export it to .onnx."
        )
    if signature.featurizer:
        fix = "" if signature.layout else ", or run again with cost=macs, whose nets read the signal itself"
        raise InputError(f"The C file cannot hold this model's featuriser. Export it to .onnx{fix}.")
    if not cascade.stages:
        raise InputError(
            "This model has no evolved stage: its fallback answers everything. Export it to .onnx instead."
        )
    if held := lowered(cascade, WIDTH)[1].n_stages:
        return held
    first = cascade.stages[0]
    others = [entry for entry in cascade.members if entry.name in first.model_names and not entry.is_graph]
    names = ", ".join(f"{name!r} ({model.kind})" for name, model in others)
    fix = "" if first.plan.origin == Origin.INDEPENDENT else ", or run again with cost=macs"
    raise InputError(
        f"The C file holds only evolved networks, and this model's first stage uses {names}. "
        f"Export it to .onnx{fix}."
    )


def left_out_note(cascade: Cascade, held: int) -> str | None:
    """Return a note if the file holds only the first `held` stages, and None if it holds them all.

    Raises an InputError if leaving the later stages out would break the guarantee.
    """
    if held == len(cascade.stages):
        return None
    note = f"The file holds the first {held} of the {len(cascade.stages)} stages, and defers all other rows."
    if not (guarantee := (cascade.report or {}).get("guarantee") or {}).get("certified"):
        return note
    # Giving more rows to the fallback adds no harm. But the net test also relies on the stages' rescues.
    if guarantee["test"] == "harm":
        return f"{note}\nGive those rows to the fallback, and the guarantee still holds."
    raise InputError(
        f"The C file would hold only the first {held} of the {len(cascade.stages)} stages, and this run's "
        "guarantee relies on fallback errors that the later stages fix. Export it to .onnx, or certify "
        "it with `neuroevo recalibrate max_disagreement=...`, whose guarantee holds for any leading stages."
    )


def to_c(cascade: Cascade, name: str = "model") -> str:
    """Return C source that defines `NAME_predict`. It answers "don't know" where its stages defer."""
    held = held_stages(cascade)
    name = c_text.identifier(name)
    signature = cascade.signature
    plans = [stage.plan for stage in cascade.stages[:held]]
    program = lowered(cascade, WIDTH)[0]
    names = {"class": cascade.classes, "feature": signature.encoding.features if signature.encoding else ()}
    look_ups = {f"const char *{name}_{kind}_name(int index)": texts for kind, texts in names.items() if texts}
    predict = prototype_of(cascade, name)
    head = HEAD.format(
        opening=OPENING,
        left_out="".join(f" * {line}\n" for line in (left_out_note(cascade, held) or "").splitlines()),
        shape=list(signature.shape),
        returns=(RETURNS_CLASS if cascade.classes else RETURNS_VALUE).format(name=name),
        stack=4 * (program.n_slots + signature.n_outputs),
        prototypes="\n".join(f"{prototype};" for prototype in (predict, *look_ups)),
        n_classes=len(cascade.classes),
        n_outputs=signature.n_outputs,
        n_stages=len(plans),
    )
    parts = [head, run_stage(program, signature), _guard(cascade)]
    if cascade.classes:
        parts.append(c_text.floats("threshold", [plan.threshold for plan in plans]))
        parts += [c_text.floats("min_margin", [plan.min_margin for plan in plans]), SURE]
    body = PREDICT_CLASS if cascade.classes else PREDICT_VALUE
    offset = f" + {signature.target_offset!r}" if signature.target_offset else ""
    parts.append(body.format(prototype=predict, n_values=program.n_slots, offset=offset))
    return "\n".join([*parts, *(_look_up(prototype, texts) for prototype, texts in look_ups.items())])


def prototype_of(cascade: Cascade, name: str) -> str:
    """Return the C declaration of `NAME_predict`, without a semicolon."""
    start = f"{c_text.identifier(name)}_predict(const float *x, int *stage"
    if cascade.classes:
        return f"int {start}, float *margin)"
    return f"{'double' if cascade.signature.target_offset else 'float'} {start})"


def _guard(cascade: Cascade) -> str:
    low, high = cascade.guard.low.tolist(), cascade.guard.high.tolist()
    inside = GUARD.format(size=math.prod(cascade.signature.shape), index="i" if len(low) > 1 else "0")
    return "\n".join([c_text.floats("low", low), c_text.floats("high", high), inside])


def _look_up(prototype: str, texts: Sequence[str]) -> str:
    names = "".join(f"        {c_text.string(text)},\n" for text in texts)
    return LOOK_UP.format(prototype=prototype, names=names, count=len(texts))
