"""What torchrun tells the processes that it starts. This module does not import torch."""

import os


def world_size() -> int:
    """Return how many processes torchrun started, or 1 without torchrun.

    WORLD_SIZE alone is not trusted, as Slurm and other launchers also set it for jobs that run independently.
    """
    return int(os.environ.get("WORLD_SIZE", 1)) if "TORCHELASTIC_RUN_ID" in os.environ else 1


def is_first() -> bool:
    """Return whether this process is rank 0, or the only one."""
    return world_size() == 1 or os.environ["RANK"] == "0"
