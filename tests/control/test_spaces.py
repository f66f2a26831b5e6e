import json

import numpy as np
import pytest
from gymnasium import spaces

from neuroevo.control.spaces import codec_of, describe
from neuroevo.core.errors import InputError

SIMPLE = [
    spaces.Box(np.float32([-1, 0.1, -np.inf, 2]), np.float32([3, 0.7, np.inf, np.inf])),
    spaces.Box(0, 1, (2, 3), np.float64),
    spaces.Box(-2, 2, ()),
    spaces.Box(1, 4, (2,), np.int32),
    spaces.Discrete(3, start=-1),
    spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[0, 1], [5, 0]]),
    spaces.MultiBinary(3),
]
SPACES = [*SIMPLE, spaces.Dict(b=spaces.Tuple(SIMPLE[3:]), a=SIMPLE[0])]


def saved(space):
    return codec_of(json.loads(json.dumps(describe(space, "It"), allow_nan=False)))


@pytest.mark.parametrize("space", SPACES, ids=str)
def test_inputs_are_those_that_gymnasium_flattens(space):
    codec, items = saved(space), [space.sample() for _ in range(5)]
    expected = [spaces.flatten(space, item) for item in items]
    np.testing.assert_allclose(codec.encode(codec.stack(items)), expected, rtol=1e-6)
    assert len(set(codec.names("x"))) == len(codec.continuous) == codec.size


@pytest.mark.parametrize("space", SPACES, ids=str)
def test_any_outputs_give_an_action_within_the_space(space):
    codec = saved(space)
    outputs = np.random.default_rng(0).normal(size=(6, codec.size)) * [[0], [1], [1], [1e9], [1e9], [np.nan]]
    for action in codec.unstack(codec.decode(outputs.astype(np.float32))):
        assert space.contains(action), action
        assert all(np.isfinite(spaces.flatten(space, action)))


def test_outputs_reach_every_action():
    outputs = np.linspace(-9, 9, 37, dtype=np.float32)[:, None]
    assert set(saved(spaces.Box(1, 4, (1,), np.int32)).decode(outputs).flat) == {1, 2, 3, 4}
    assert saved(spaces.Box(1, 4, (1,))).decode(outputs)[::18, 0] == pytest.approx([1, 2.5, 4])
    assert saved(spaces.Discrete(3, start=-1)).decode(np.eye(3)).tolist() == [-1, 0, 1]
    assert saved(spaces.Discrete(2)).decode(np.array([[1, 0], [0, 1], [1, 1]])).tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    "space, message",
    [
        (spaces.Text(5), "It is a Text space, which is not supported"),
        (spaces.Dict(a=spaces.Sequence(spaces.Discrete(2))), "It holds a Sequence space"),
        (spaces.Box(0, 255, (96, 96, 3), np.uint8), r"a Box of shape \(96, 96, 3\), needs 27,648 numbers"),
        (spaces.Discrete(10**12), "a Discrete, needs 1,000,000,000,000 numbers"),
        (spaces.Tuple([spaces.Discrete(3000)] * 2), "a Tuple, needs 6,000 numbers"),
    ],
)
def test_an_unsupported_space_is_refused_by_name(space, message):
    with pytest.raises(InputError, match=message):
        describe(space, "It")


def test_the_largest_float_is_no_bound():
    largest = np.finfo(np.float32).max
    assert saved(spaces.Box(-largest, largest, (1,))).decode(np.float32([[2.5]])).item() == 2.5
