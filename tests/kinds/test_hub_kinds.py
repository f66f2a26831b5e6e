"""Hub models of each kind, from the command line, with tiny random models in folders."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
import torch.nn.functional as F

import neuroevo
from neuroevo.cli.main import main

transformers = pytest.importorskip("transformers")

WORDS = [f"w{number}" for number in range(40)]
RNG = np.random.default_rng(0)
TEXTS = [" ".join(RNG.choice(WORDS, RNG.integers(3, 12))) for _ in range(150)]
QUERIES = [(text[:7], RNG.choice(TEXTS, RNG.integers(3, 6), replace=False).tolist()) for text in TEXTS]
NAMES = ["O", "B-PER", "I-PER"]
SHORT = ["device=cpu", "cost=macs", "max_disagreement=0.3", "search.generations=1", "search.population=2"]
SHORT += [
    "search.restarts=1",
    "search.halvings=0",
    "tuner.polish=0",
    "tuner.cma_evaluations=0",
    "copies=false",
]
TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
TOKENIZER = transformers.BertTokenizer(vocab={token: number for number, token in enumerate(TOKENS)})


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    with torch.no_grad():
        yield


def saved(architecture, names=NAMES, **config):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config |= {"vocab_size": 45, "id2label": dict(enumerate(names)), "initializer_range": 0.4, **sizes}
    model = getattr(transformers, architecture)(transformers.BertConfig(**config)).eval()
    for part in (model, TOKENIZER):
        part.save_pretrained("model")
    return model


def run(*overrides, path="texts.txt"):
    task = ["task=text", f"task.path={path}", "fallback=hub", "fallback.name=model"]
    return main(["run", *task, *SHORT, *overrides, "run_dir=run"])


def fallback_answers(inputs, path="texts.txt"):
    """Return the fallback's answers for one batch, and check that the command and the export serve alike."""
    cascade = neuroevo.load("run")
    spec, batch = cascade.signature.spec, cascade.encode(inputs)
    served = getattr(cascade.predict(batch), spec.field)
    assert main(["predict", "run_dir=run", f"input={path}", "output=answers.csv"]) == 0
    written = pd.read_csv("answers.csv", dtype=str).prediction
    if spec.field == "label":
        in_order = sorted if spec.kind == "ranking" else list  # the order of near ties may follow the batch
        cells = (
            [in_order(json.loads(cell)) for cell in own]
            for own in (written, spec.cells(served, cascade.classes))
        )
        assert next(cells) == next(cells)
    assert main(["export", "run_dir=run", "output=cascade.onnx"]) == 0
    arrays = {name: tensor.numpy() for name, tensor in batch.items()}
    (exported,) = onnxruntime.InferenceSession("cascade.onnx").run([spec.field], arrays)
    assert spec.differ(torch.tensor(exported), served).float().mean() < 0.05  # int8 may round otherwise
    return cascade, spec.decode(cascade.fallback(batch))


def alone(model, *texts):
    return model(**TOKENIZER(*texts, return_tensors="pt"))[0][0]


def test_a_token_classifier_is_a_tagger():
    model = saved("BertForTokenClassification")
    assert run("max_class_loss=1") == 0
    cascade, answers = fallback_answers(TEXTS)
    assert cascade.classes == tuple(NAMES)
    assert [row[row >= 0].tolist() for row in answers] == [alone(model, x).argmax(1).tolist() for x in TEXTS]


def test_a_model_with_several_labels_keeps_its_threshold():
    model = saved("BertForSequenceClassification", problem_type="multi_label_classification")
    assert run("max_class_loss=1", "fallback.threshold=0.8") == 0
    assert fallback_answers(TEXTS)[1].tolist() == [(alone(model, x).sigmoid() > 0.8).tolist() for x in TEXTS]


def test_a_sentence_transformer_is_an_embedder_with_its_pooling(tmp_path):
    model = saved("BertModel")
    steps = [
        {"type": f"sentence_transformers.models.{step}"} for step in ("Transformer", "Pooling", "Normalize")
    ]
    steps = [step | {"path": path} for step, path in zip(steps, ("", "1_Pooling", "2"), strict=True)]
    (tmp_path / "model" / "modules.json").write_text(json.dumps(steps))
    (tmp_path / "model" / "1_Pooling").mkdir()
    (tmp_path / "model" / "1_Pooling" / "config.json").write_text('{"pooling_mode_mean_tokens": true}')
    assert run() == 0
    expected = F.normalize(torch.stack([alone(model, text).mean(0) for text in TEXTS]))
    torch.testing.assert_close(fallback_answers(TEXTS)[1], expected, atol=1e-4, rtol=0)


def test_one_output_is_asked_about_and_then_ranks_the_rows_of_a_table(capsys):
    model = saved("BertForSequenceClassification", ["score"])
    assert run() == 2
    assert "What does it mean?" in capsys.readouterr().err
    table = pd.DataFrame(QUERIES, columns=["Query", "Document"]).drop_duplicates("Query")
    table.explode("Document").to_csv("pairs.csv", index=False, sep=";")
    assert run("task.kind=ranking", path="pairs.csv") == 2
    assert "top_k" in capsys.readouterr().err
    assert run("task.kind=ranking", "task.top_k=2", "copies=true", "cost=time", path="pairs.csv") == 0
    queries = list(table.itertuples(index=False, name=None))
    answers = fallback_answers(queries, "pairs.csv")[1]
    for (query, documents), answer in list(zip(queries, answers, strict=True))[:30]:
        scores = torch.cat([alone(model, query, document) for document in documents])
        assert answer.tolist() == scores.topk(2).indices.tolist()
