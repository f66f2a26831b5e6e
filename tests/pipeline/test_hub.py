"""fallback=hub, with tiny random models in folders."""

import json
import shutil
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import neuroevo
from neuroevo import InputError, Settings
from neuroevo.cascade.models import hub
from neuroevo.cascade.models.settings import FallbackSettings
from neuroevo.cli.main import main
from neuroevo.data.log import collated
from neuroevo.serve.inputs import inputs_of

transformers, timm = pytest.importorskip("transformers"), pytest.importorskip("timm")

WORDS = [f"w{number}" for number in range(40)]
RNG = np.random.default_rng(0)
TEXTS = [" ".join(RNG.choice(WORDS, RNG.integers(3, 20))) for _ in range(120)]
SECONDS = [" ".join(RNG.choice(WORDS, RNG.integers(3, 20))) for _ in range(120)]
SHORT = ["device=cpu", "cost=macs", "max_disagreement=0.3", "search.generations=1", "search.population=2"]
SHORT += ["search.restarts=1", "search.halvings=0", "tuner.polish=0", "copies=false", "max_class_loss=1"]


def bert(**changes):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    names = dict(enumerate(["bad", "fine", "fine"]))
    return transformers.BertConfig(
        vocab_size=45, max_position_embeddings=16, id2label=names, initializer_range=1.0, **sizes, **changes
    )


@pytest.fixture(scope="module")
def text_model(tmp_path_factory):
    torch.manual_seed(0)
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    tokenizer = transformers.BertTokenizer(vocab={token: number for number, token in enumerate(tokens)})
    model, folder = transformers.BertForSequenceClassification(bert()).eval(), tmp_path_factory.mktemp("bert")
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    return folder, model, tokenizer


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    (folder / "more").mkdir()
    for number in range(60):
        pixels = np.random.default_rng(number).integers(0, 256, (30 + number % 7, 44, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{'more/' * (number > 50)}{number:02}.png")
    return folder


def test_a_text_run_answers_as_the_model_does_after_its_folder_has_gone(text_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder, model, tokenizer = text_model
    shutil.copytree(folder, "model")
    (lines := tmp_path / "lines.txt").write_text("\n" + "\n".join(TEXTS))
    task = ["task=text", "task.path=lines.txt", "fallback=hub", "fallback.name=model"]
    assert main(["run", *task, *SHORT, "run_dir=run"]) == 0
    shutil.rmtree("model")

    cascade = neuroevo.load("run")
    expected = dict(tokenizer(TEXTS, padding=True, truncation=True, max_length=16, return_tensors="pt"))
    torch.testing.assert_close(cascade.encode(TEXTS), expected)
    torch.testing.assert_close(cascade.fallback(expected), model(**expected).logits)
    assert cascade.classes == ("bad", "fine (1)", "fine (2)") and not cascade.fallback.has_side_effects

    assert main(["predict", "run_dir=run", "input=lines.txt", "output=a.csv"]) == 0
    np.savez("tokens.npz", **expected, labels=np.zeros(120))
    assert main(["predict", "run_dir=run", "input=tokens.npz", "output=b.csv"]) == 0
    labels = [cascade.classes[label] for label in cascade.predict(expected).label]
    by_line, by_row = pd.read_csv("a.csv"), pd.read_csv("b.csv")
    assert by_line.iloc[:, 1].tolist() == by_row.iloc[:, 1].tolist() == labels
    ids, x = inputs_of(lines, cascade.signature, {})
    assert by_line.iloc[:, 0].tolist() == ids == list(range(2, 122))
    torch.testing.assert_close(collated(x), expected)

    with pytest.raises(InputError, match="does not give the scores of the one that was certified"):
        neuroevo.load("run", fallback=transformers.BertForSequenceClassification(bert()))


def test_pairs_are_read_from_the_same_columns_by_every_command(text_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder, _, tokenizer = text_model
    frame = pd.DataFrame({"id": range(500, 620), "second": SECONDS, "first, text": TEXTS})
    frame.assign(user=np.arange(120) // 2).to_csv("pairs.csv", index=False)
    frame.to_json("new.jsonl", orient="records", lines=True)
    task = ["task=text", "task.path=pairs.csv", "task.column=['first, text',second]", "split.group=user"]
    assert main(["run", *task, "fallback=hub", f"fallback.name={folder}", *SHORT, "run_dir=run"]) == 0

    cascade = neuroevo.load("run")
    settings = {"padding": True, "truncation": True, "max_length": 16, "return_tensors": "pt"}
    expected = dict(tokenizer(TEXTS, SECONDS, **settings))
    torch.testing.assert_close(cascade.encode(list(zip(TEXTS, SECONDS, strict=True))), expected)
    torch.testing.assert_close(cascade.encode(frame), expected)
    torch.testing.assert_close(
        collated(inputs_of(tmp_path / "new.jsonl", cascade.signature, {})[1]), expected
    )
    assert main(["predict", "run_dir=run", "input=new.jsonl", "output=a.csv"]) == 0
    answers = pd.read_csv("a.csv")
    assert answers.id.tolist() == frame.id.tolist()
    assert answers.prediction.tolist() == [
        cascade.classes[label] for label in cascade.predict(expected).label
    ]


def test_a_timm_run_reads_any_folder_through_the_models_transform(photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    config = {"input_size": (3, 32, 32), "crop_pct": 0.8}
    model = timm.create_model("test_resnet", num_classes=3, pretrained_cfg_overlay=config).eval()
    timm.models._hub.save_for_hf(model, "model", {"label_names": list("xyz")}, safe_serialization=True)
    task = ["task=image_folder", f"task.path={photos}", "fallback=hub", "fallback.name=model"]
    assert main(["run", *task, *SHORT, "run_dir=run"]) == 0

    cascade, files = neuroevo.load("run"), sorted(photos.rglob("*.png"))
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected = torch.stack([transform(Image.open(file)) for file in files])
    torch.testing.assert_close(cascade.encode([*files[:9], *map(Image.open, files[9:])]), expected)
    torch.testing.assert_close(inputs_of(photos, cascade.signature, {})[1], expected)
    torch.testing.assert_close(cascade.fallback(expected), model(expected))
    assert cascade.classes == tuple("xyz") and cascade.report["task"]["classes"] == list("xyz")


def test_a_transformers_image_model_keeps_its_processor(photos, tmp_path):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 16}, crop_pct=0.7)
    for part in (transformers.ResNetForImageClassification(config), processor):
        part.save_pretrained(tmp_path)
    found, image = hub.pretrained(str(tmp_path)), Image.open(photos / "00.png")
    expected = processor(image, return_tensors="pt").pixel_values[0]
    torch.testing.assert_close(found.preprocessor.prepared(image), expected)
    restored = hub.restored(found.recipe, found.model.state_dict())
    torch.testing.assert_close(restored(expected[None]).logits, found.model(expected[None]).logits)


def test_what_is_no_classifier_is_refused(text_model, tmp_path):
    def refused(message, name=tmp_path):
        settings = Settings(fallback=FallbackSettings(kind="hub", name=name))
        with pytest.raises(InputError, match=message):
            neuroevo.fit_cascade(TEXTS, settings=settings, max_disagreement=0.3)

    def edit(**changes):
        path = tmp_path / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    refused("is not a folder", tmp_path / "absent")
    refused("has no config.json")
    transformers.BertModel(bert()).save_pretrained(tmp_path)
    refused("no trained head .* a BertModel")
    edit(architectures=["BertForSequenceClassification"])
    refused("no trained head .* lack classifier")
    text_model[1].save_pretrained(tmp_path)
    refused("has no tokenizer")
    edit(model_type="mine", auto_map={"AutoConfig": "code.Mine"})
    refused("never run")


def test_a_wrong_task_or_a_missing_library_is_named(text_model, photos, capsys, monkeypatch):
    def said(*task):
        assert main(["inspect", *task, "fallback=hub", f"fallback.name={text_model[0]}", *SHORT]) == 2
        return capsys.readouterr().err

    assert "reads text, not images" in said("task=image_folder", f"task.path={photos}")
    assert "reads text or images" in said("task=wdbc")
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install transformers" in said("task=text", "task.path=lines.txt")
