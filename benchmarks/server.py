"""`neuroevo serve` under a bounded load on loopback, beside the plain model behind the same server.

Each caller sends one text, and sends the next as soon as it has the answer. It keeps its connection until the
server closes it. The load generator runs in this process, and so shares the machine with the server. Each
worker has one model thread.
"""

import asyncio
import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pandas as pd
import uvloop
from common import main, show

import neuroevo
from neuroevo.runtimes.registry import RUNTIMES

CALLERS = 16
PLAIN_SHARE = 6  # a plain model gets one request in this many, as it is so much slower
LENGTH = re.compile(rb"content-length: (\d+)")


class Running(NamedTuple):
    port: int
    pid: int


@contextmanager
def running(*arguments: object) -> Iterator[Running]:
    """Start a server with these arguments of Python, and stop it afterwards."""
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            yield Running(int(re.search(r":(\d+),", server.stdout.readline())[1]), server.pid)
        finally:
            server.terminate()


def served(bundle: Path, *settings: str) -> tuple[object, ...]:
    return "-m", "neuroevo", "serve", f"bundle={bundle}", "port=0", "threads=1", *settings


def requests_for(texts: Path) -> list[bytes]:
    bodies = (json.dumps({"inputs": [text]}).encode() for text in texts.read_text("utf-8").splitlines())
    head = b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
    return [head % len(body) + body for body in bodies]


def load(ports: Sequence[int], requests: Sequence[bytes], callers: int = CALLERS) -> dict[str, float]:
    """Send the requests, and return their rate, their latency and this process's use of a core.

    The callers are spread evenly over the ports.
    """
    waiting = iter(requests)
    latencies = []

    async def caller(port: int) -> None:
        writer = None
        for request in waiting:
            start = time.perf_counter()
            if writer is None or writer.is_closing():
                reader, writer = await asyncio.open_connection("127.0.0.1", port)
            writer.write(request)
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(LENGTH.search(head)[1]))
            assert head.startswith(b"HTTP/1.1 200"), body
            latencies.append(time.perf_counter() - start)
            if b"connection: close" in head:
                writer.close()
        if writer:
            writer.close()

    async def all_callers() -> None:
        await asyncio.gather(*map(caller, islice(cycle(ports), callers)))

    start, cpu_start = time.perf_counter(), time.process_time()
    uvloop.run(all_callers())
    seconds = time.perf_counter() - start
    median, worst = 1e3 * np.percentile(latencies, [50, 99])
    cores = (time.process_time() - cpu_start) / seconds
    return {
        "requests/s": len(requests) / seconds,
        "median, ms": median,
        "99%, ms": worst,
        "load's cores": cores,
    }


def throughput(
    run_dir: Path, texts: Path, *, requests: int = 6000, rounds: int = 3, callers: int = CALLERS
) -> None:
    """Time the cascade of a text model and its plain model in turns, and give the median round of each."""
    cascade = neuroevo.load(run_dir)
    plain = neuroevo.Cascade(
        cascade.signature, cascade.guard, [], [], cascade.fallback, cascade.fallback_macs
    )
    script = Path(__file__).with_name("plain_server.py")
    sent = requests_for(texts)
    with TemporaryDirectory() as folder, ExitStack() as stack:
        ours = neuroevo.export_bundle(cascade, Path(folder, "cascade"))
        theirs = neuroevo.export_bundle(plain, Path(folder, "plain"))
        commands = {
            "cascade": served(ours),
            "cascade, 2% audit": served(ours, "audit=0.02"),
            "cascade, two workers": served(ours, "workers=2"),
            "cascade, two servers": served(ours),
            "plain": served(theirs),
            "plain, batched": (script, theirs, "onnxruntime"),
        }
        if "bfloat16" in RUNTIMES["openvino"].precisions():
            commands["plain, batched, OpenVINO bfloat16"] = (script, theirs, "openvino")
        ports = {name: [stack.enter_context(running(*command)).port] for name, command in commands.items()}
        # The most that two workers could give on this machine at this time.
        ports["cascade, two servers"] += ports["cascade"]
        results = []
        for number in range(1 + rounds):  # the first warms up
            own = list(islice(cycle(sent), number * requests, (number + 1) * requests))
            counts = {name: requests // (PLAIN_SHARE if "plain" in name else 1) for name in ports}
            results.append(
                pd.DataFrame({name: load(ports[name], own[: counts[name]], callers) for name in ports}).T
            )
    table = pd.concat(results[1:]).groupby(level=0, sort=False).median()
    table["cascade / this"] = table["requests/s"]["cascade"] / table["requests/s"]
    show(f"{callers} callers", table)


def memory(bundle: Path, texts: Path, *, requests: int = 100_000, steps: int = 10) -> None:
    """Show the resident memory of one worker with an audit, as the requests go by."""
    sent = cycle(requests_for(texts))
    table = {}
    with running(*served(bundle, "audit=0.02")) as server:
        for step in range(1, 1 + steps):
            figures = load([server.port], list(islice(sent, requests // steps)))
            status = dict(
                line.split(":", 1) for line in Path(f"/proc/{server.pid}/status").read_text().splitlines()
            )
            sizes = {
                f"{name}, MB": int(status[name].split()[0]) * 1024 / 1e6 for name in ("VmRSS", "RssAnon")
            }
            table[step * requests // steps] = sizes | figures
    show("After so many requests. RssAnon leaves out the mapped files", table)


if __name__ == "__main__":
    main(throughput, memory)
