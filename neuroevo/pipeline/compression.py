"""Building the compressed models that must be trained. They compete as stages later."""

from neuroevo.compress.build import Compressed
from neuroevo.compress.fixed_plans import SLIM, own_plans
from neuroevo.data.layout import holds_tokens
from neuroevo.data.log import as_log
from neuroevo.data.rows import Rows
from neuroevo.pipeline.clock import correct_costs_by_timing
from neuroevo.pipeline.context import Context
from neuroevo.pipeline.fallback import Fallback
from neuroevo.pipeline.plan_runner import PlanRunner, is_worth_training, job_for, refuses_gpu
from neuroevo.pipeline.whole_models import baselines


def trained_models(
    context: Context, fallback: Fallback, whole: list[Compressed], samples: Rows | None
) -> list[Compressed]:
    """Build the models that must be distilled, from the augmented `samples` or else the training rows.

    They are those of the setting `compression`, and the slim model, which is the fallback at a lower
    resolution and with fewer blocks.
    """
    module = fallback.module
    train = context.splits.train
    plans = own_plans(context.settings.compression or ())
    if module is None or (plans and refuses_gpu(context, module)):
        return []
    # A token model gets no slim model. Exits share its work, and do better than a brief distillation.
    reads_tokens = any(map(holds_tokens, as_log(train.x).layout.fields))
    if "int8" in baselines(whole) and is_worth_training(context, fallback) and not reads_tokens:
        plans.append(SLIM)
    runner = PlanRunner(context, plans, lambda: job_for(context, module, samples or train))
    models = [part for plan in plans for part in runner.run(plan)]
    if models:
        correct_costs_by_timing(context, module, [part.member for part in models], "slim_clock")
    return models
