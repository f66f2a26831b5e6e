"""A finished run's cascade beside its fallback alone, in PyTorch and in onnxruntime.

python benchmarks/latency.py RUN_DIR --threads 1

Both use the method of `neuroevo measure`, on the run's saved sample. The fallback alone is PyTorch's fastest
eager form, or its own ONNX export with all of onnxruntime's optimisations.
"""

import argparse
from pathlib import Path

import torch
from rich.console import Console

import neuroevo
from neuroevo.backends.onnx_modules import exported_module
from neuroevo.measure.forms import Form
from neuroevo.measure.latency import compare, measure_latency
from neuroevo.measure.workload import SHORT, THOROUGH, Workload
from neuroevo.report.summary import latency_table
from neuroevo.runs.export.onnx_model import to_onnx
from neuroevo.runs.sample import read_sample
from neuroevo.runtimes.onnx.sessions import imported

onnxruntime = imported("onnxruntime")


def session_of(model, threads: int) -> Form:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # An idle session's spinning threads would take cores from the other arm.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return Form(lambda x: session.run(None, {name: x.numpy()}))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run_dir", type=Path)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--short", action="store_true", help="as briefly as a run does")
    parser.add_argument("--trust-code", action="store_true", help="build the run's custom fallback")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    cascade, console = neuroevo.load(arguments.run_dir, trust_code=arguments.trust_code), Console()
    if cascade.fallback is None:
        parser.error("the run has no fallback to compare with")
    rows = Workload.of(cascade, read_sample(arguments.run_dir, cascade.signature))
    share, effort = rows.deferred_share(cascade), SHORT if arguments.short else THOROUGH

    print(f"{len(rows.x):,} rows, {share:.2%} deferred, {arguments.threads} thread(s).\n\nPyTorch")
    console.print(latency_table(measure_latency(cascade, rows, effort)))
    whole = session_of(to_onnx(cascade), arguments.threads)
    alone = session_of(exported_module(cascade.fallback, rows.x[:2]), arguments.threads)
    print("onnxruntime")
    console.print(latency_table(compare(whole, {"onnx": alone}, rows, share, effort)))


if __name__ == "__main__":
    main()
