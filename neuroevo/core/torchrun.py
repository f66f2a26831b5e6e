"""What torchrun tells the processes that it starts. Reading it needs no torch."""

import os


def world_size() -> int:
    """Other launchers, and Slurm, set variables like these for jobs that are meant to run apart."""
    return int(os.environ.get("WORLD_SIZE", 1)) if "TORCHELASTIC_RUN_ID" in os.environ else 1


def is_first() -> bool:
    return world_size() == 1 or os.environ["RANK"] == "0"
