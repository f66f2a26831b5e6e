"""Serves a bundle without stages as an expert would, for server.py: python plain_server.py BUNDLE RUNTIME.

`neuroevo serve` calls a fallback once for each request. Here the requests share its calls, in groups of like
length, which is faster although an answer may then depend on its neighbours.
"""

import sys
from pathlib import Path

from neuroevo.bundle.models import StoredFallback
from neuroevo.server import launch
from neuroevo.server.settings import ServerSettings

OPTIONS = {"onnxruntime": None, "openvino": {"runtime": "openvino", "precision": "bfloat16"}}
PADDING = ("attention_mask", 0, (), 16)  # as the fits of DistilBERT find it for their own copies


def serve_plainly(bundle: str, runtime: str) -> None:
    usual = launch.predictor_for

    def batching(settings: ServerSettings) -> object:
        predictor = usual(settings)
        model = StoredFallback(Path(bundle, "fallback.onnx"), padding=PADDING, options=OPTIONS[runtime])
        model.shares_calls = True
        predictor._router.fallback = model
        return predictor

    launch.predictor_for = batching
    launch.serve(ServerSettings(bundle=bundle, port=0, threads=1))


if __name__ == "__main__":
    serve_plainly(*sys.argv[1:])
