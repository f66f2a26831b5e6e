from itertools import pairwise

import numpy as np
import pytest

from neuroevo.core.errors import InputError
from neuroevo.optim.bounds import reflect
from neuroevo.optim.coding import BinaryCoding, BitStrings, RealCoding

PAIRS = np.tile([0, 1], (2000, 1))
# Words of 3, 1 and 4 bits.
UNEVEN = BinaryCoding([(0, 4), (0, 0.5), (0, 8)], step=1, gray=False)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def as_bits(words):
    return np.array([[int(bit) for bit in f"{a:03b}{b:01b}{c:04b}"] for a, b, c in words])


def test_the_grid_is_finer_than_the_step_and_spans_the_range():
    coding = BinaryCoding([(-1, 1), (0, 10)], step=[0.1, 1], gray=False)
    assert coding.length == 5 + 4  # 21 and 11 points
    np.testing.assert_allclose(coding.step, [2 / 31, 10 / 15])
    np.testing.assert_allclose(
        coding.decode(np.array([[0, 0], [31, 15], [1, 3]])), [[-1, 0], [1, 10], [-29 / 31, 2]]
    )


def test_gray_code_is_decoded_at_every_width():
    words = np.array([[0b000], [0b001], [0b011], [0b010], [0b110], [0b111], [0b101], [0b100]])
    assert BinaryCoding([(0, 7)], step=1.5).decode(words).ravel().tolist() == list(range(8))
    top = 2**45 - 1
    numbers = np.array([[0], [123_456_789_012_345 % top], [top]])
    assert (BinaryCoding([(0, top)], step=1.5).decode(numbers ^ (numbers >> 1)) == numbers).all()


@pytest.mark.parametrize(
    ("coding", "parents", "genes"),
    [
        (UNEVEN, np.array([[0, 0, 0], [7, 1, 15]]), as_bits),
        (BitStrings([0.5] * 8), np.array([[0] * 8, [1] * 8]), np.asarray),
        (RealCoding(np.zeros(8), 1.0), np.array([[0.0] * 8, [1.0] * 8]), np.asarray),
    ],
)
def test_mixing_crossovers_give_exactly_the_children_they_should(coding, parents, genes, rng):
    def children(method):
        return {"".join(str(int(g)) for g in row) for row in genes(coding.cross(method, parents, PAIRS, rng))}

    assert children("none") == {"0" * 8}
    assert children("one_point") == {a * cut + b * (8 - cut) for cut in range(1, 8) for a, b in ("01", "10")}
    middles = {"0" * a + "1" * (b - a) + "0" * (8 - b) for a in range(1, 8) for b in range(a, 8)}
    assert children("two_point") == middles
    assert len(children("uniform")) > 250


@pytest.mark.parametrize(
    ("method", "low", "high"), [("arithmetic", 40, 50), ("extending", 30, 40), ("differential", 30, 50)]
)
@pytest.mark.parametrize("gray", [True, False, None])
def test_numeric_crossovers_stay_on_the_parents_line(method, low, high, gray, rng):
    numbers = np.array([[40, 80], [50, 100]])
    if gray is None:
        coding, parents = RealCoding(np.zeros(2), 10), numbers.astype(float)
    else:
        coding = BinaryCoding([(0, 255)] * 2, step=1.5, gray=gray)
        parents = numbers ^ (numbers >> 1) if gray else numbers
    x, y = coding.decode(coding.cross(method, parents, PAIRS, rng)).T
    np.testing.assert_allclose(y, 2 * x, atol=1)
    np.testing.assert_allclose([x.min(), x.max()], [low, high], atol=0.5)


@pytest.mark.parametrize(("method", "expected"), [("weak", 1 / 24), ("average", 1 / 8), ("strong", 3 / 8)])
def test_each_bit_flips_at_the_stated_rate(method, expected, rng):
    flipped = as_bits(UNEVEN.mutate(method, np.zeros((6000, 3), dtype=np.int64), 1 / 8, rng))
    np.testing.assert_allclose(flipped.mean(axis=0), expected, atol=0.02)


def test_a_single_change_is_one_gene(rng):
    bits = as_bits(UNEVEN.change_one(np.zeros((200, 3), dtype=np.int64), rng))
    assert (bits.sum(axis=1) == 1).all() and bits.any(axis=0).all()
    reals = RealCoding(np.zeros(5), 1.0).change_one(np.zeros((50, 5)), rng)
    assert ((reals != 0).sum(axis=1) == 1).all()


def test_real_mutations_replace_add_and_multiply(rng):
    coding, genomes = RealCoding([5.0, 5.0], 0.01), np.tile([0.0, 100.0], (3000, 1))
    replaced, added, multiplied = (coding.mutate(m, genomes, 0.25, rng) for m in coding.mutations)
    np.testing.assert_allclose((added != genomes).mean(axis=0), 0.25, atol=0.03)
    np.testing.assert_allclose(replaced[replaced != genomes], 5, atol=0.06)
    np.testing.assert_allclose(added, genomes, atol=0.2)
    assert not multiplied[:, 0].any() and multiplied[:, 1].std() > 5


def test_first_populations(rng):
    bits = BitStrings([0, 1 / 3, 1])
    np.testing.assert_allclose(bits.decode(bits.sample(5000, rng)).mean(axis=0), [0, 1 / 3, 1], atol=0.02)
    reals = RealCoding([1.0, -2.0], 0.5).sample(5000, rng)
    assert reals[0].tolist() == [1, -2]
    np.testing.assert_allclose([reals.mean(axis=0), reals.std(axis=0)], [[1, -2], [0.5, 0.5]], atol=0.03)


def test_distances():
    assert BitStrings([0.5] * 5).distance(np.array([1, 1, 1, 1, 0]), np.zeros(5, dtype=int)) == 2
    assert RealCoding([0, 0], 2.0).distance(np.array([6.0, 8.0]), np.zeros(2)) == 5
    assert UNEVEN.distance(np.array([7, 0, 3]), np.array([0, 0, 3])) == 1


def test_reflection():
    points = np.array([0.3, -0.25, 1.25, 2.25, -1.25, 0.0, 1.0])
    assert reflect(points, 0.0, 1.0).tolist() == [0.3, 0.25, 0.75, 0.25, 0.75, 0.0, 1.0]
    ramp = reflect(np.linspace(-7, 7, 141), -1.0, 2.0)
    assert all(abs(a - b) == pytest.approx(0.1) for a, b in pairwise(ramp))


@pytest.mark.parametrize(
    "build",
    [
        lambda: BinaryCoding([(0, 1)], step=0),
        lambda: BinaryCoding([(0, 1)], step=1e-20),
        lambda: BinaryCoding([(0, 1)], step=[0.1, 0.1]),
        lambda: BitStrings([0.5, 1.5]),
        lambda: BitStrings([]),
        lambda: RealCoding([], 1.0),
        lambda: RealCoding([np.nan], 1.0),
        lambda: RealCoding([0.0], 0.0),
    ],
)
def test_bad_codings_are_refused(build):
    with pytest.raises(InputError):
        build()
