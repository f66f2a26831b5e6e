"""Measure the memory that a run's ONNX export takes in onnxruntime, beside that of its fallback alone.

Each file is loaded with the default session options, in a new process that does not import PyTorch, and
answers one synthetic row. The time covers loading and that answer. The memory is that of the whole process,
so it includes Python and onnxruntime. The script needs Linux.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import torch
from common import main, show

import neuroevo
from neuroevo.backends.onnx_modules import SEPARATOR, exported_module
from neuroevo.core.batches import tensors_of
from neuroevo.runs.export.onnx_inputs import example_for
from neuroevo.runs.export.onnx_model import to_onnx

FIRST_ANSWER = """
import json, os, pathlib, sys, time
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import numpy, onnxruntime

row = list(numpy.load(sys.argv[2]).values())
start = time.perf_counter()
session = onnxruntime.InferenceSession(sys.argv[1])
session.run(None, {declared.name: x for declared, x in zip(session.get_inputs(), row)})
seconds = time.perf_counter() - start
status = dict(line.split(":", 1) for line in pathlib.Path("/proc/self/status").read_text().splitlines())
resident, peak = (int(status[key].split()[0]) * 1024 / 1e6 for key in ("VmRSS", "VmHWM"))
print(json.dumps({"resident MB": resident, "peak MB": peak, "first answer s": seconds}))
"""


def one_row(model: onnx.ModelProto, example: dict[str, torch.Tensor]) -> list[np.ndarray]:
    """Return the first row of `example` as the inputs of `model`. In a ranking, it is the only document."""
    arrays = []
    for declared in model.graph.input:
        kind = declared.type.tensor_type
        row = example[declared.name.removeprefix(f"fallback{SEPARATOR}")][:1].numpy()
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        arrays.append(np.array(row, dtype, ndmin=len(kind.shape.dim)))
    return arrays


def measured(model: onnx.ModelProto, example: dict[str, torch.Tensor], rounds: int) -> pd.Series:
    """Return the size of the model's file, and the medians over `rounds` new processes."""
    with tempfile.TemporaryDirectory() as folder:
        model_file, row_file = Path(folder, "model.onnx"), Path(folder, "row.npz")
        onnx.save(model, model_file)
        np.savez(row_file, *one_row(model, example))
        command = [sys.executable, "-c", FIRST_ANSWER, model_file, row_file]
        results = pd.DataFrame([json.loads(subprocess.check_output(command)) for _ in range(rounds)])
        return pd.Series({"file MB": model_file.stat().st_size / 1e6, **results.median()})


def onnx_memory(run_dirs: Sequence[Path], *, rounds: int = 3, trust_code: bool = False) -> None:
    for run_dir in run_dirs:
        cascade = neuroevo.load(run_dir, trust_code=trust_code)
        if cascade.fallback is None:
            sys.exit(f"{run_dir} has no fallback to compare with.")
        example = example_for(cascade.signature, torch.device("cpu"))
        fallback = exported_module(cascade.fallback, example, layout=cascade.signature.layout)
        plain = measured(fallback, tensors_of(example), rounds)
        export = measured(to_onnx(cascade), tensors_of(example), rounds)
        show(str(run_dir), {"export": export, "plain model": plain, "export / plain": export / plain})


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(onnx_memory)
