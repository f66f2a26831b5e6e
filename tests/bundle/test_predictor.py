"""A predictor answers as its cascade does, from each form of input."""

import io
import json
import pickle
import runpy
import subprocess
import sys
import tracemalloc
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from bundle_cases import assert_independent, assert_same, first_input_cascade, text_cascade
from PIL import Image
from torch import nn

import neuroevo
from neuroevo import Cascade, Graph, InputError, Predictor
from neuroevo.bundle.predictor import RequestPredictor
from neuroevo.cascade.audit import BudgetWarning
from neuroevo.cascade.combination import Combination
from neuroevo.cascade.group import Member
from neuroevo.cascade.guard import Guard
from neuroevo.cascade.models.dense import DenseNetwork
from neuroevo.cascade.signature import Signature
from neuroevo.cascade.stage import StageSpec
from neuroevo.data.pooling import Pooling
from neuroevo.gp.formula import call, constant, variable

RUNS = Path(__file__).parents[1] / "runs"
stored = SimpleNamespace(**runpy.run_path(str(RUNS / "format_2" / "stored_models.py")))
TEXTS = ["good good", "bad", "good bad", "good " * 9, "film", ""]


def served(cascade, **options):
    return Predictor(neuroevo.export_bundle(cascade, "bundle", **options))


def test_texts_get_the_cascades_answers(text_bundle):
    cascade, predictor = text_cascade(), Predictor(text_bundle)
    found = predictor.predict(TEXTS)
    assert_same(found, cascade.predict(cascade.encode(TEXTS)))
    assert found.stage.tolist() == [0, 0, 1, 1, 0, 1]
    assert [predictor.classes[label] for label in found.label[:2]] == ["positive", "negative"]
    for form in (
        pd.Series(TEXTS),
        pd.DataFrame({"text": TEXTS}),
        predictor.encode(TEXTS),
        cascade.encode(TEXTS),
    ):
        assert predictor.predict(form).label.tolist() == found.label.tolist()
    assert predictor.predict("bad").label.tolist() == [0]
    assert pickle.loads(pickle.dumps(found)).stage.tolist() == found.stage.tolist()


def test_serving_imports_no_torch_and_no_other_heavy_library(text_bundle):
    code = """
import sys, neuroevo
predictor = neuroevo.Predictor(sys.argv[1], audit=1)
assert predictor.predict(["good", "good bad"]).stage.tolist() == [0, 1]
import neuroevo.cli.main, neuroevo.cli.serve, neuroevo.server.launch, neuroevo.server.app
import neuroevo.runtimes.encoder.session, neuroevo.runtimes.onnx.vnni, neuroevo.data.image_recipe
import neuroevo.data.tables.encoding
print(*sys.modules)
"""
    loaded = set(subprocess.check_output([sys.executable, "-c", code, text_bundle], text=True).split())
    assert not loaded & {
        "torch",
        "transformers",
        "sklearn",
        "hydra",
        "rich",
        "filelock",
        "safetensors",
        "openvino",
    }


def test_requests_do_not_share_a_fallback_that_reads_its_padding(text_bundle):
    predictor = RequestPredictor(text_bundle)
    assert predictor.predict(["good bad"]).scores[0, 0] != predictor.predict(TEXTS[2:4]).scores[0, 0]
    assert_independent(predictor, [TEXTS[2:3], TEXTS[3:4], TEXTS[:2], TEXTS])


def test_a_request_that_the_fallback_cannot_read_fails_alone(text_bundle):
    predictor = RequestPredictor(text_bundle)
    with pytest.raises(InputError, match=r"cannot read these inputs: .*out of data bounds"):
        predictor.predict(["beyond"])
    good, bad = predictor.predict_each([predictor.encode([text]) for text in ("good bad", "beyond")])
    assert good.answered.all() and isinstance(bad, InputError)


def test_the_audit_counts_as_the_cascades_does_and_then_stops_the_stages(text_bundle):
    cascade, predictor = text_cascade().audit(0.5, seed=3), Predictor(text_bundle).audit(0.5, seed=3)
    texts = ["good", "bad", "good bad"] * 60 + ["film"] * 3
    cascade.predict(cascade.encode(texts))
    predictor.predict(texts)
    ours, theirs = (own.auditor.counters() | {"audit_seconds": 0} for own in (predictor, cascade))
    assert ours == theirs and ours["disagreements"] > 0 and ours["state"] == "watching"
    with pytest.warns(BudgetWarning, match="fallback now answers"):
        for count in range(1, 7):
            predictor.predict(["film " * count] * 4)
    found = predictor.predict(["film", "good"])
    assert found.stage.tolist() == found.label.tolist() == [1, 1]
    predictor.auditor.reset()
    assert predictor.predict(["good"]).stage == 0


def random_net(rng, n_inputs, n_outputs):
    source, target = np.nonzero(rng.random((n_inputs, n_outputs)) < 0.7)
    return Graph.from_edges(n_inputs, n_outputs, source, n_inputs + target, rng.normal(size=len(source)))


def test_nets_blends_and_a_dense_model_of_pooled_images():
    rng, shape = np.random.default_rng(0), (2, 7, 9)
    signature = Signature(shape=shape, classes=tuple("abc"), n_outputs=4, pooling=Pooling("max", 3, 4))
    torch.manual_seed(0)
    pool = [Member(f"net{number}", random_net(rng, 24, 4)) for number in range(2)]
    pool.append(Member("mlp", DenseNetwork.built_in("mlp", signature.pooled_shape, 3).requires_grad_(False)))
    blend = call("add", call("mul", constant(30), variable(0)), variable(1))
    plans = [
        StageSpec("net", Combination((0,)), 2.0, min_margin=0.01),
        StageSpec("blend", Combination((2, 0), blend), 3.0),
        StageSpec("late net", Combination((1,)), 4.0),
    ]
    fallback = nn.Sequential(nn.Flatten(), nn.Linear(126, 3)).requires_grad_(False)
    x = torch.tensor(rng.normal(size=(300, *shape))).float()
    cascade = Cascade(signature, Guard.around(x), pool, plans, fallback, 1000)
    x[:2, 0, 0, 0] = torch.tensor([1e3, torch.nan])
    predictor = served(cascade)
    for rows in (x, x[5:6], x[:0], x.double(), x[::2]):
        assert_same(predictor.predict(rows.numpy()), cascade.predict(rows))
    assert set(predictor.predict(x[2:].tolist()).stage) == {0, 1, 2, 3}
    assert_independent(RequestPredictor("bundle"), [x[start : start + 3].numpy() for start in range(20)])


def test_a_table_comes_as_a_frame_or_as_dicts():
    cascade, frame = neuroevo.load(RUNS / "format_2" / "table"), stored.table(40, 1)
    predictor, expected = served(cascade), cascade.predict(cascade.encode(frame))
    records = json.loads(frame.to_json(orient="records"))
    for form in (frame, frame.iloc[:, ::-1], records, frame.to_dict("list"), cascade.encode(frame).numpy()):
        assert_same(predictor.predict(form), expected)
    assert [predictor.predict(row).label[0] for row in records] == expected.label.tolist()
    for rows, cause in [
        ([{"age": 1, "pay": 2}], "city"),
        ([records[1], {"age": 1, "pay": 2, "y": "no"}], "Only some rows have the column 'city'"),
        ([records[1] | {"pay": [1]}], "'pay' must hold a single value"),
        ([records[1] | {"pay": "much"}], "pay"),
        ("customers.csv", "DataFrame, or dicts"),
    ]:
        with pytest.raises(InputError, match=cause):
            predictor.predict(rows)
    assert "pandas==" in Path("bundle/requirements.txt").read_text()


def test_images_come_as_paths_bytes_or_pil_images():
    cascade = first_input_cascade((3, 4, 5), plain_images=True)
    images = [Image.new("RGB", (9, 6), (red, 0, 0)) for red in (255, 60)]
    paths = ["bright.png", Path("dark.png")]
    for image, path in zip(images, paths, strict=True):
        image.save(path)
    predictor = served(cascade)
    for form in (paths, images, [Path(path).read_bytes() for path in paths]):
        assert_same(predictor.predict(form), cascade.predict(cascade.encode(paths)))
    assert predictor.predict(paths).answered.tolist() == [True, False]
    images[0].save(postscript := io.BytesIO(), "EPS")
    with pytest.raises(InputError, match="not an image"):
        predictor.predict(postscript.getvalue())
    with pytest.raises(InputError, match="float images"):
        predictor.predict(np.zeros((1, 3, 4, 5), np.uint8))


def test_the_columns_of_numbers_are_found_by_name():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 2)), columns=["a", "b b"])
    cascade = first_input_cascade(columns=("a", "b b"))
    predictor = served(cascade)
    for form in (frame[["b b", "a"]], frame[["b b", "a"]].to_dict("records"), frame.to_numpy().tolist()):
        assert_same(predictor.predict(form), cascade.predict(frame))
    assert_same(predictor.predict(frame.iloc[0].to_dict()), cascade.predict(frame[:1]))
    assert predictor.predict(frame[:0]).label.shape == (0,)
    for rows, cause in [(frame[["a"]], "column 'b b'"), (frame.astype({"a": "category"}), "categories")]:
        with pytest.raises(InputError, match=cause):
            predictor.predict(rows)


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        (np.zeros((2, 3)), r"shape \[N, 2\], not \[2, 3\]"),
        (np.zeros(2), r"shape \[N, 2\], not \[2\]"),
        ([[1, 2], [3]], r"not rows of shape \[1\]"),
        ([[1, [2]]], "must be numbers"),
        ([["1", "2"]], "must be numbers"),
        ({"y": np.zeros((1, 2))}, "not the arrays y"),
        ("rows.npy", "list of one or more"),
        ([], "list of one or more"),
    ],
)
def test_bad_arrays_are_refused(inputs, cause):
    with pytest.raises(InputError, match=cause):
        served(first_input_cascade()).predict(inputs)


def test_tokens_must_be_whole_numbers_in_arrays_that_fit_together(text_bundle):
    predictor, ids = Predictor(text_bundle), np.array([[2, 2]])
    assert predictor.predict({"input_ids": ids.astype(np.int32), "attention_mask": ids > 0}).label == 1
    for mask, cause in [(ids / 4, "values of the type int64"), (np.ones((1, 3), int), "do not fit together")]:
        with pytest.raises(InputError, match=cause):
            predictor.predict({"input_ids": ids, "attention_mask": mask})
    with pytest.raises(InputError, match="do not fit together"):
        replace(predictor.reader, reads="arrays").batch_of(
            [{"input_ids": [2] * n, "attention_mask": [1] * (3 - n)} for n in (1, 2)]
        )


def test_a_long_string_among_numbers_is_refused_without_a_copy_for_each_cell():
    predictor = served(first_input_cascade())
    tracemalloc.start()
    with pytest.raises(InputError, match="must be numbers"):
        predictor.predict([["a" * 10_000, *[0] * 1000]])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1_000_000


def test_a_regression_keeps_the_digits_of_its_offset():
    signature = Signature(shape=(2,), classes=(), n_outputs=1, target_offset=1e9)
    pool, x = [Member("net", Graph.from_edges(2, 1, [0], [2], [0.25]))], torch.eye(2)
    predictor = served(Cascade(signature, Guard.around(x), pool, [StageSpec("net", Combination((0,)))]))
    assert predictor.predict(x).value.tolist() == [1e9 + 0.25, 1e9]
    with pytest.raises(InputError, match="has none"):
        predictor.audit()
