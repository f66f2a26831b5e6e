import json

import numpy as np
import onnxruntime
import torch

from neuroevo import Cascade, Graph
from neuroevo.cascade.combination import Combination
from neuroevo.cascade.group import Member
from neuroevo.cascade.guard import Guard
from neuroevo.cascade.signature import Signature
from neuroevo.cascade.stage import StageSpec
from neuroevo.runs.export.onnx_model import to_onnx


def test_onnx_gives_topk_no_empty_batch(tmp_path):
    """That kills the process in some releases of onnxruntime, so the profile tells on any release."""
    signature = Signature(shape=(2,), classes=("a", "b"), n_outputs=2, pooling=None)
    pool = [Member("net", Graph.from_edges(2, 2, [0], [2], [1.0]))]
    cascade = Cascade(
        signature, Guard.around(torch.eye(2)), pool, [StageSpec("net", Combination((0,)), 2.0)], None
    )
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = onnxruntime.InferenceSession(to_onnx(cascade).SerializeToString(), options)
    for rows in (0, 3):
        assert session.run(["scores"], {"x": np.ones((rows, 2), np.float32)})[0].shape == (rows, 2)
    session.end_profiling()
    calls = [event["args"] for event in json.loads(next(tmp_path.iterdir()).read_text())]
    shapes = [call["input_type_shape"][0] for call in calls if call.get("op_name") == "TopK"]
    assert shapes == [{"float": [3, 2]}]
