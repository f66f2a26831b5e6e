"""Time a short run alone, and then beside one busy program for each core. Start it on a quiet machine.

The run is started from Python after torch is imported, when OpenMP has already read its settings. Its rival
has OpenMP's own default of spinning, and is stopped at the limit. The exit status is 1 if the busy run takes
over three times the quiet one, or gives another model.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

RUN = "import sys, torch; from neuroevo.cli.main import main; sys.exit(main(sys.argv[1:]))"
SHORT = ["search.generations=6", "search.restarts=1", "fallback.epochs=15"]
SPINNING = {"GOMP_SPINCOUNT": "300000"}


def timed(overrides, variables, limit=None):
    """Seconds and the model; no model if it passed the limit."""
    own = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "GOMP_"))}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", RUN, "run", "device=cpu", *overrides, f"run_dir={folder}"]
        start = time.perf_counter()
        try:
            subprocess.run(command, env=own | variables, timeout=limit, check=True, capture_output=True)
        except subprocess.TimeoutExpired:
            return limit, None
        return time.perf_counter() - start, Path(folder, "model.safetensors").read_bytes()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", default=SHORT, help="the run's; seed=0 gives the whole demo")
    parser.add_argument("--programs", type=int, default=os.cpu_count())
    parser.add_argument("--limit", type=float, default=45, help="seconds for the spinning run")
    arguments = parser.parse_args()
    quiet, model = timed(arguments.overrides, {})
    print(f"Alone: {quiet:.1f} s; always spinning: {timed(arguments.overrides, SPINNING)[0]:.1f} s.")
    with ExitStack() as stack:
        for _ in range(arguments.programs):
            program = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(program.kill)
        busy, again = timed(arguments.overrides, {})
        spinning, ended = timed(arguments.overrides, SPINNING, arguments.limit)
    print(
        f"Beside {arguments.programs} busy programs: {busy:.1f} s, which is {busy / quiet:.1f} times that; "
        f"always spinning: {'' if ended else 'over '}{spinning:.1f} s. "
        f"The model is {'the same' if again == model else 'another'}."
    )
    sys.exit(int(busy > 3 * quiet or again != model))


if __name__ == "__main__":
    main()
