import os
import sys
import time
from pathlib import Path

import pytest
import torch

from neuroevo.core import threads

THREADS = Path("/proc/self/task")


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says how long threads wait")
def test_sleeping_threads_outnumber_the_cores_only_while_the_machine_is_busy(monkeypatch):
    def added():
        return len(set(THREADS.iterdir()) - before)

    assert threads._seconds_waited(Path("/proc/self/schedstat")) >= 0
    busy, before = [False], set(THREADS.iterdir())
    monkeypatch.setattr(threads, "INTERVAL", 0.002)
    monkeypatch.setattr(threads, "_seconds_waited", lambda _: time.monotonic() * busy[0])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        monkeypatch.delenv(name, raising=False)
    with threads.sharing_cores():
        for busy[0] in (True, False, True):
            until(lambda: added() > os.cpu_count() if busy[0] else added() == 1)
    until(lambda: added() == 0)
