"""Compressing models that are recurrent, in another precision, or on ragged signals."""

from itertools import pairwise

import onnx
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

from neuroevo.compress.precision import in_float32_on_cpu, is_half_precision
from neuroevo.compress.transforms.exits import EarlyExits
from neuroevo.core.batches import take
from neuroevo.data.log import Log, collated


def signals(lengths):
    rows = [torch.randn(length, 4) for length in lengths]

    def fetch(positions):
        return pad_sequence([rows[one] for one in positions], True), torch.tensor(lengths)[positions]

    return Log.read(fetch, len(rows))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 5, 2, batch_first=True, bidirectional=True)
        self.gru, self.rnn = nn.GRU(10, 5), nn.RNN(5, 5, bias=False)

    def forward(self, batch):
        x, (last, cell) = self.lstm(pack_padded_sequence(*batch, batch_first=True, enforce_sorted=False))
        x, lengths = pad_packed_sequence(self.rnn(self.gru(x, last[:1])[0])[0], padding_value=-9)
        return x.amax(0) + cell[-1] / lengths[:, None]


def test_packed_sequences_are_traced_for_any_rows_and_lengths(build):
    torch.manual_seed(0)
    model, x, new = Recurrent().eval(), signals([3, 7, 5]), collated(signals([2, 20, 1, 9]))
    expected, twin = model(new), build(model, x).float
    torch.testing.assert_close(twin(new), expected)
    torch.testing.assert_close(twin(take(new, [2])), expected[2:3])
    assert torch.equal(model(new), expected)


class Convolved(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(*(nn.Conv1d(*sizes, 1, bias=False) for sizes in pairwise([4, 64, 64, 64])))
        self.end = nn.Conv1d(32, 32, 1, bias=False)

    def forward(self, batch):
        first, second = self.body(batch[0].transpose(1, 2)).chunk(2, 1)  # as in a ShuffleNet
        return (self.end(second) + first).sum(2)[:, :3]


def test_split_channels_are_traced_and_no_exit_fixes_the_length_that_most_rows_have(build):
    torch.manual_seed(0)
    model, x = Convolved().eval(), signals([200] * 30 + [5])
    *_, rest = build(model, x).build(EarlyExits())
    new = collated(signals([7, 9]))
    torch.testing.assert_close(rest(new), model(new))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_another_precision_is_compressed_from_float32_and_left_as_it_is(dtype):
    model, rows = nn.Linear(4, 3).to(dtype), torch.randn(5, 4).to(dtype)
    twin, x = in_float32_on_cpu(model), Log.read(lambda positions: rows[positions], 5).in_float32()
    assert model.weight.dtype == dtype and is_half_precision(model) == (dtype != torch.float64)
    assert x.layout.is_plain and not is_half_precision(twin)
    torch.testing.assert_close(twin(collated(x)), model(rows).float(), atol=0.02, rtol=0)


class Bags(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.sum = nn.EmbeddingBag(9, 3, padding_idx=0), nn.EmbeddingBag(9, 3, mode="sum")

    def forward(self, batch):
        tokens = batch["cat"]  # which is also the exporter's name for the result
        return torch.cat([self.mean(tokens), self.sum(tokens, per_sample_weights=tokens / 2)], 1)


def test_bags_of_embeddings_are_traced_without_a_loop(build):
    tokens, model = {"cat": torch.tensor([[1, 2, 0], [0, 0, 0], [8, 8, 3]])}, Bags().eval()
    twin = build(model, Log.read(lambda rows: take(tokens, rows), 3)).float
    torch.testing.assert_close(twin(tokens), model(tokens))
    assert "Loop" not in {node.op_type for node in onnx.load_from_string(twin.content).graph.node}


class LastWord(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(9, 3)

    def forward(self, batch):
        tokens, lengths = batch
        return self.words(tokens.gather(1, lengths[:, None] - 1)[:, 0])


def test_a_real_token_that_looks_like_padding_is_kept(build):
    rows = [torch.arange(1, length + 1) for length in (2, 5, 3)]

    def fetch(places):
        return pad_sequence([rows[one] for one in places], True), torch.tensor([2, 5, 3])[places]

    model, x = LastWord().eval(), Log.read(fetch, 3)
    twin = build(model, x).float
    new = torch.tensor([[4, 5, 0, 0]]), torch.tensor([3])
    assert twin.padding
    torch.testing.assert_close(twin(new), model(new))
