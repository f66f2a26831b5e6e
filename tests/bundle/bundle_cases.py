"""Small cascades that are built by hand, and the comparison of a predictor with its cascade."""

from dataclasses import fields

import numpy as np
import torch
from tokenizers import Tokenizer as Definition
from tokenizers import models, pre_tokenizers
from torch import nn

from neuroevo import Cascade, Graph
from neuroevo.cascade.combination import Combination
from neuroevo.cascade.group import Member
from neuroevo.cascade.guard import Guard
from neuroevo.cascade.models.frozen import Frozen
from neuroevo.cascade.models.reading import Reading
from neuroevo.cascade.signature import Signature
from neuroevo.cascade.stage import StageSpec
from neuroevo.data.featurizer import Bag, Featurizer
from neuroevo.data.layout import Field, Layout
from neuroevo.data.lengths import Lengths
from neuroevo.data.preprocessors import Tokenizer

WORDS = ["[PAD]", "[UNK]", "good", "bad", "film", "beyond"]  # the fallback's table lacks the last
REPORT = {"guarantee": {"max_disagreement": 0.01, "confidence": 0.95}}


def assert_same(found, expected, atol=1e-4):
    for column in fields(expected):
        ours, theirs = getattr(found, column.name), getattr(expected, column.name).numpy()
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), column.name
        np.testing.assert_allclose(ours, theirs, rtol=10 * atol, atol=atol, err_msg=column.name)


def assert_independent(served, inputs):
    """Each of the `inputs` is a request. Together they must get the very bits that they get alone."""
    batches = list(map(served.encode, inputs))
    for together, batch in zip(served.predict_each(batches), batches, strict=True):
        (alone,) = served.predict_each([batch])
        for column in fields(alone):
            np.testing.assert_array_equal(
                getattr(together, column.name), getattr(alone, column.name), strict=True
            )


def frozen(model, batch, n_classes=2):
    fallback = Frozen(
        model, None, Reading(columns=list(range(n_classes)), probabilities=False, threshold=0.5)
    )
    fallback.adapt(batch)
    return fallback


def first_input_cascade(shape=(2,), fallback=None, **signature):
    """Its stage scores the first class with the first input, and answers from a margin of 0.5."""
    n_inputs = int(np.prod(shape))
    cascade = Cascade(
        Signature(shape=shape, classes=("up", "down"), n_outputs=2, **signature),
        Guard.around(torch.stack([torch.full(shape, -3.0), torch.full(shape, 3.0)])),
        [Member("net", Graph.from_edges(n_inputs, 2, [0], [n_inputs], [1.0]))],
        [StageSpec("net", Combination((0,)), 0.5)],
        fallback,
        100,
    )
    cascade.report = REPORT
    return cascade


class MeanOfWords(nn.Module):
    """It averages over the padding too, so a row's scores depend on the other rows of its batch."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(torch.tensor([[0.0, 0], [0, 0], [0, 6], [6, 0], [0, 1]]))

    def forward(self, input_ids, attention_mask):
        return self.table(input_ids).mean(1) + 0 * attention_mask[:, :1]


def text_cascade():
    """Its stage weighs "good" against "bad" in texts of up to 6 words, and wrongly counts "film" as bad."""
    definition = Definition(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "[UNK]"))
    definition.pre_tokenizer = pre_tokenizers.Whitespace()
    names = ("input_ids", "attention_mask")
    bag = Bag(1, 0, 4)
    bag.table[2:5, 0] = torch.tensor([1.0, -1.0, -1.0])
    lengths = Lengths([(name, 1) for name in names], 1, 6, dict.fromkeys(names, 0))
    signature = Signature(
        shape=(8,),
        classes=("negative", "positive"),
        n_outputs=2,
        layout=Layout("dict", tuple(Field(name, "int64", (None,)) for name in names)),
        featurizer=Featurizer({"input_ids": bag}, {}, [lengths]),
        preprocessor=Tokenizer(definition.to_str(), names, (0, 0), False),
    )
    cascade = Cascade(
        signature,
        Guard.behind_featurizer("cpu"),
        [Member("bag", Graph.from_edges(4, 2, [0], [5], [1.0]))],
        [StageSpec("bag", Combination((0,)), 0.5)],
        frozen(MeanOfWords(), signature.encode(["good film", "bad"])),
        100,
    )
    cascade.report = REPORT
    return cascade
