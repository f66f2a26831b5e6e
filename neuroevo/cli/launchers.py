"""Defaults for Hydra's launchers that suit a real run."""

from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from omegaconf import OmegaConf

GROUP = "hydra/launcher"
DEFAULTS: dict[str, dict[str, Any]] = {
    "joblib": {"batch_size": "1"},  # or quick failures would teach it to queue several runs on one worker
    "submitit_local": {"timeout_min": 1440},
    "submitit_slurm": {"timeout_min": 120, "cpus_per_task": 4, "mem_gb": 16, "max_num_timeout": 5},
}


def set_launcher_defaults() -> None:
    """They go into the plugins' own schemas, where a user's files and overrides still come after them."""
    Plugins.instance()  # the plugins store their schemas as they are found
    store = ConfigStore.instance()
    for name, defaults in DEFAULTS.items():
        if f"{name}.yaml" in store.list(GROUP):
            schema = store.load(f"{GROUP}/{name}.yaml")
            store.store(name, OmegaConf.merge(schema.node, defaults), GROUP, provider=schema.provider)
