"""The cost of deploying a run as a bundle: its installed size, its first answer, its memory and its speed.

Each figure is for one thread. MB are millions of bytes. Memory is the resident set, with mapped files.
"""

import json
import subprocess
import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
import torch
from common import main, seconds_per_batch, show, take_turns

import neuroevo
from neuroevo.core.batches import as_array, mapped, take
from neuroevo.data.log import collated
from neuroevo.runs.sample import SAMPLE, read_sample

ROOT = Path(__file__).parents[1]
ROUNDS = 6
STARTS = 3
# The long text fails the range check, so the fallback answers it.
SERVING = """
import json, sys, neuroevo
def size(key="VmHWM"):
    return int(next(line for line in open("/proc/self/status") if key in line).split()[1]) * 1024 / 1e6
texts = open(sys.argv[2], encoding="utf-8").read().splitlines()[:6400]
served = neuroevo.Predictor(sys.argv[1], threads=1)
print(served.predict(texts[:1]).label, flush=True)
figures = {"memory at first answer, MB": size()}
for start in range(0, len(texts), 32):
    served.predict(texts[start : start + 32])
figures |= {"peak after 6,400 texts, MB": size(), "not mapped, MB": size("RssAnon")}
assert served.predict([" ".join(texts[:100])]).stage == len(served.stages)
print(json.dumps(figures | {"peak after 512 tokens, MB": size()}))
"""


def megabytes_in(folder: Path) -> float:
    return sum(path.lstat().st_blocks * 512 for path in folder.rglob("*")) / 1e6


def started(python: Path, bundle: Path, texts: Path) -> dict[str, float]:
    """Return the figures of one new process. Its clock starts before Python does."""
    start = time.perf_counter()
    with subprocess.Popen([python, "-I", "-c", SERVING, bundle, texts], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        seconds = time.perf_counter() - start
        return {"first answer, s": seconds, **json.loads(process.stdout.read())}


def install(run_dir: Path, texts: Path) -> None:
    """Build a new environment from the requirements of a text model's bundle, and serve from it."""
    with TemporaryDirectory() as name:
        bundle = neuroevo.export_bundle(neuroevo.load(run_dir), Path(name, "bundle"))
        environment = Path(name, "venv")
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        python = environment / "bin" / "python"
        pip = [python, "-m", "pip", "install", "--quiet"]
        subprocess.run(
            [sys.executable, "-m", "build", "--outdir", name, ROOT], check=True, capture_output=True
        )
        subprocess.run([*pip, "-r", bundle / "requirements.txt"], check=True)
        subprocess.run([*pip, "--no-deps", *Path(name).glob("*.whl")], check=True)
        sizes = {"bundle": megabytes_in(bundle), "installed": megabytes_in(environment)}
        first = started(python, bundle, texts)
        later = pd.DataFrame([started(python, bundle, texts) for _ in range(STARTS)]).median()
        subprocess.run([*pip, "-r", bundle / "requirements-serve.txt"], check=True)
        show("Size", {"MB": sizes | {"with the server": megabytes_in(environment)}}, decimals=0)
        show("A new process", {"the first, which compiles": first, f"median of {STARTS} more": dict(later)})


def speed(
    run_dirs: Sequence[Path],
    *,
    texts: Path | None = None,
    rows: int = 512,
    batch_sizes: Sequence[int] = (1, 32),
) -> None:
    """Time `Predictor.predict` beside `Cascade.predict`, in turns. The best round of each counts.

    A model of text gets the lines of `--texts`, and both sides tokenise. Others get their run's saved rows,
    so fit them with `keep_rows=true`.
    """
    torch.set_num_threads(1)
    table = {}
    for run_dir in run_dirs:
        cascade = neuroevo.load(run_dir, trust_code=True)
        with TemporaryDirectory() as folder:
            served = neuroevo.Predictor(neuroevo.export_bundle(cascade, folder), threads=1)
            for size in batch_sizes:
                arms = _arms(cascade, served, run_dir, texts, rows, size)
                seconds = take_turns(arms, lambda measure: measure(), ROUNDS).min()
                ratio = {"x Cascade": seconds["Cascade"] / seconds["Predictor"]}
                table[f"{run_dir.name}, batch {size}"] = dict(1e6 * seconds / size) | ratio
    show("Microseconds for a row", table)


def _arms(
    cascade: Any, served: Any, run_dir: Path, texts: Path | None, rows: int, size: int
) -> dict[str, Any]:
    if served.reader.reads == "text":
        if texts is None:
            sys.exit(f"{run_dir} reads texts. Name a file of them in --texts.")
        lines = texts.read_text("utf-8").splitlines()[:rows]
        ours = theirs = [lines[start : start + size] for start in range(0, rows, size)]
        encode = cascade.encode
    else:
        if not (run_dir / SAMPLE).exists():
            sys.exit(f"{run_dir} keeps no rows to time. Fit it with keep_rows=true.")
        x = collated(read_sample(run_dir, cascade.signature)[:rows])
        theirs = [take(x, torch.arange(start, start + size) % len(x)) for start in range(0, rows, size)]
        ours = [mapped(batch, as_array) for batch in theirs]
        encode = lambda batch: batch  # noqa: E731
    field = served.field
    return {
        "Cascade": partial(
            seconds_per_batch, lambda x: getattr(cascade.predict(encode(x)), field), theirs, True
        ),
        "Predictor": partial(seconds_per_batch, lambda x: getattr(served.predict(x), field), ours, True),
    }


if __name__ == "__main__":
    main(install, speed)
