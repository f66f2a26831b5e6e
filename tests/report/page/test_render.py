import base64
import copy
import html
import io
import re
import subprocess
import sys

import matplotlib
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from rich.console import Console

from neuroevo.report import summary
from neuroevo.report.files import render, write_run
from neuroevo.report.formats import formula
from neuroevo.report.page import classes, document, examples, history, saving
from neuroevo.runs.storage import load

CASCADE = {"saving", "flow", "classes", "networks"}
ALONE = {"comparison", "networks"}


@pytest.mark.parametrize(
    ("kind", "expected", "words"),
    [
        ("images", CASCADE, "Certified"),
        ("uncertified", CASCADE, "no guarantee on the added error"),
        ("fallback only", {"flow", "classes"}, "the saved model is the fallback alone"),
        ("folds", ALONE | {"confusion", "classes"}, "2-fold cross-validation"),
        ("regression", ALONE | {"predicted"}, "RMSE"),
        ("forecast", ALONE | {"predicted", "forecast"}, "how likely each operator was"),
    ],
)
def test_each_kind_of_run_gets_the_parts_that_apply(results, pages, kind, expected, words):
    page, stages = pages[kind], results[kind].cascade.stages
    formulas = [formula(stage.formula) for stage in stages if stage.kind == "ensemble"]
    sections = set(re.findall(r'<section id="(\w+)"', page))
    assert sections == expected | {"cost", "examples", "history"} | ({"formula"} if formulas else set())
    assert all(text in page for text in [words, *formulas]) and "could not be drawn" not in page


def test_the_summary_opens_with_the_pages_verdict(results, pages):
    for kind, result in results.items():
        summary.show(result.report, console := Console(record=True, width=400))
        headline = html.unescape(re.search("<h1>(.*)</h1>", pages[kind])[1])
        assert console.export_text().strip().splitlines()[0] == headline


def test_stages_that_are_no_graphs_leave_the_other_parts(results, monkeypatch):
    members = [one._replace(model=object()) for one in results["images"].cascade.members]
    monkeypatch.setattr(type(results["images"].cascade), "members", members)
    page = render(results["uncertified"])
    assert "could not be drawn" not in page and 'id="examples"' in page and 'id="networks"' not in page


def test_the_page_refers_to_nothing_outside_itself(pages):
    for page in pages.values():
        addresses = re.findall(r'(?:src="|href="|url\()([^")]*)', page)
        assert all(address.startswith(("#", "data:image/png")) for address in addresses)
        ids = re.findall(r' id="([^"]+)"', page)
        assert len(ids) == len(set(ids)) and {one[1:] for one in addresses if one[0] == "#"} <= set(ids)


def test_the_users_own_matplotlib_style_is_neither_used_nor_changed(results, pages):
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30}):
        assert render(results["images"]) == pages["images"]
        assert matplotlib.rcParams["font.size"] == 30


def test_rivals_are_listed_and_the_winner_is_marked(results):
    report = copy.deepcopy(results["images"].report)
    rival = {"family": "mlp", "macs": 9, "accuracy": 0.9, "certified": True, "alone": False, "stages": []}
    report["rivals"] = [
        rival | {"name": "weak", "added_error": 0.0, "mac_ratio": 1.0},
        rival | {"name": "strong", "added_error": 0.01, "mac_ratio": 1e5},
        rival | {"name": "wild", "added_error": 0.9, "mac_ratio": 1e6, "certified": False, "alone": True},
    ]
    page = render(results["images"]._replace(report=report))
    assert re.findall(r'(\w+) <b class="uncertified">fewer MACs', page) == ["strong"]
    assert "<th>weak</th>" in page and "Off the chart: wild (+90.00 points)" in page


def test_a_fault_in_one_part_leaves_the_others(results, monkeypatch, caplog):
    monkeypatch.setitem(document.PARTS, "flow", lambda result: int("<q>"))
    page = render(results["images"])
    assert "The flow part could not be drawn" in page and 'id="history"' in page and "<q>" not in page
    assert "ValueError" in caplog.text


def test_a_run_is_saved_even_if_nothing_can_be_drawn(results, tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, document.__name__, None)
    write_run(tmp_path, results["uncertified"], "csv")
    assert "could not be drawn" in (tmp_path / "report.html").read_text() and "report.html" in caplog.text
    assert load(tmp_path).classes == results["uncertified"].cascade.classes


def test_the_run_folder_holds_the_page(results, pages, tmp_path):
    write_run(tmp_path, results["forecast"], "csv")
    assert (tmp_path / "report.html").read_bytes().decode() == pages["forecast"]


def test_the_drawing_libraries_load_only_with_a_page():
    code = (
        "import sys, neuroevo.report.page; sys.exit('matplotlib' in sys.modules or 'jinja2' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_picture_is_of_the_row_that_it_names(results):
    result = results["images"]
    shown = [row for group in examples.examples(result)["groups"] for row in group["rows"]]
    assert len({row["actual"] for row in shown[:3]}) == 3
    for row in shown:
        x, y = result.splits.task.train[int(row["id"].partition('"')[0])]
        picture = np.asarray(Image.open(io.BytesIO(base64.b64decode(row["picture"].partition(",")[2]))))
        np.testing.assert_allclose(
            picture / 255, (x - x.min()).permute(1, 2, 0) / np.ptp(x.numpy()), atol=0.003
        )
        assert row["actual"] == result.cascade.classes[y]


def test_classes_are_tallied_by_their_actual_label(results):
    outcomes = pd.DataFrame(
        {"target": [0, 0, 0, 0, 2], "prediction": [0, 1, -1, -1, 0], "stage": [0, 0, 1, 1, 0], "linear": 2}
    )
    result = results["folds"]._replace(outcomes=outcomes)
    rows = [
        [row[key] for key in ("rows", "deferred", "error", "other")]
        for row in classes.by_class(result)["rows"]
    ]
    assert rows == [[4, 0.5, 0.25, 1], [1, 0, 1, 0]]
    assert classes.confusion(result)["matrix"] == [[1, 1, 0, 2], [0, 0, 0, 0], [1, 0, 0, 0]]


def test_a_row_that_skips_the_stages_is_not_charged_for_them(results):
    result = results["uncertified"]
    own, fallback = result.cascade.stages[0].macs, result.cascade.fallback_macs
    outcomes = pd.DataFrame({"stage": [0, 1, 1], "macs": [own, own + fallback, fallback]})
    steps = saving.stages(result._replace(outcomes=outcomes))["steps"]
    assert [step["spent"] * (own + fallback) for step in steps] == pytest.approx([own, fallback])


def test_phases_and_operator_probabilities_follow_the_history():
    assert history.phases(pd.Series(["grow", "grow", "prune", "grow"])) == [
        ("grow", 2),
        ("prune", 1),
        ("grow", 1),
    ]
    run = pd.DataFrame({"step": [1, 2], "mutation/weak": [0.5, 0.1], "mutation/strong": [0.5, 0.9]})
    areas = {}
    for area in history.operators(run)["mutation"]:
        x, y = np.array([point.split(",") for point in area.outline.split()], dtype=float).T
        areas[area.name] = abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2
    assert areas == pytest.approx({"weak": 0.3, "strong": 0.7})
