"""Train, certify and time the rivals against a finished run's fallback, without evolving again.

python benchmarks/rivals.py DATA_DIR RUN_DIR [--only-onnx] [--save FOLDER]

The run must be of a built-in task and fallback; its seed, budget, splits and augmentation are taken over.
If it has no config.yaml, give its seed, and any splits that are not the defaults, with --set.
The figures are those that `rivals=true` would have added to its report. FOLDER gets the run's model and
the certified rivals, for `neuroevo.load(FOLDER, rival="pruned CNN")` or `rival="int8 copy"`.
"""

import json
import sys
import time
from pathlib import Path

from common import configured, parser_for, settings_of_run
from rich.console import Console

import neuroevo
from neuroevo.cascade.answers import ScoredRows
from neuroevo.core.progress import Progress
from neuroevo.data.splitter import Splitter
from neuroevo.measure.latency import measure_latency
from neuroevo.measure.workload import SHORT, Workload
from neuroevo.pipeline.context import Context
from neuroevo.pipeline.fallback import get_fallback
from neuroevo.pipeline.rivals import get_rivals
from neuroevo.report import comparisons, summary
from neuroevo.report.figures import rival_figures, to_time
from neuroevo.runs.sample import SAMPLE, sample_file
from neuroevo.runs.storage import REPORT, model_files


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("run_dir", type=Path)
    parser.add_argument("--only-onnx", action="store_true", help="only the pruned CNN and the int8 copy")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="a new folder for the cascades")
    parser.add_argument("--output", type=Path, help="a JSON file for the figures")
    arguments = parser.parse_args()
    if arguments.save and arguments.save.exists():
        parser.error(f"{arguments.save} exists. Name a new folder.")
    own, overrides = neuroevo.load(arguments.run_dir), settings_of_run(arguments.run_dir)
    task, settings = configured([*overrides, f"data_dir={arguments.data_dir}", "rivals=true", *arguments.set])

    splitter, start = Splitter(task, settings.split), time.process_time()
    splits = splitter.splits(splitter.parts(calibrate=True, test=True)).to(settings.torch_device())
    context = Context(splits, settings, Progress(Console(file=sys.stderr)))
    fallback = get_fallback(context)
    rivals = get_rivals(context, fallback, None, arguments.only_onnx)
    test = ScoredRows.by(fallback.module, splits.test)
    figures = [rival_figures(rival, test) for rival in rivals]
    rows = Workload.of(own.to(splits.test.x.device), splits.test.x)
    effort = SHORT._replace(served=settings.serve.batch_size)
    report = own.report | {"rivals": figures, "latency": measure_latency(own, rows, effort, to_time(rivals))}

    if arguments.save:
        files = model_files(own, {one.name: one.cascade for one in rivals if one.guarantee.certified})
        for name, content in (
            files | {SAMPLE: sample_file(rows), REPORT: json.dumps(report).encode()}
        ).items():
            (arguments.save / name).parent.mkdir(parents=True, exist_ok=True)
            (arguments.save / name).write_bytes(content)
    if arguments.output:
        arguments.output.write_text(json.dumps(figures, indent=1))
    Console().print(summary.rivals_table(report))
    print(*comparisons.rival_lines(report), f"{time.process_time() - start:.0f} CPU seconds", sep="\n")


if __name__ == "__main__":
    main()
