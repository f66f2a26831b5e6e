"""Serves bundles from a new environment that has only their requirements, and so no PyTorch.

Usage: python without_torch.py WHEEL

The bundles read texts, a table, images and arrays, and the last has an int8 stage. Python and HTTP must both
give the labels and the stages that the cascades give here.
"""

import base64
import json
import re
import runpy
import subprocess
import sys
from http.client import HTTPConnection
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import neuroevo

TESTS = Path(__file__).resolve().parents[1] / "tests"


def export(folder: Path) -> None:
    """Write the bundles, each with a file of inputs and of the answers that are expected."""
    from PIL import Image

    cases = runpy.run_path(str(TESTS / "bundle" / "bundle_cases.py"))
    stored = runpy.run_path(str(TESTS / "runs" / "format_2" / "stored_models.py"))
    runs = TESTS / "runs" / "format_2"
    texts, frame, x = ["good good", "bad", "good bad"], stored["table"](20, 1), stored["images"](20, 1)
    Image.new("RGB", (9, 6), "red").save(image := folder / "red.png")
    encoded_image = base64.b64encode(image.read_bytes()).decode()
    records = json.loads(frame.to_json(orient="records"))
    bundles = {  # the cascade, and its inputs for itself, for a predictor and for the server
        "text": (cases["text_cascade"](), texts, texts, texts),
        "table": (neuroevo.load(runs / "table"), frame, records, records),
        "images": (
            cases["first_input_cascade"]((3, 4, 5), plain_images=True),
            [image],
            [str(image)],
            [encoded_image],
        ),
        "arrays": (neuroevo.load(runs / "compressed", stored["small_cnn"]()), x, x.tolist(), x.tolist()),
    }
    for name, (cascade, inputs, passed, sent) in bundles.items():
        found = cascade.predict(inputs if name == "arrays" else cascade.encode(inputs))
        case = {"passed": passed, "sent": sent, "label": found.label.tolist(), "stage": found.stage.tolist()}
        (neuroevo.export_bundle(cascade, folder / name) / "case.json").write_text(json.dumps(case))


def check(bundle: Path, over_http: bool) -> None:
    """Serve one bundle. This runs in the new environment."""
    assert find_spec("torch") is None and neuroevo.__file__.startswith(sys.prefix)
    case = json.loads((bundle / "case.json").read_text())
    if not over_http:
        found = neuroevo.Predictor(bundle).predict(case["passed"])
        assert (found.label.tolist(), found.stage.tolist()) == (case["label"], case["stage"])
        return
    command = [Path(sys.executable).with_name("neuroevo"), "serve", f"bundle={bundle}", "port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            connection = HTTPConnection("127.0.0.1", int(re.search(r":(\d+),", server.stdout.readline())[1]))
            connection.request("POST", "/predict", json.dumps({"inputs": case["sent"]}))
            answers = json.load(connection.getresponse())
        finally:
            server.terminate()
    assert server.returncode == 0
    assert all([answer[key] for answer in answers] == case[key] for key in ("label", "stage"))


def main(wheel: str) -> None:
    with TemporaryDirectory() as name:
        folder = Path(name)
        export(folder)
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
        python = folder / "venv" / "bin" / "python"
        install = [python, "-m", "pip", "install", "--quiet", "--no-warn-conflicts"]
        subprocess.run([*install, "--no-deps", wheel], check=True)
        for requirements, way in (("requirements.txt", "python"), ("requirements-serve.txt", "http")):
            for bundle in (folder / name for name in ("arrays", "text", "images", "table")):
                subprocess.run([*install, "-r", bundle / requirements], check=True)
                subprocess.run([python, "-I", __file__, bundle, way], check=True)
                print(f"The bundle of {bundle.name} answers through {way}, without PyTorch.")


if __name__ == "__main__":
    if len(sys.argv) == 2:
        main(sys.argv[1])
    else:
        check(Path(sys.argv[1]), over_http=sys.argv[2] == "http")
