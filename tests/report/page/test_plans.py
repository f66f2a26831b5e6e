"""The page's part on the searched plans."""

from types import SimpleNamespace

import numpy as np

from neuroevo.report.page.plans import front_of, plans


def test_the_front_holds_the_points_that_no_other_beats_in_both_values():
    points = np.array([[3, 1], [1, 5], [2, 5], [2, 3], [4, 2], [1, 6]])
    assert front_of(points).tolist() == [[1, 5], [2, 3], [3, 1]]


def test_only_a_plan_that_was_searched_for_is_drawn_and_each_has_its_table():
    kept = [("first", "heads", 0.5), ("first", "tokens", 1), ("second", "heads", 0)]
    record = {
        "layers": [dict(zip(("layer", "kind", "kept"), gene, strict=True)) for gene in kept],
        "tried": [],
    }
    uniform = plans(SimpleNamespace(report={"plans": [record]}))
    assert uniform["front"] is None
    assert uniform["shown"][0]["by_layer"] == {"first": {"heads": 0.5, "tokens": 1}, "second": {"heads": 0}}
    record |= {"tried": [[1, 3], [2, 1]], "uniform": [1, 3], "winner": [2, 1], "whole_seconds": 4}
    assert "<svg" in plans(SimpleNamespace(report={"plans": [record]}))["front"]
