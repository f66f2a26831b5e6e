"""Rows unlike any that the stages were checked on go to the fallback, whatever stands beside them."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from neuroevo.backends.onnx_builder import IR_VERSION, OPSET, Builder
from neuroevo.cascade.combination import Combination
from neuroevo.cascade.group import Member
from neuroevo.cascade.guard import Guard
from neuroevo.cascade.models.frozen import Frozen
from neuroevo.cascade.models.reading import Reading
from neuroevo.cascade.module import Cascade
from neuroevo.cascade.signature import Signature
from neuroevo.cascade.stage import StageSpec
from neuroevo.data.featurizer import INSIDE, Bag, Featurizer
from neuroevo.data.log import Log
from neuroevo.data.pooling import PoolingSettings
from neuroevo.runs.export.onnx_model import to_onnx
from neuroevo.runtimes.onnx.model import OnnxModel
from neuroevo.train.featurizers import fit_featurizer

LENGTHS = [1, *[4, 5, 8, 11, 12] * 20, 40]  # one row alone has the first, and one the last


def tokens_of(lengths, side="right"):
    rows = [1 + (torch.arange(length) * (row + 1) + row) % 40 for row, length in enumerate(lengths)]
    return pad_sequence(rows, True, padding_side=side)


def with_mask(ids):
    return {"ids": ids, "mask": (ids != 0).long()}


def fitted(collate):
    x = Log.read(lambda rows: collate([LENGTHS[row] for row in rows]), len(LENGTHS))
    scores = torch.randn(len(x), 2, generator=torch.Generator().manual_seed(0))
    featurizer, _ = fit_featurizer(x, scores, PoolingSettings())
    saved = json.loads(json.dumps(featurizer.to_json()))
    return x, Featurizer.restored(saved, featurizer.state_dict())


def admitted(featurizer, batch):
    return (featurizer(batch).abs() < INSIDE).all(1).tolist()


@pytest.mark.parametrize(
    "collate",
    [
        tokens_of,
        lambda lengths: with_mask(tokens_of(lengths)),
        lambda lengths: with_mask(tokens_of(lengths, "left")),
        lambda lengths: (tokens_of(lengths) - 1).where(tokens_of(lengths) > 0, -100),
        lambda lengths: (tokens_of(lengths) % 5, tokens_of(lengths) == 0),
        lambda lengths: tokens_of(lengths)[:, None].expand(-1, 3, -1).float(),
    ],
    ids=["tokens", "mask", "left", "negative padding", "inverted mask", "frames"],
)
def test_each_row_is_judged_by_its_own_length(collate):
    _, featurizer = fitted(collate)
    lengths, expected = [3, 4, 12, 13, 40], [False, True, True, False, False]
    for own in (featurizer, featurizer.guard_alone()):
        assert admitted(own, collate(lengths)) == expected
        assert admitted(own, collate(lengths[:3])) == expected[:3]
        assert [admitted(own, collate([length]))[0] for length in lengths] == expected
    cut, narrow = featurizer.for_stages(collate([4, 12, 40])), collate([4, 12])
    torch.testing.assert_close(featurizer(cut)[:2], featurizer(narrow))
    assert featurizer.lengths[0].longest == 12 and featurizer.for_stages(narrow) is narrow


def test_without_a_sign_of_padding_the_batchs_width_decides():
    _, featurizer = fitted(lambda lengths: tokens_of(lengths) % 3)
    assert admitted(featurizer, tokens_of([4, 12]) % 3) == [True, True]
    assert admitted(featurizer, tokens_of([4, 13]) % 3) == [False, False]


def test_other_padding_ids_and_types_are_stopped():
    _, featurizer = fitted(lambda lengths: with_mask(tokens_of(lengths)))
    assert admitted(featurizer, with_mask(tokens_of([5, 8], "left"))) == [False, True]
    batch = with_mask(tokens_of([8, 8, 8, 8, 8, 5, 8]))
    batch["mask"][0, 2] = 0  # a hole
    batch["mask"][1, 4:] = 2  # two packed texts
    batch["ids"][2, 0], batch["ids"][3, 0] = -1, 10**6
    batch["ids"][5, 5:] = 9  # another padding token
    assert admitted(featurizer, batch) == [False, False, False, False, True, False, True]
    batch = with_mask(tokens_of([5, 8]))
    assert admitted(featurizer, batch | {"ids": batch["ids"].int()}) == [True, True]
    assert admitted(featurizer, batch | {"mask": batch["mask"].bool()}) == [False, False]


def test_a_mask_of_a_fixed_size_must_be_padded_as_in_training():
    _, featurizer = fitted(lambda lengths: with_mask(tokens_of([*lengths, 40])[:-1]))
    assert admitted(featurizer, with_mask(tokens_of([3, 5, 40]))) == [False, True, True]
    assert admitted(featurizer, with_mask(tokens_of([5, 40], "left"))) == [False, True]


def test_the_compiled_bag_gives_the_features_of_the_plain_one():
    bag, tokens = Bag(3, -1, 12), tokens_of([1, 5, 12]) * 977 - 1
    bag.table.normal_(generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(bag(tokens), bag.summary(bag.table, *bag.buckets(tokens)))


class Summing(nn.Module):
    def forward(self, batch):
        total = batch["ids"].sum(1).float()
        return torch.stack([total, -total], 1)


def fragile_stage():
    """Like a traced copy, it fails on a batch that is narrower than 4 or wider than 12."""
    op = Builder()
    width = op("Sub", op("Shape", "ids", start=1), 4)
    scale = op("Gather", np.ones(9), op("Where", op("Less", width, 0), 99, width))
    total = op("Mul", op("ReduceSum", op("Cast", "ids", to=TensorProto.FLOAT), [1]), scale)
    scores = op("Concat", total, op("Neg", total), axis=1)
    ends = (
        [helper.make_tensor_value_info("ids", TensorProto.INT64, ["N", "L"])],
        [helper.make_tensor_value_info(scores, TensorProto.FLOAT, ["N", 2])],
    )
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model(op.graph("stage", *ends), ir_version=IR_VERSION, opset_imports=opsets)
    return OnnxModel(model.SerializeToString(), 1, True)


def test_a_stage_never_gets_an_unchecked_width_in_predict_or_in_the_export():
    x, featurizer = fitted(lambda lengths: with_mask(tokens_of(lengths)))
    signature = Signature(
        shape=tuple(x.shape[1:]), classes=("a", "b"), n_outputs=2, layout=x.layout, featurizer=featurizer
    )
    fallback = Frozen(Summing(), None, Reading(columns=[0, 1], probabilities=False, threshold=0.5))
    fallback.adapt(with_mask(tokens_of([4, 5])))
    pool, plans = [Member("copy", fragile_stage())], [StageSpec("copy", Combination((0,)))]
    cascade = Cascade(signature, Guard.behind_featurizer("cpu"), pool, plans, fallback, 10)
    session = onnxruntime.InferenceSession(to_onnx(cascade).SerializeToString())
    for lengths, stages in (([5, 30, 12], [0, 1, 0]), ([2, 3], [1, 1]), ([2, 4], [1, 0])):
        batch = with_mask(tokens_of(lengths))
        found = session.run(["stage", "scores"], {name: own.numpy() for name, own in batch.items()})
        assert found[0].tolist() == stages and found[1].tolist() == Summing()(batch).tolist()
        for cascade.compiled in (True, False):
            answer = cascade.predict(batch)
            assert answer.stage.tolist() == stages and torch.equal(answer.scores, Summing()(batch))
