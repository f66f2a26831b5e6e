"""What a bundle holds, what it refuses, and how it meets damage and other machines."""

import json
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import onnx
import pytest
import torch
from bundle_cases import REPORT, assert_same, first_input_cascade, frozen
from PIL import Image
from sklearn.svm import SVC
from torch import nn

import neuroevo
from neuroevo import Cascade, Graph, InputError, Predictor, export_bundle
from neuroevo.bundle.folder import checksum_of
from neuroevo.bundle.models import StoredGraph
from neuroevo.cascade.arithmetic import ArithmeticCheck
from neuroevo.cascade.audit import BudgetWarning
from neuroevo.cascade.combination import Combination
from neuroevo.cascade.group import Member
from neuroevo.cascade.machine_check import ArithmeticWarning, Serves
from neuroevo.cascade.models.families import Neighbours
from neuroevo.cascade.stage import Origin, StageSpec
from neuroevo.cli.main import main
from neuroevo.data.preprocessors import ImageTransform
from neuroevo.data.rows import Rows
from neuroevo.nets.activation_codes import OWN
from neuroevo.runs.export import bundle_contents
from neuroevo.runs.export.bundle_images import in_pillow
from neuroevo.runtimes.functions import Estimator, ScoringFunction
from neuroevo.runtimes.model import exported
from neuroevo.runtimes.onnx.model import OnnxModel
from neuroevo.runtimes.onnx.options import RunOptions
from neuroevo.runtimes.registry import RUNTIMES

HERE = Path(__file__).parent
RUNS = HERE.parent / "runs"
stored = SimpleNamespace(**runpy.run_path(str(RUNS / "format_2" / "stored_models.py")))
X = torch.randn(200, 64, generator=torch.Generator().manual_seed(0))


def sealed_again(folder):
    files = [path for path in Path(folder).iterdir() if path.name != "SHA256SUMS"]
    Path(folder, "SHA256SUMS").write_text("".join(f"{checksum_of(path)}  {path.name}\n" for path in files))


def with_stage(model, fallback=None, shape=(2,)):
    base = first_input_cascade(shape)
    plans = [StageSpec("copy", Combination((0,)), 0.2)]
    return Cascade(base.signature, base.guard, [Member("copy", model)], plans, fallback, 100)


@pytest.fixture(scope="module")
def compressed(tmp_path_factory):
    """A cascade whose stage is its fallback in OpenVINO, and its bundle."""
    if not RUNTIMES["openvino"].is_available():
        pytest.skip("needs OpenVINO")
    torch.manual_seed(0)
    fallback = frozen(nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 2)), X)
    content = exported(fallback, X[:2]).SerializeToString()
    cascade = with_stage(OnnxModel(content, 10, True, options=RunOptions("openvino")), fallback, (64,))
    cascade.arithmetic = ArithmeticCheck.recorded(cascade, Rows(X, X[:, 0], np.arange(200)), fallback(X))
    return cascade, export_bundle(cascade, tmp_path_factory.mktemp("compressed"))


@pytest.mark.filterwarnings("error")
def test_a_stage_runs_in_its_certified_runtime_and_shares_the_fallbacks_weights(compressed):
    cascade, bundle = compressed
    predictor = Predictor(bundle)
    assert_same(predictor.predict(X.numpy()), cascade.predict(X))
    assert predictor.serves == Serves.FAST and set(predictor.predict(X.numpy()).stage) == {0, 1}
    size = sum(weight.nbytes for weight in cascade.fallback.parameters())
    assert 0.9 * size < (bundle / "weights.bin").stat().st_size <= size
    lines = (bundle / "requirements.txt").read_text().splitlines()
    listed = [line.partition("==")[0] for line in lines if not line.startswith("#")]
    assert listed == ["numba", "numpy", "onnx", "onnxruntime", "openvino", "ml-dtypes!=0.7.0"]
    assert "fastapi" in (bundle / "requirements-serve.txt").read_text()


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("share", "precision", "test", "is_left_out"),
    [
        (0.005, "float32", "net", True),
        (0.02, "float32", "harm", False),
        (0.005, "bfloat16", "harm", True),
        (0.005, "bfloat16", "net", False),
    ],
)
def test_the_fallback_serves_a_rare_copy_of_itself(compressed, share, precision, test, is_left_out):
    if precision not in RUNTIMES["openvino"].precisions():
        pytest.skip(f"needs a processor with {precision}")
    whole, fallback = compressed[0].members[0].model, compressed[0].fallback
    torch.manual_seed(0)
    other = OnnxModel(exported(frozen(nn.Linear(64, 2), X), X[:2]).SerializeToString(), 10, True)
    members = [Member("small", other), Member("copy", whole.with_options(RunOptions("openvino", precision)))]
    plans = [
        StageSpec("small", Combination((0,)), 0.2),
        StageSpec("copy", Combination((1,)), 0.2, origin=Origin.ROUNDED),
    ]
    cascade = Cascade(compressed[0].signature, compressed[0].guard, members, plans, fallback, 100)
    cascade.arithmetic = ArithmeticCheck.recorded(cascade, Rows(X, X[:, 0], np.arange(200)), fallback(X))
    guarantee = REPORT["guarantee"] | {"test": test, "validation_shares": [1, share, 0]}
    cascade.report = {"guarantee": guarantee}

    found = Predictor(export_bundle(cascade, "bundle")).predict(X.numpy())
    assert ("openvino" in Path("bundle/requirements.txt").read_text()) != is_left_out
    assert set(found.stage) == {0, 1, 2}
    if is_left_out and precision == "bfloat16":
        np.testing.assert_allclose(found.scores[found.stage > 0], fallback(X)[found.stage > 0], atol=1e-5)
    else:
        assert_same(found, cascade.predict(X))


@pytest.mark.parametrize("origin", [Origin.ROUNDED, Origin.DISTILLED])
def test_a_rare_stage_stays_if_it_has_other_scores_or_is_no_whole_copy(compressed, origin):
    fallback = frozen(nn.Linear(64, 2), X) if origin == Origin.ROUNDED else compressed[0].fallback
    cascade = with_stage(compressed[0].members[0].model, fallback, (64,))
    cascade.stages[0].plan = cascade.stages[0].plan._replace(origin=origin)
    cascade.arithmetic = ArithmeticCheck.recorded(cascade, Rows(X, X[:, 0], np.arange(200)), X[:, :2])
    cascade.report = {"guarantee": REPORT["guarantee"] | {"test": "harm", "validation_shares": [0, 0]}}
    assert (export_bundle(cascade, "bundle") / "model0.onnx").exists()


def test_no_file_holds_a_row_or_a_path_of_this_machine(compressed):
    content = b"".join(path.read_bytes() for path in compressed[1].iterdir())
    assert not any(row[:3].numpy().tobytes() in content for row in X)
    assert str(HERE).encode() not in content and b"site-packages" not in content


@pytest.mark.parametrize(
    ("shifted", "warning", "serves"),
    [
        (["openvino"], ArithmeticWarning, Serves.PORTABLE),
        (["openvino", "onnxruntime"], BudgetWarning, Serves.FALLBACK),
    ],
)
def test_other_arithmetic_is_noticed_and_never_served(compressed, shifted, warning, serves, monkeypatch):
    cascade, bundle = compressed
    on_arrays = StoredGraph.on_arrays

    def otherwise(self, feeds):
        is_shifted = self.runtime in shifted and self._source.name == "model0.onnx"
        return [out + np.float32([0.3, 0]) * is_shifted for out in on_arrays(self, feeds)]

    monkeypatch.setattr(StoredGraph, "on_arrays", otherwise)
    with pytest.warns(warning, match="computes the stages otherwise"):
        predictor = Predictor(bundle)
    found = predictor.predict(X.numpy())
    assert predictor.serves == serves and (found.stage == 0).any() == (serves == Serves.PORTABLE)
    np.testing.assert_allclose(found.scores, cascade.fallback(X), atol=1e-4)


def test_a_missing_runtime_is_named_and_the_portable_form_serves(compressed, monkeypatch):
    def missing():
        raise ImportError

    monkeypatch.setattr("neuroevo.runtimes.openvino.session.openvino", missing)
    with pytest.warns(ArithmeticWarning, match="certified in openvino"):
        assert_same(Predictor(compressed[1]).predict(X.numpy()), compressed[0].predict(X))


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_stage_whose_precision_needs_pytorch_is_reported_as_portable(compressed, monkeypatch):
    monkeypatch.setattr(bundle_contents, "OnnxModel", type("Other", (), {}))
    predictor = Predictor(export_bundle(compressed[0], "bundle"))
    assert predictor.serves == Serves.PORTABLE
    assert "openvino" not in Path("bundle/requirements.txt").read_text()
    assert_same(predictor.predict(X.numpy()), compressed[0].predict(X))


def test_a_run_of_an_earlier_release_gets_a_fingerprint():
    cascade, x = (
        neuroevo.load(RUNS / "format_2" / "compressed", fallback=stored.small_cnn()),
        stored.images(40, 1),
    )
    assert cascade.arithmetic is None
    assert_same(Predictor(export_bundle(cascade, "bundle")).predict(x.numpy()), cascade.predict(x))
    assert "fingerprint.portable" in np.load("bundle/arrays.npz")


def test_a_bundle_of_format_1_answers_as_it_did():
    """Never write these files again."""
    found = Predictor(HERE / "format_1", audit=1).predict(["good good", "bad", "good bad bad " * 3])
    assert (found.label.tolist(), found.stage.tolist()) == ([1, 0, 0], [0, 0, 1])


@pytest.mark.parametrize(
    "name", ["weights.bin", "model0.onnx", "arrays.npz", "bundle.json", "certificate.json"]
)
@pytest.mark.parametrize("is_removed", [False, True])
def test_damage_is_refused(compressed, name, is_removed):
    path = Path(shutil.copytree(compressed[1], "copy"), name)
    content = bytearray(path.read_bytes())
    content[-2] ^= 1
    path.unlink() if is_removed else path.write_bytes(content)
    with pytest.raises(InputError, match=r"damaged|has no bundle\.json"):
        Predictor("copy")


def test_a_graph_may_read_no_other_file_and_the_kernel_gets_no_wrong_size(compressed):
    shutil.copytree(compressed[1], "graph")
    model = onnx.load("graph/fallback.onnx", load_external_data=False)
    next(tensor for tensor in model.graph.initializer if tensor.external_data).external_data[
        0
    ].value = "other"
    Path("graph/fallback.onnx").write_bytes(model.SerializeToString())
    shutil.copytree(compressed[1], "sizes")
    structure = json.loads(Path("sizes/bundle.json").read_text())
    structure["routing"]["last"] = 9
    Path("sizes/bundle.json").write_text(json.dumps(structure))
    for folder, cause in [("graph", "weights in another file"), ("sizes", "do not fit together")]:
        sealed_again(folder)
        with pytest.raises(InputError, match=cause):
            Predictor(folder)


def test_other_folders_are_named_for_what_they_are():
    Path("later").mkdir()
    Path("later/bundle.json").write_text('{"format": 2}')
    for folder, cause in [
        ("later", "Upgrade"),
        ("absent", "is missing"),
        (RUNS / "format_2" / "digits", "of a run"),
    ]:
        with pytest.raises(InputError, match=cause):
            Predictor(folder)


class Untraceable(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class TracedWrongly(nn.Module):
    def forward(self, x):
        return -x if torch.compiler.is_exporting() else x + 0


def unbundled(name):
    x = X[:, :2]
    if name == "function":
        return first_input_cascade(fallback=frozen(ScoringFunction(lambda rows: np.asarray(rows) + 0), x))
    if name == "support vectors":
        estimator = Estimator(SVC().fit(x, np.arange(200) % 3), "decision_function")
        return first_input_cascade(fallback=frozen(estimator, x))
    if name == "neighbours":
        return with_stage(Neighbours(centre=x[0], scale=x[0].abs(), rows=x, votes=x.abs()))
    if name == "activation":
        neuroevo.add_activation("doubled", lambda z: 2 * z)
        return with_stage(Graph.from_edges(2, 2, [0, 4], [4, 2], [1.0, 1.0], "doubled"))
    return first_input_cascade(fallback=frozen(globals()[name](), x))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("function", "the fallback.*function of arrays.*stages_only=true"),
        ("Untraceable", "the fallback.*cannot be traced"),
        ("TracedWrongly", "the fallback.*other scores"),
        ("support vectors", r"the fallback \(SVC\).*training rows"),
        ("neighbours", "'copy'.*training rows"),
        ("activation", "copy.*not doubled"),
    ],
)
def test_what_cannot_go_in_is_refused_by_name_and_nothing_is_written(name, cause):
    with patch.dict(OWN, clear=True):
        cascade = unbundled(name)
        with pytest.raises(InputError, match=cause):
            export_bundle(cascade, "bundle")
    assert not Path("bundle").exists()
    if name == "function":
        predictor = Predictor(export_bundle(cascade, "bundle", stages_only=True))
        assert predictor.predict([[1, 0], [0, 0]]).label.tolist() == [0, -1]


def test_the_command_replaces_only_an_earlier_bundles_own_files(text_bundle, capsys):
    command = ["export", f"run_dir={RUNS / 'format_2' / 'digits'}", "format=bundle"]
    shutil.copytree(text_bundle, "bundle")
    Path("bundle/Dockerfile").write_text("mine")
    serving = Predictor("bundle")
    assert main([*command, "output=bundle", "stages_only=true"]) == 0
    assert Path("bundle/Dockerfile").read_text() == "mine" and not Path("bundle/tokenizer.json").exists()
    assert serving.predict(["good bad bad " * 3]).label == 0
    predictor = Predictor("bundle")
    assert len(predictor.classes) == 10 and predictor.certificate["guarantee"]["certified"]

    Path("notes").mkdir()
    Path("notes/a.txt").touch()
    for arguments, cause in [
        ([*command, "output=notes"], "is not a bundle"),
        ([*command, "output=notes/a.txt"], "is a file"),
        (
            [command[0], f"run_dir={RUNS / 'format_2' / 'compressed'}", command[2], "output=new"],
            "stages_only",
        ),
        ([*command[:2], "output=new"], "add format=bundle"),
        ([*command[:2], "output=new", "format=zip"], "format must be one of"),
        (
            ["export", f"run_dir={RUNS / 'format_2' / 'policy'}", "format=bundle", "output=new"],
            "cannot hold a policy",
        ),
    ]:
        assert main(arguments) == 2 and cause in capsys.readouterr().err
    assert not Path("new").exists()


def timm_transform(crop_mode):
    pytest.importorskip("timm")
    config = {"input_size": [3, 32, 32], "interpolation": "bicubic", "crop_pct": 0.9, "crop_mode": crop_mode}
    return ImageTransform("timm", config | {"mean": [0.5, 0.4, 0.3], "std": [0.2, 0.3, 0.4]})


def transformers_transform(name, **settings):
    processor = getattr(pytest.importorskip("transformers"), name)(**settings)
    return ImageTransform(
        "transformers", {"class": name, "settings": processor.to_json_string(), "input_size": [3]}
    )


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (lambda: timm_transform("center"), 0),
        (lambda: timm_transform("squash"), 0),
        (lambda: transformers_transform("ViTImageProcessor"), 0.02),
        (lambda: transformers_transform("ConvNextImageProcessor", size={"shortest_edge": 64}), 0.02),
        (lambda: transformers_transform("BitImageProcessor"), 0.04),
    ],
)
def test_an_image_transform_is_rewritten_for_pillow(make, limit):
    transform = make()
    rewritten = ImageTransform.from_json(json.loads(json.dumps(in_pillow(transform).to_json())))
    for size in [(50, 71), (203, 50), (20, 20)]:
        image = Image.fromarray(np.random.default_rng(1).integers(0, 256, (*size, 4), np.uint8))
        np.testing.assert_allclose(rewritten.prepared(image), transform.prepared(image), rtol=0, atol=limit)


@pytest.mark.parametrize("name", ["DeiT", "Beit", "Siglip"])
def test_a_bicubic_processor_is_rewritten_too(name):
    transform = transformers_transform(f"{name}ImageProcessor")
    image = Image.radial_gradient("L").resize((150, 90))
    np.testing.assert_allclose(in_pillow(transform).prepared(image), transform.prepared(image), atol=0.02)


def test_an_unusual_transform_and_an_image_that_would_grow_huge_are_refused():
    with pytest.raises(InputError, match="crop_mode=border"):
        in_pillow(timm_transform("border"))
    with pytest.raises(InputError, match="too narrow"):
        in_pillow(timm_transform("center")).prepared(Image.new("RGB", (1, 65_535)))
