"""Inputs from .npy and .npz files."""

from pathlib import Path

import numpy as np
import pytest
import torch

from neuroevo.cascade.signature import Signature
from neuroevo.core.errors import InputError
from neuroevo.data.layout import Field, Layout
from neuroevo.serve import inputs as batches


@pytest.mark.parametrize("shape", [(2, 3), (1, 2, 3), (1, 1, 2, 3), (600, 2, 3), (600, 2, 3, 1)])
def test_axes_of_length_one_are_optional(save_run, predict, written, shape):
    save_run(shape=(1, 2, 3))
    assert predict(np.asfortranarray(np.ones(shape, ">f8"))) == 0
    assert written() == [f"{row},up,0,1.0" for row in range(np.prod(shape) // 6)]


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.zeros((4, 3, 2)), "has shape [4, 3, 2], and the model takes [N, 1, 2, 3]"),
        (np.zeros((4, 2, 3), np.uint8), "scaled as in training"),
        (np.zeros((0, 2, 3)), "no rows"),
        (np.full((2, 3), "1"), "not numbers"),
        (np.array([Trap()]), "not a whole .npy file of numbers"),
    ],
)
def test_a_wrong_array_is_refused_and_never_unpickled(save_run, predict, array, cause, capsys):
    save_run(shape=(1, 2, 3))
    assert predict(array) == 2
    assert cause in capsys.readouterr().err
    assert {path.name for path in Path().iterdir()} == {"run", "x.npy"}


def test_arrays_are_read_by_name_in_the_dtypes_of_the_model():
    fields = Field("ids", "int64", (None,)), Field("signal", "float32", (2, 4))
    signature = Signature(shape=(8,), classes=("a", "b"), n_outputs=2, layout=Layout("dict", fields))
    ids, signal = np.arange(15, dtype=np.int32).reshape(3, 5), np.arange(24.0).reshape(3, 2, 4)

    def read(**arrays):
        np.savez("x.npz", **arrays)
        return list(batches.batches_of(Path("x.npz"), signature, {}))

    expected = {"ids": torch.tensor(ids).long(), "signal": torch.tensor(signal).float()}
    torch.testing.assert_close(read(signal=signal, ids=ids, y=ids[:, 0])[0].x, expected)
    for arrays, message in [
        ({"ids": ids}, "holds ids, and the model takes ids, signal"),
        ({"ids": ids / 2, "signal": signal}, "not int64"),
        ({"ids": ids[:2], "signal": signal}, "equally many rows"),
        ({"ids": ids[..., None], "signal": signal}, r"takes \[N, length\]"),
        ({"ids": ids.astype(object), "signal": signal}, "not a whole .npz file of numbers"),
    ]:
        with pytest.raises(InputError, match=message):
            read(**arrays)
