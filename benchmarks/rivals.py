"""Train and certify the rivals against a finished run's fallback, without evolving again.

python benchmarks/rivals.py DATA_DIR RUN_DIR

The run must be of a built-in task and fallback; its seed, budget, splits and augmentation are taken over.
The figures are those that `rivals=true` would have added to its report.
"""

import json
import sys
import time
from pathlib import Path

from common import configured, parser_for, settings_of_run
from rich.console import Console

from neuroevo.cascade.assemble import ScoredRows
from neuroevo.core.progress import Progress
from neuroevo.data.splits import Splitter
from neuroevo.pipeline.context import Context
from neuroevo.pipeline.fallback import get_fallback
from neuroevo.pipeline.rivals import get_rivals
from neuroevo.report import summary, verdict
from neuroevo.report.figures import rival_figures


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("run_dir", type=Path)
    parser.add_argument("--output", type=Path, help="a JSON file for the figures")
    arguments = parser.parse_args()
    report = json.loads((arguments.run_dir / "report.json").read_bytes())
    overrides = settings_of_run(arguments.run_dir)
    task, settings = configured([*overrides, f"data_dir={arguments.data_dir}", "rivals=true", *arguments.set])

    splitter, start = Splitter(task, settings.split), time.process_time()
    splits = splitter.splits(splitter.parts(calibrate=True, test=True)).to(settings.torch_device())
    context = Context(splits, settings, Progress(Console(file=sys.stderr)))
    fallback = get_fallback(context)
    rivals, test = get_rivals(context, fallback, None), ScoredRows.by(fallback.module, splits.test)
    rows = [rival_figures(rival, test) for rival in rivals]

    Console().print(summary.rivals_table(report | {"rivals": rows}))
    print(verdict.rivals_line(report | {"rivals": rows}))
    print(f"{time.process_time() - start:.0f} CPU seconds")
    if arguments.output:
        arguments.output.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
