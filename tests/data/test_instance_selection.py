import json

import numpy as np
import pytest

from neuroevo.data.instance_selection import InstanceSelection


def build(strata, share=0.15, period=5, min_rows=0, seed=0):
    generator = np.random.default_rng(seed)
    return InstanceSelection(strata, share=share, period=period, min_rows=min_rows, generator=generator)


def test_each_class_gives_its_share_and_a_rare_one_is_never_lost():
    strata = np.random.default_rng(0).permutation(["fine"] * 200 + ["worn"] * 100 + ["broken"])
    rows = build(strata, share=0.07).rows
    assert len(set(rows)) == len(rows)
    assert sorted(strata[rows]) == ["broken"] + ["fine"] * 14 + ["worn"] * 7


@pytest.mark.parametrize(("min_rows", "expected"), [(0, 15), (40, 40), (500, 100)])
def test_the_floor_raises_the_share(min_rows, expected):
    assert len(build(np.zeros(100), min_rows=min_rows).rows) == expected


def test_a_redraw_is_due_each_period_unless_all_rows_are_drawn():
    assert [done for done in range(12) if build(np.zeros(100)).due(done)] == [5, 10]
    assert not build(np.zeros(100), min_rows=100).due(5)


def test_right_counts_up_and_wrong_resets():
    selection = build(np.zeros(3), share=1)
    selection.update([True, True, False])
    selection.update([True, False, True])
    assert selection.counters.tolist() == [3, 1, 2]


def test_rows_are_drawn_with_weight_one_over_the_counter():
    selection = build(np.zeros(2), share=0.5)
    first = 0
    for _ in range(2000):
        # Whichever row was drawn, the update leaves the counters at 2 and 6.
        selection.counters[:] = [2, 6]
        selection.counters[selection.rows] -= 1
        selection.update([True])
        first += selection.rows[0] == 0
    assert first / 2000 == pytest.approx(0.75, abs=0.03)


def test_a_restored_selection_continues_identically():
    strata = np.arange(90) % 3
    original, restored = build(strata), build(strata, seed=1)
    original.update(original.rows % 2 == 0)
    restored.load_state_dict(json.loads(json.dumps(original.state_dict(), default=np.ndarray.tolist)))
    for selection in (original, restored):
        for _ in range(3):
            selection.update(selection.rows % 2 == 0)
    assert restored.rows.tolist() == original.rows.tolist()
    assert restored.counters.tolist() == original.counters.tolist()
