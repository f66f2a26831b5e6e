"""Joining the other processes that torchrun started."""

import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache

import torch.distributed as dist

from neuroevo.core.errors import InputError
from neuroevo.core.ranks import LostRankError, Ranks
from neuroevo.core.torchrun import world_size

# Ranks wait while rank 0 works alone, for as long as that takes. One that dies is noticed at once.
PATIENCE = timedelta(days=30)
RENDEZVOUS_TIMEOUT = timedelta(minutes=30)

_open: list[Ranks] = []  # a process joins once, however many of its functions ask


@contextmanager
def joined() -> Iterator[Ranks]:
    """The ranks of this torchrun job, or this process alone. Bad input on any is raised on all."""
    if _open or world_size() == 1:
        yield _open[0] if _open else Ranks()
        return
    if ours := not dist.is_initialized():
        rank, size = int(os.environ["RANK"]), world_size()
        store = dist.PrefixStore(_fresh_name(rank, size), _store())
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=PATIENCE)
    # A group of our own, beside any of the calling script's, and beside DDP's traffic.
    ranks = Ranks(dist.new_group(backend="gloo", timeout=PATIENCE), int(os.environ["LOCAL_RANK"]))
    _open.append(ranks)
    try:
        yield ranks
        with suppress(*[LostRankError] * ranks.leads):  # rank 0 has finished, whatever befell the others
            ranks.gather(lambda: None)
    except LostRankError:
        raise
    except (InputError, OSError) as error:
        ranks.refuse(str(error))
        raise
    finally:
        _open.clear()
        dist.destroy_process_group(None if ours else ranks.group)
        ranks.group = None  # this closes its connections, which wakes any rank that still waits


def kept(name: str, value: str) -> str:
    """The first value given under this name, also before torchrun restarted the job."""
    return value if world_size() == 1 else _store().compare_set(f"neuroevo/{name}", "", value).decode()


@cache
def _store() -> dist.Store:
    return next(dist.rendezvous("env://", timeout=RENDEZVOUS_TIMEOUT))[0]


def _fresh_name(rank: int, size: int) -> str:
    """A name that all ranks agree on, and that no earlier attempt used.

    torchrun's store outlives a restart, with the addresses of dead ranks in it. Its count of restarts may
    differ between machines, so each rank asks with a token of its own, and rank 0 answers until all hear.
    """
    store, token = _store(), f"neuroevo/{secrets.token_hex(8)}"
    if rank:
        store.set(f"neuroevo/asking/{rank}", token)
        name = store.get(f"{token}/answer").decode()
        store.add(f"{name}/heard", 1)
        return name
    deadline = time.monotonic() + RENDEZVOUS_TIMEOUT.total_seconds()
    while store.add(f"{token}/heard", 0) < size - 1:
        if time.monotonic() > deadline:
            raise TimeoutError("Not every process that torchrun started has joined this run.")
        for other in range(1, size):
            store.set(f"{store.get(f'neuroevo/asking/{other}').decode()}/answer", token)
        time.sleep(0.01)
    return token
