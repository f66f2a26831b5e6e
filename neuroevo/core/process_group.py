"""Connecting this process to the others that torchrun started."""

import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import cache

import torch.distributed as dist

from neuroevo.core.errors import InputError
from neuroevo.core.ranks import LostRankError, Ranks
from neuroevo.core.torchrun import world_size

# Ranks wait while rank 0 works alone, for as long as that takes. A rank that dies is noticed at once.
PATIENCE = timedelta(days=30)
RENDEZVOUS_TIMEOUT = timedelta(minutes=30)

_open: list[Ranks] = []  # the ranks of the outermost `joined` block, which nested blocks share


@contextmanager
def joined() -> Iterator[Ranks]:
    """Yield the ranks of this torchrun job, or this process as the only rank.

    An InputError or OSError inside the block on any rank is raised on all of them.
    """
    if _open or world_size() == 1:
        yield _open[0] if _open else Ranks()
        return
    starts_distributed = not dist.is_initialized()
    if starts_distributed:
        rank = int(os.environ["RANK"])
        size = world_size()
        store = dist.PrefixStore(_fresh_name(rank, size), _store())
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=PATIENCE)
    # A separate group keeps these messages apart from DDP's, and from those of the calling script.
    ranks = Ranks(dist.new_group(backend="gloo", timeout=PATIENCE), int(os.environ["LOCAL_RANK"]))
    _open.append(ranks)
    try:
        yield ranks
        # Rank 0 has the result by now, so it succeeds even if another rank was lost.
        with suppress(LostRankError) if ranks.leads else nullcontext():
            ranks.gather(lambda: None)
    except LostRankError:
        raise
    except (InputError, OSError) as error:
        ranks.refuse(str(error))
        raise
    finally:
        _open.clear()
        dist.destroy_process_group(None if starts_distributed else ranks.group)
        ranks.group = None  # this closes its connections, which wakes any rank that still waits


def kept(name: str, value: str) -> str:
    """Return the first `value` that any rank gave under `name`, even before torchrun restarted the job."""
    return value if world_size() == 1 else _store().compare_set(f"neuroevo/{name}", "", value).decode()


@cache
def _store() -> dist.Store:
    return next(dist.rendezvous("env://", timeout=RENDEZVOUS_TIMEOUT))[0]


def _fresh_name(rank: int, size: int) -> str:
    """Return a name that all ranks agree on, and that no earlier attempt used.

    torchrun's store survives a restart, and still holds the addresses of dead ranks. Its count of restarts
    may differ between machines. So each rank asks with a random token, and rank 0 keeps answering with the
    name until all have received it.
    """
    store = _store()
    token = f"neuroevo/{secrets.token_hex(8)}"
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
