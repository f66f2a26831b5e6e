"""Tiny random transformers of the kinds that users bring."""

import numpy as np
import pytest
import torch
from torch import nn

from neuroevo.compress.job import CompressionJob
from neuroevo.data.log import Log

SIZES = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 128}


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, batch):
        return (self.model(**batch) if isinstance(batch, dict) else self.model(batch)).logits


class Own(nn.Module):
    """PyTorch's own encoder, with the tokens on the first axis and a masked mean."""

    def __init__(self, causal=False):
        super().__init__()
        self.causal = causal
        self.words = nn.Embedding(50, 32)
        layer = nn.TransformerEncoderLayer(32, 2, 64, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(32), enable_nested_tensor=False)
        self.end = nn.Linear(32, 3)

    def forward(self, batch):
        ids = batch["input_ids"]
        real = (ids != 1)[..., None]
        future = torch.ones(ids.shape[1], ids.shape[1]).triu(1).bool() if self.causal else None
        x = self.encoder(self.words(ids.T), future, ids == 1).transpose(0, 1)
        return self.end((x * real).sum(1) / real.sum(1)).log_softmax(1)


def text_log(names, count=200):
    rng = np.random.default_rng(0)
    rows = [torch.tensor([2, *rng.integers(3, 50, rng.integers(2, 14))]) for _ in range(count)]

    def fetch(positions):
        ids = nn.utils.rnn.pad_sequence([rows[row] for row in positions], batch_first=True, padding_value=1)
        second = (torch.arange(ids.shape[1]) > 3) & (ids != 1)
        tensors = {"input_ids": ids, "token_type_ids": second.long(), "attention_mask": (ids != 1).long()}
        return {name: tensors[name] for name in names}

    return Log.read(fetch, count)


def from_transformers(family, **options):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(family, num_labels=3, **{"initializer_range": 0.2} | options)
    is_image = "image_size" in options
    auto = "AutoModelForImageClassification" if is_image else "AutoModelForSequenceClassification"
    return Logits(getattr(transformers, auto).from_config(config))


def model_and_rows(family):
    words = {"vocab_size": 50, "pad_token_id": 1}
    names = ["input_ids", "token_type_ids", "attention_mask"]
    if family in ("own", "causal"):
        return Own(family == "causal"), text_log(names[:1])
    if family == "distilbert":
        return from_transformers(family, dim=32, n_layers=2, n_heads=4, hidden_dim=64, **words), text_log(
            names[::2]
        )
    if family in ("bert", "roberta", "electra", "roformer"):
        return from_transformers(family, **SIZES, **words), text_log(names)
    if family == "wide bert":  # heads and layers that are large enough to prune
        sizes = SIZES | {"hidden_size": 128, "num_attention_heads": 2, "initializer_range": 0.08}
        model = from_transformers("bert", **sizes, **words)
        model.model.bert.encoder.layer[1].output.dense.weight.data *= 0.01  # a sublayer that hardly matters
        return model, text_log(names, 400)
    images = torch.randn(60, 3, 16, 16)
    if family == "vit":
        return from_transformers(family, **SIZES, image_size=16, patch_size=4), images
    timm = pytest.importorskip("timm")
    options = {"img_size": 16, "patch_size": 4, "embed_dim": 32, "depth": 3, "num_heads": 2, "num_classes": 3}
    model = timm.create_model(family, **options)
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    return model, images


@pytest.fixture(scope="session")
def job_of():
    """Return the job of compressing a tiny model of the named family."""

    def make(family):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model, rows = model_and_rows(family)
        return CompressionJob(model.eval(), rows, budget=0.05)

    return make
