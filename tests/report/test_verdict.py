import pytest

from neuroevo.report.comparisons import rival_lines
from neuroevo.report.formats import formula, metric, number
from neuroevo.report.page.document import short
from neuroevo.report.verdict import modelled_line, promise, sentence


def cascade(rivals=None, seconds=(1, 1), added_error=0.001, rival_seconds=2):
    test = {"stages": [{}], "mac_ratio": 20.0, "added_error": added_error}
    return {
        "test": test | {"cascade": {"error": 0.01 + added_error}, "fallback": {"error": 0.01}},
        "guarantee": {"certified": True, "max_added_error": 0.002},
        "latency": [
            {"batch_size": size, "cascade_seconds": taken, "fallback_seconds": 2}
            | {"rival_seconds": {"cnn": rival_seconds}}
            for size, taken in zip((1, 256), seconds, strict=True)
        ],
        "rivals": rivals,
    }


def rival(mac_ratio, certified=True, alone=False, added_error=0.001):
    return [
        {
            "name": "cnn",
            "mac_ratio": mac_ratio,
            "certified": certified,
            "alone": alone,
            "added_error": added_error,
        }
    ]


@pytest.mark.parametrize(
    ("report", "ending"),
    [
        (
            cascade(),
            "At batch 256 the cascade runs 2.0x faster than the fallback and needs 20.0x fewer MACs, "
            "with 1.10% test error against its 1.00%.",
        ),
        (cascade(seconds=(3, 1)), "; but it runs 1.5x slower at batch 1."),
        (cascade(added_error=0.003), "; but on these rows the added error is over the budget."),
        (cascade(rival(25)), "; but a rival needs fewer MACs (cnn: 25.0x fewer than the fallback)."),
        (
            cascade(rival(15), rival_seconds=0.25),
            "; but a rival is faster (cnn: 4.0x faster than this model).",
        ),
        (cascade(rival(25, False, True)), "(cnn: 25.0x fewer than the fallback, uncertified)."),
        (cascade(rival(25, False, True, 0.01)), ", and no rival saves more within the budget."),
        (cascade(rival(15)), ", and no rival saves more within the budget."),
    ],
)
def test_a_cascades_verdict_names_what_speaks_against_it(report, ending):
    assert sentence(report).endswith(ending)


def test_the_served_batch_size_leads_with_the_modelled_time_beside_it():
    cost = {"batch_size": 1, "modelled_seconds": 0.4, "modelled_fallback_seconds": 3}
    report = cascade(rival(25), seconds=(0.5, 1), rival_seconds=0.75) | {"cost": cost}
    assert sentence(report).startswith("At batch 1 the cascade runs 4.0x faster")
    assert "500 ms against the fallback's 2 s (measured)" in modelled_line(report)
    assert "400 ms against 3 s (modelled)" in modelled_line(report) and not modelled_line(cascade())
    assert rival_lines(report) == [
        "By time at batch 1, the cascade wins: 1.5x faster than cnn, the best certified rival.",
        "By time at batch 256, cnn wins: 1.3x faster than the cascade.",
        "By MACs, cnn wins: a ratio of 25.0x, against 20.0x for the cascade.",
    ]


@pytest.mark.parametrize(("test", "cause"), [(None, "saved more than it cost"), ("net", "was certified")])
def test_the_fallback_alone_is_called_that(test, cause):
    report = cascade()
    report["test"]["stages"], report["guarantee"]["test"] = [], test
    assert sentence(report).startswith(f"No stage {cause}, so the saved model is the fallback alone")


@pytest.mark.parametrize(
    ("errors", "deferred", "ending"),
    [
        ({"linear": 1.5}, 0, "an RMSE of 2 on the test rows; a linear model does better, with 1.5."),
        ({"linear": 3, "last_value": 1}, 0, "; repeating the last value does better, with 1."),
        ({"linear": 2}, 0, "; a linear model does as well."),
        ({"linear": 2.1}, 0, ", against 2.1 for a linear model, a difference that may be chance."),
        ({"linear": 3}, 0, ", against 3 for a linear model."),
        ({"linear": 3}, 5, "leaves 50.00% unanswered; a linear model, which answers every row, has 3."),
        ({"linear": 3}, 10, "answered none of the test rows."),
    ],
)
def test_a_lone_model_is_judged_against_the_best_simple_one(errors, deferred, ending):
    own = {"error": 2, "error_interval": [1.8, 2.2], "deferred": deferred}
    compared = {name: {"error": error} for name, error in errors.items()}
    test = {"samples": 10, "folds": None, "fallback": None, "cascade": own, "compared": compared}
    assert sentence({"task": {"classes": []}, "test": test}).endswith(ending)


def test_numbers_and_names_are_written_briefly():
    assert [number(value) for value in (0.123456, 123456.7, 1e20)] == ["0.1235", "123,457", "1e+20"]
    assert [metric(value, "s") for value in (2.5, 0.01234, 8.02e-7)] == ["2.5 s", "12.3 ms", "802 ns"]
    assert short("temperature[t-12]", 12) == "tempe\N{HORIZONTAL ELLIPSIS}[t-12]"
    assert metric(0.9999e-3, "s") == "1 ms"


def test_a_formula_keeps_three_digits_and_its_names():
    exact = "0.123456789*net12345 - 1.23456789e-07*v1.2345 + 2*sin(net2) + 1700000.25"
    assert formula(exact) == "0.123*net12345 - 1.23e-07*v1.2345 + 2*sin(net2) + 1700000"


@pytest.mark.parametrize(
    ("samples", "ending"),
    [
        (2000, "rows."),
        (1200, "rows. They count as 1,200, as duplicates, near-duplicates and groups count once."),
    ],
)
def test_the_promise_says_when_rows_counted_once(samples, ending):
    report = cascade() | {"rows": {"calibration": 2000}, "task": {"kind": "classification"}}
    report["guarantee"] |= {"confidence": 0.95, "calibration_samples": samples, "rare_classes": []}
    assert f"like the 2,000 calibration {ending} This covers only the predicted class" in promise(report)[1]
