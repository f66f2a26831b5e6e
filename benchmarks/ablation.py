"""What each part of the search earns: one run, and the same run with one part taken out.

python benchmarks/ablation.py DATA_DIR RUN_DIR

RUN_DIR is a finished run on a built-in image task. Its CNN, seed, budget and splits are taken over.
The arms that differ only after pruning share the search up to there.
"""

import tempfile
import time
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch.nn.functional as F
from common import configured, parser_for, settings_of_run

from neuroevo.cascade.models.protocol import run_batched
from neuroevo.core.checkpoints import Checkpoints
from neuroevo.core.seeds import generator
from neuroevo.data.splits import Splitter
from neuroevo.evolve.conv import search as conv
from neuroevo.pipeline import flow
from neuroevo.pipeline.context import Context
from neuroevo.pipeline.fallback import get_fallback
from neuroevo.pipeline.searches import get_teacher


@dataclass(frozen=True)
class UpToTheFinish(Checkpoints):
    def save(self, name: str, state: dict[str, Any]) -> None:
        if "evolution" in state:
            super().save(name, state)


def random_selection(context: Context) -> list[AbstractContextManager]:
    """Lots take the place of the trials, whose training would then change nothing."""
    rng = generator(context.settings.seed, "lots")
    return [mock.patch.object(conv.ConvSearch, "trial", lambda *_: (rng.random(), np.nan))]


def one_individual(context: Context) -> list[AbstractContextManager]:
    """The first blueprint drawn gets the steps of all the trials, on top of its own training."""
    settings = context.settings
    population, generations, _ = settings.search.size(conv.SIZE)
    return [
        mock.patch.object(conv.ConvSearch, "trial", lambda *_: (0.0, np.nan)),  # ties go to the first
        mock.patch.object(conv, "TRAINING", conv.TRAINING + population * generations / settings.tuner.polish),
    ]


ARMS = {
    "default": ([], None),
    "without CMA-ES": (["tuner.cma_evaluations=0"], None),
    "mean for GP": (["ensemble.combiner=mean"], None),
    "random selection": ([], random_selection),
    "one individual": ([], one_individual),
}


def figures(context: Context, fitted: flow.Fitted) -> str:
    x, macs = context.splits.validation.x, fitted.fallback.macs
    theirs = run_batched(fitted.fallback.module, x).log_softmax(1)
    stages = [run_batched(stage, x).log_softmax(1) for stage in fitted.cascade.stages[-1:]]
    nets = fitted.pool.parts.outputs(x).log_softmax(2)
    gaps = [F.kl_div(own, theirs, reduction="batchmean", log_target=True).item() for own in (*stages, *nets)]
    test = fitted.tested()
    added = (test["prediction"] != test["target"]).mean() - (test["fallback"] != test["target"]).mean()
    return (
        f"certified {fitted.guarantee.certified}, "
        f"validation cost {fitted.guarantee.validation_macs:,.0f} MACs, "
        f"test ratio {macs / test['macs'].mean():.1f}, added error {added:+.2%}\n"
        f"  blueprint: {[row['blueprint'] for row in fitted.history if 'blueprint' in row][-1]}\n"
        f"  stages: {[(stage.name, stage.macs) for stage in fitted.cascade.stages]}\n"
        f"  divergence from the CNN on validation rows, last stage and then each net: {np.round(gaps, 4)}"
    )


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("run_dir", type=Path)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    arguments = parser.parse_args()
    overrides = [*settings_of_run(arguments.run_dir), f"data_dir={arguments.data_dir}", "designer=conv"]
    overrides += arguments.set
    task, settings = configured(overrides)
    splitter = Splitter(task, settings.split)
    splits = splitter.splits(splitter.parts(calibrate=True, test=True)).to(settings.torch_device())
    base = Context(splits, settings)
    teacher = get_teacher(base, get_fallback(base))

    with (
        tempfile.TemporaryDirectory() as shared,
        mock.patch.object(flow, "get_teacher", lambda *_: teacher),
    ):
        for name in arguments.arms:
            changes, patches = ARMS[name]
            checkpoints = Checkpoints() if patches else UpToTheFinish(Path(shared))
            context = replace(base, settings=configured(overrides + changes)[1], checkpoints=checkpoints)
            with ExitStack() as stack:
                for patch in patches(context) if patches else []:
                    stack.enter_context(patch)
                start = time.process_time()
                fitted = flow.fit(context)
            print(
                f"{name} ({time.process_time() - start:.0f} CPU seconds): {figures(context, fitted)}",
                flush=True,
            )


if __name__ == "__main__":
    main()
