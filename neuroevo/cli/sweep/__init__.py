"""`neuroevo run -m`: plan the jobs, check them, hand them to a launcher, and end with their table."""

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
    if torchrun.world_size() > 1:
        raise InputError("torchrun shares out one run, not a sweep. Drop -m, or use a hydra/launcher.")
    plan = planned(arguments)
    resources = resources_for(plan)
    check(plan, here=not resources.remote)
    plan.root.mkdir(parents=True, exist_ok=True)
    write_whole(plan.root / SWEEP_RECORD, OmegaConf.to_yaml(plan.config).encode())
    (plan.root / LOGS).mkdir(exist_ok=True)
    # Python's default would leave joblib's workers running, and no table.
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        launch(plan, resources)
    finally:
        signal.signal(signal.SIGTERM, before)
        left = sweep_table.save_and_show(plan.root, plan.jobs, Console())
        if plan.pending:
            print(f"To continue: neuroevo run {shlex.join(plan.arguments)}", file=sys.stderr)
    if left:
        raise InputError(f"{left} of {len(plan.jobs)} jobs did not finish.")
