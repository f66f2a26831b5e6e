"""Building the compressed models that keep all of the fallback's layers. They compete as stages later."""

from collections.abc import Sequence
from dataclasses import replace

from torch import nn

from neuroevo.cascade.models.frozen import Frozen
from neuroevo.cascade.outputs import Tagging
from neuroevo.cascade.stage import Origin
from neuroevo.compress.build import Compressed
from neuroevo.compress.encoders.serving import WHOLE_ENCODER
from neuroevo.compress.fixed_plans import BFLOAT16, COMPILED, FIRST_TREES, FLOAT, INT8, INT8_WITH_EXITS
from neuroevo.compress.job import CompressionJob
from neuroevo.data.log import as_log
from neuroevo.pipeline.context import Context
from neuroevo.pipeline.fallback import Fallback
from neuroevo.pipeline.plan_runner import (
    HEAVY_MACS,
    PlanRunner,
    is_worth_training,
    job_for,
    serves_in_torch,
    whole_in_torch,
)
from neuroevo.pipeline.searches import n_net_outputs
from neuroevo.runtimes.functions import Estimator, ScoringFunction
from neuroevo.runtimes.model import StageModel, is_external
from neuroevo.runtimes.onnx.options import ONNXRUNTIME
from neuroevo.runtimes.sparse import MAX_MACS


def whole_models(context: Context, fallback: Fallback) -> list[Compressed]:
    """Build the models that keep all of the fallback's layers.

    A small network is compiled to a graph. Any other model of the user's, and a heavy built-in one, is traced
    to ONNX. It runs in float32, in bfloat16 if that is faster, and in int8, the last with early exits if they
    can be trained. On a GPU, or if it cannot be traced, PyTorch runs it in a low precision instead.
    """
    module = fallback.module
    train = context.splits.train
    if module is None or not context.wants_compression:
        return []
    if (
        isinstance(module, Frozen)
        and not module.reading.has_macs
        and isinstance(module.model, ScoringFunction)
    ):
        return _of_function(context, module)
    reads_same_inputs = as_log(train.x).in_memory and not (context.pooling or context.featurized)
    if fallback.macs <= MAX_MACS and reads_same_inputs and not isinstance(context.spec, Tagging):
        job = CompressionJob(
            module, train.x, n_outputs=n_net_outputs(context), latency=context.latency, spec=context.spec
        )
        if compiled := PlanRunner(context, [COMPILED], lambda: job).run(COMPILED):
            return compiled
    if not is_external(module) and fallback.macs < HEAVY_MACS:
        return []
    if serves_in_torch(context, module):
        return whole_in_torch(context, module)
    int8_plan = INT8_WITH_EXITS if is_worth_training(context, fallback) else INT8
    runner = PlanRunner(context, [FLOAT, BFLOAT16, int8_plan], lambda: job_for(context, module, train))
    in_float = runner.run(FLOAT, "compressed model in OpenVINO or onnxruntime, as it cannot be traced")
    if not in_float:
        return whole_in_torch(context, module)
    in_bfloat16 = [part for part in runner.run(BFLOAT16) if _is_faster(context, part, in_float[0])]
    return in_float + in_bfloat16 + (_whole_encoder(context, module) or runner.run(int8_plan))


def _of_function(context: Context, module: Frozen) -> list[Compressed]:
    """Build an estimator in onnxruntime, whole and with only its first trees. A function has no form."""
    if not isinstance(module.model, Estimator):
        return []
    if module.model.may_hold_rows and not context.settings.keep_rows:
        context.note(
            "The estimator is not converted to onnxruntime, as the run folder would then hold its weights, "
            "which may include training rows. Set keep_rows=true to allow that."
        )
        return []
    plans = [FLOAT, FIRST_TREES]
    runner = PlanRunner(
        context, plans, lambda: replace(job_for(context, module, context.splits.train), runtime=ONNXRUNTIME)
    )
    whole = runner.run(FLOAT, "compressed model in onnxruntime")
    return whole and whole + runner.run(FIRST_TREES)


def _whole_encoder(context: Context, module: nn.Module) -> list[Compressed]:
    """Build the int8 model in the fused kernel, if the fallback is a transformer encoder that suits it."""
    runner = PlanRunner(
        context, [WHOLE_ENCODER], lambda: job_for(context, module, context.splits.train), "fused"
    )
    return runner.run(WHOLE_ENCODER, "fused kernel for its transformer layers")


def _is_faster(context: Context, part: Compressed, other: Compressed) -> bool:
    def compare() -> bool:
        costs = (context.cost.of_model(model, model.macs) for model in (part.model, other.model))
        seconds, other_seconds = (cost.mean(1, context.batch_size) for cost in costs)
        return seconds < other_seconds

    return context.ranks.first(compare)


def baselines(compressed: Sequence[Compressed]) -> dict[str, Compressed]:
    """Return the whole fallback in each precision, as a user could run it without a cascade."""
    whole = (part for part in compressed if part.origin == Origin.ROUNDED)  # this includes float32
    return {part.precision: part for part in whole if isinstance(part.model, StageModel)}


def standalone(compressed: Sequence[Compressed]) -> dict[str, nn.Module]:
    """Return the models of `baselines`, each joined into one if it was cut at early exits."""
    models = {precision: part.model for precision, part in baselines(compressed).items()}
    return {key: model.joined_with(model.before) if model.before else model for key, model in models.items()}
