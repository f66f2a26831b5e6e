"""`neuroevo run -m`: plan the jobs of a sweep, check them, launch them, and write a table of the results."""

import shlex
import signal
import sys

from omegaconf import OmegaConf
from rich.console import Console

from neuroevo.cli.sweep.launch import launch, resources_for
from neuroevo.cli.sweep.plan import check, planned
from neuroevo.core import torchrun
from neuroevo.core.errors import InputError
from neuroevo.core.files import write_whole
from neuroevo.report import sweep_table
from neuroevo.runs.sweep_folder import LOGS, SWEEP_RECORD


def main(arguments: list[str]) -> None:
    """Run a sweep, or continue one whose folder exists."""
    if torchrun.world_size() > 1:
        raise InputError("torchrun distributes one run, not a sweep. Remove -m, or use a hydra/launcher.")
    plan = planned(arguments)
    resources = resources_for(plan)
    check(plan, here=not resources.remote)
    plan.root.mkdir(parents=True, exist_ok=True)
    write_whole(plan.root / SWEEP_RECORD, OmegaConf.to_yaml(plan.config).encode())
    (plan.root / LOGS).mkdir(exist_ok=True)
    # By default, SIGTERM would leave joblib's workers running, and the table would not be written.
    old_handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        launch(plan, resources)
    finally:
        signal.signal(signal.SIGTERM, old_handler)
        n_unfinished = sweep_table.save_and_show(plan.root, plan.jobs, Console())
        if plan.pending:
            print(f"To continue: neuroevo run {shlex.join(plan.arguments)}", file=sys.stderr)
    if n_unfinished:
        raise InputError(f"{n_unfinished} of {len(plan.jobs)} jobs did not finish.")
