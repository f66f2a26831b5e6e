"""Reading what it takes to play a finished run's policy in its environment again."""

from pathlib import Path

import yaml

from neuroevo.control.policy import Policy
from neuroevo.control.task import GymTask
from neuroevo.core.errors import InputError
from neuroevo.runs.folder import CONFIG
from neuroevo.runs.storage import load_policy


def policy_and_task(folder: Path, trust_code: bool) -> tuple[Policy, GymTask]:
    """Return a run's policy, and a task that names its environment and the limit of its test episodes."""
    policy = load_policy(folder, trust_code=trust_code)
    assert policy.report
    try:
        saved = yaml.safe_load((folder / CONFIG).read_bytes())["task"]
        limit = policy.report["task"]["max_episode_steps"]
        task = GymTask(env=str(saved["env"]), kwargs=saved["kwargs"], max_episode_steps=limit)
    except (OSError, yaml.YAMLError, LookupError, TypeError):
        raise InputError(f"{folder / CONFIG} is missing or damaged, and it names the environment.") from None
    task.module = saved.get("module")  # it only raises the limit on the size of an observation
    if ":" in task.env and not trust_code:
        raise InputError(
            f"The environment of this run comes from the module {task.env.partition(':')[0]}. "
            "Add trust_code=true to import it."
        )
    return policy, task
