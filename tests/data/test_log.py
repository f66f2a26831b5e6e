"""One contract for both kinds of `Inputs`: a tensor, and a log that fetches the same rows."""

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from neuroevo.data.log import (
    BATCH_ROWS,
    Log,
    as_log,
    batches_of,
    collated,
    hash_of,
    hashes_of,
    in_pieces,
    layout_of,
    map_batches,
    shortest_and_longest,
    typical,
    without_long_rows,
)

X = torch.arange(2.0 * (BATCH_ROWS + 5)).view(-1, 2)


def log_of(x):
    return Log.read(lambda rows: x[rows], len(x))


@pytest.fixture(params=[lambda x: x, log_of], ids=["tensor", "log"])
def held(request):
    return request.param


def test_both_kinds_describe_their_rows_alike(held):
    x = held(X)
    log = as_log(x)
    assert x.shape == X.shape and layout_of(x) is None
    assert str(log.layout) == "a tensor of float32 [N, 2]"
    assert log.sizes.tolist() == [2] * len(X) and shortest_and_longest(x) == [0, 0]
    assert log.in_memory == (x is X)


def test_both_kinds_give_the_same_rows(held):
    x = held(X)
    log = as_log(x)
    for same in (x, log.prefetched(10**6), log.prefetched(1), log.in_float32(), without_long_rows(x)):
        assert torch.equal(collated(same[[7, 3]]), X[[7, 3]])
    assert torch.equal(typical(x), X[:1])
    assert [len(batch) for _, batch in batches_of(x)] == [BATCH_ROWS, 5]
    assert torch.equal(log.apply(torch.neg), -X)


def test_hashes_are_those_that_run_folders_store(held):
    x = held(torch.tensor([[-0.0, 1.5], [-2, 3]]))
    assert hashes_of(x).tolist() == [-1848796439893348194, 6068197140494646037]
    batch = {"ids": torch.tensor([[5, 7]]), "mask": torch.tensor([[True, False]])}
    assert hash_of(batch) == -5184146776325448618


def test_a_tensor_is_not_copied_or_cut_into_batches():
    log = as_log(X)
    results = [collated(X), without_long_rows(X), *in_pieces(X), log.prefetched(1), log.apply(lambda x: x)]
    assert all(result is X for result in results)
    assert np.shares_memory(log.content(), X.numpy())


def test_ragged_rows_come_back_in_order_and_a_very_long_one_gets_its_own_batch():
    lengths = [3, 9, 5000, 2, 4, 6, 1, 8]
    rows = [torch.ones(length, dtype=torch.int64) for length in lengths]
    x = Log.read(lambda positions: pad_sequence([rows[row] for row in positions], True), len(rows))
    assert map_batches(lambda batch: batch.sum(1), x).tolist() == lengths
    assert shortest_and_longest(x) == [6, 2]
    assert [piece.shape for piece in in_pieces(x)] == [(7, 9), (1, 5000)]
