"""`neuroevo predict`, mostly on models built by hand, whose answers are known."""

import csv
import json
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from neuroevo.tasks.table import load
from PIL import Image
from scipy.stats import fisher_exact

from neuroevo import Cascade, Graph
from neuroevo.cascade.combination import Combination
from neuroevo.cascade.group import Member
from neuroevo.cascade.guard import Guard
from neuroevo.cascade.models.dense import DenseNetwork
from neuroevo.cascade.signature import Signature
from neuroevo.cascade.stage import StageSpec
from neuroevo.cli.main import main
from neuroevo.cli.predict import READING
from neuroevo.core.errors import InputError
from neuroevo.data.layout import Field, Layout
from neuroevo.data.tables import files
from neuroevo.data.tables.encoding import TableEncoding
from neuroevo.data.tables.options import ReadOptions
from neuroevo.data.tables.source import Source
from neuroevo.runs.storage import model_files
from neuroevo.serve import inputs as batches
from neuroevo.serve.predictions import smaller_tail


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_run(shape=(2,), classes=("up", "down"), fallback=False, guarantee=None, **signature):
    """Its stage scores the first class with the first input, and answers from a margin of 0.5."""
    n_inputs, n_outputs = int(np.prod(shape)), len(classes) or 1
    network = DenseNetwork.built_in("mlp", shape, 2).requires_grad_(False) if fallback else None
    if network:  # it always says the second class, by 7
        network.layers[-1].weight.zero_()
        network.layers[-1].bias.copy_(torch.tensor([0, 7]))
    cascade = Cascade(
        Signature(shape=shape, classes=classes, n_outputs=n_outputs, **signature),
        Guard.around(torch.stack([torch.full(shape, -3.0), torch.full(shape, 3.0)])),
        [Member("net", Graph.from_edges(n_inputs, n_outputs, [0], [n_inputs], [1.0]))],
        [StageSpec("net", Combination((0,)), 0.5)],
        network,
    )
    Path("run").mkdir()
    report = json.dumps({"guarantee": guarantee}).encode()
    for name, content in {**model_files(cascade), "report.json": report}.items():
        Path("run", name).write_bytes(content)


def save_table_run(**settings):
    frame = Source(names=("id", "a", "b"), identifier="id").attach(
        pd.DataFrame({"a": [0, 2.0], "b": [1, 3.0]})
    )
    save_run(encoding=TableEncoding.fit(frame), **settings)


def predict(source, *settings, output="out.csv"):
    if isinstance(source, np.ndarray):
        np.save("x.npy", source)
        source = "x.npy"
    return main(["predict", "run_dir=run", f"input={source}", f"output={output}", *settings])


def written(path="out.csv"):
    with Path(path).open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["id", "prediction", "stage", "margin"]
    return [",".join(row) for row in rows]


def test_an_array_gets_names_stages_and_margins_and_nan_no_answer(capsys):
    save_run(fallback=True)
    assert predict(np.array([[1.1, 0], [-2, 0], [0.25, 0], [3, np.nan], [255, 0]])) == 0
    assert written() == ["0,up,0,1.1", "1,down,0,2.0", "2,down,1,7.0", "3,,1,", "4,down,1,7.0"]
    out, err = capsys.readouterr()
    assert out == "Wrote 5 rows to out.csv: 2 by stage 0, 2 by the fallback, 1 unanswered.\n"
    assert "2 of the rows held values far outside" in err


def test_regression_writes_values():
    save_run(classes=())
    assert predict(np.array([[-0.1, 0], [np.inf, 0]])) == 0
    assert written() == ["0,-0.1,0,", "1,,1,"]


@pytest.mark.parametrize("shape", [(2, 3), (1, 2, 3), (1, 1, 2, 3), (600, 2, 3), (600, 2, 3, 1)])
def test_axes_of_length_one_are_optional(shape):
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
def test_a_wrong_array_is_refused_and_never_unpickled(array, cause, capsys):
    save_run(shape=(1, 2, 3))
    assert predict(array) == 2
    assert cause in capsys.readouterr().err
    assert {path.name for path in Path().iterdir()} == {"run", "x.npy"}


def test_images_are_named_by_their_paths_and_a_broken_one_costs_no_earlier_result(capsys):
    save_run(shape=(1, 2, 2), plain_images=True)
    for name, grey in {"=b.png": 255, "a/é.PNG": 51, ".hidden/c.png": 0}.items():
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (5, 4), (grey,) * 3).save(Path("in", name))
    assert predict("in/=b.png") == 0
    assert written() == ["'=b.png,up,0,1.0"]
    assert predict("in") == 0
    Path("in/z.png").write_bytes(Path("in/=b.png").read_bytes()[:45])
    assert predict("in") == 2
    assert "z.png" in capsys.readouterr().err
    assert written() == ["'=b.png,up,0,1.0", "a/é.PNG,,1,0.2"]
    assert {path.name for path in Path().iterdir()} == {"run", "in", "out.csv"}


def test_images_are_refused_if_training_transformed_them(capsys):
    save_run(shape=(1, 2, 2))
    Image.new("L", (2, 2)).save("a.png")
    assert predict("a.png") == 2
    assert "Pass a .npy file of shape [N, 1, 2, 2]" in capsys.readouterr().err


def test_columns_are_matched_by_name_and_formulas_stay_text():
    save_table_run(classes=("=1+1", "-2"))
    Path("données (1), a=3.csv").write_text("note;B;a;id\nx;1;1,5;007\ny;1;-2;@SUM(A1)\nz;1;?;\n")
    assert predict("données (1), a=3.csv", output="new/é=1.csv") == 0
    assert written("new/é=1.csv") == ["007,'=1+1,0,1.5", "'@SUM(A1),-2,0,2.0", ",'=1+1,0,1.0"]


@pytest.fixture
def small_chunks(monkeypatch):
    """A chunk has a few hundred rows at most, and no longer file can be read whole."""
    monkeypatch.setattr(files, "CHUNK_SIZE", 2000)
    monkeypatch.setattr(files, "MAX_CELLS", 1500)
    monkeypatch.setattr(batches, "ENCODED_VALUES", 512)
    save_table_run(classes=())


def test_long_parquet_is_streamed_in_order(small_chunks):
    pd.DataFrame({"a": np.arange(1100) / 128, "b": 1.0}).to_parquet("in.parquet")
    assert predict("in.parquet") == 0
    assert pd.read_csv("out.csv").iloc[:, :2].to_numpy().tolist() == [[row, row / 128] for row in range(1100)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_long_text_is_streamed_with_its_titles_footers_and_quoted_lines(small_chunks, encoding):
    rows = [f'r{row};"one\r\ntwo\r\nthree";1;{row / 128:.7f}'.replace(".", ",") for row in range(1100)]
    lines = ["Export of May", "", "ID;note;b;a", *rows[:500], "ID;note;b;a", *rows[500:], "Total;;1100;7"]
    Path("in.csv").write_bytes("\r\n".join(lines).encode(encoding))
    assert predict("in.csv") == 0
    assert pd.read_csv("out.csv").iloc[:, :2].to_numpy().tolist() == [[f"r{k}", k / 128] for k in range(1100)]


def test_long_text_without_a_header_is_matched_by_position(small_chunks, capsys):
    Path("in.csv").write_text("".join(f"{row},{row % 7},1\n" for row in range(1100)))
    assert predict("in.csv") == 2
    assert "task.header=false" in capsys.readouterr().err
    assert predict("in.csv", "task.header=false") == 0
    assert written() == [f"{row},{row % 7}.0,0," for row in range(1100)]


@pytest.mark.parametrize(
    ("header", "last", "cause"),
    [
        ("a\tb", "much\t1", "line 1102: 'much'"),
        ("a\tb", "1\t1\t1", "Line 1102 has 3 cells"),
        ("a\tb", '"1\t1', "unmatched quote"),
        ("a\tc", "1\t1", "lacks these columns: b"),
    ],
)
def test_a_fault_late_in_a_long_table_is_named_and_nothing_is_written(
    small_chunks, header, last, cause, capsys
):
    Path("in.tsv").write_text("\n".join([header, *["1.250\t1"] * 1100, last]))
    assert predict("in.tsv") == 2
    assert cause in capsys.readouterr().err
    assert {path.name for path in Path().iterdir()} == {"run", "in.tsv"}


@pytest.mark.parametrize("rows", [3, 1100])
def test_the_last_row_settles_the_decimal_mark_of_a_table_of_any_length(small_chunks, rows):
    Path("in.tsv").write_text("\n".join(["a\tb", *["1,250\t1"] * rows, "1,5\t1"]))
    assert predict("in.tsv") == 0
    assert pd.read_csv("out.csv")["prediction"].tolist() == [1.25] * rows + [1.5]


def test_long_parquet_keeps_an_evenly_spaced_index(small_chunks):
    pd.DataFrame({"a": 1.0, "b": 1.0}, pd.RangeIndex(5, 2205, 2, name="id")).to_parquet("in.parquet")
    assert predict("in.parquet") == 0
    assert pd.read_csv("out.csv")["id"].tolist() == list(range(5, 2205, 2))


@pytest.mark.parametrize(
    ("body", "answers", "said"),
    [
        ("2,2\n,\n-2,-2\n,\n", {0: 2, 1: 1, 2: -2}, "Skipped below the table: line 5."),
        ("2,2\n\n-2,-2\n", {0: 2, 1: -2}, "Skipped as empty: line 3."),
        ("unknown,-\n2,2\n-2,-2\n", {0: 1, 1: 2, 2: -2}, "1 in a, 1 in b"),
        ("kg,-\n2,2\n-2,-2\n", {1: 2, 2: -2}, "Skipped a row of units: line 2."),
        ("2,2\na,b\n-2,-2\nTotal,0\n", {0: 2, 2: -2}, "Skipped a repeated header: line 3."),
    ],
)
def test_an_id_means_that_row_of_the_file_and_a_skipped_line_is_said(body, answers, said, capsys):
    save_run(classes=(), encoding=TableEncoding.fit(pd.DataFrame({"a": [0, 2.0], "b": [1, 3.0]})))
    Path("in.csv").write_text("a,b\n" + body)
    assert predict("in.csv") == 0
    assert pd.read_csv("out.csv", index_col="id")["prediction"].to_dict() == answers
    assert said in capsys.readouterr().err


def test_a_last_firm_named_total_gets_its_answer():
    save_table_run(classes=())
    Path("in.csv").write_text("id,a,b\nShell,2,2\nBP,-2,-2\nTotal,1,1\n")
    assert predict("in.csv") == 0
    assert written() == ["Shell,2.0,0,", "BP,-2.0,0,", "Total,1.0,0,"]


def test_a_row_without_a_forecast_gets_its_cause(capsys):
    Path("in.csv").write_text("y\n" + "".join(f"{row % 3}\n" for row in range(20)) + "NA\n")
    encoding = TableEncoding.fit(load("in.csv", "y", "forecast", lags=2).train.frame)
    save_run(classes=(), encoding=encoding)
    assert predict("in.csv") == 0
    assert written()[-2:] == ["19,1.0,0,", "20,,1,"]
    assert "1 of the rows got no forecast: 'y' has no value" in capsys.readouterr().err


def test_files_that_are_not_read_as_images_get_a_note(capsys):
    save_run(shape=(1, 2, 2), plain_images=True)
    Path("in").mkdir()
    Path("in/b.heic").write_bytes(b"photo")
    assert predict("in") == 2
    Image.new("L", (2, 2)).save("in/a.png")
    assert predict("in") == 0
    assert capsys.readouterr().err.count("files, such as b.heic, whose format is not read") == 2


def test_new_categories_new_gaps_and_absent_ids_are_reported(capsys):
    frame = pd.DataFrame({"a": [0, 2.0, 1] * 2, "b": ["red", "blue", None] * 2})
    encoding = TableEncoding.fit(Source(names=("id", "a", "b"), identifier="id").attach(frame))
    save_run(shape=(4,), encoding=encoding)
    Path("in.csv").write_text("id,a,b\nx,1,RED\ny,2,\n")
    assert predict("in.csv") == 0
    assert capsys.readouterr().err == ""
    Path("in.csv").write_text("a,b\n1,rouge\n?,red\n2,bleu\n")
    assert predict("in.csv") == 0
    unseen, gaps, ids = capsys.readouterr().err.splitlines()
    assert "such as 'rouge', in 2 of the rows" in unseen and "1 in a." in gaps and "no column 'id'" in ids


def test_a_table_model_refuses_images(capsys):
    save_table_run()
    Image.new("L", (2, 2)).save("a.png")
    assert predict("a.png") == predict("run") == 2
    assert capsys.readouterr().err.count("This model reads tables") == 2


def test_the_reading_settings_that_messages_name_are_accepted():
    assert set(READING) - {"task.column"} == {f"task.{field.name}" for field in fields(ReadOptions)}
    save_table_run()
    Path("in.txt").write_bytes("a;b\né|-999|0\nf|-1,250|0\n".encode("cp1252"))
    settings = (
        "header=false skip_rows=1 separator=| encoding=cp1252 decimal=comma missing=[-999,'a,b'] sheet=null"
    )
    assert predict("in.txt", *(f"task.{setting}" for setting in settings.split())) == 0
    assert written() == ["é,up,0,1.0", "f,down,0,1.25"]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("ouput=a.csv", "There is no setting ouput. Did you mean output?"),
        ("header=true", "Did you mean task.header?"),
        ("trust_code=1", "trust_code must be true or false, not '1'."),
        ("task.header=true", "task.header is for tables only."),
        ("a.csv", "Usage: neuroevo predict"),
        ("input=", "input has no value."),
        ("input=~nobody-at-all.npy", "There is no file or folder input=~nobody-at-all.npy."),
        ("output=x.npy/a.csv", "lies inside x.npy, which is a file."),
        ("output=run/model.json", "output must end in .csv"),
    ],
)
def test_a_mistyped_command_gets_one_line(setting, message, capsys):
    save_run()
    assert predict(np.ones(2), setting) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_it_replaces_only_its_own_earlier_output():
    save_table_run()
    kept = {
        "in.csv": "id,prediction,stage,margin\n",
        "run/history.csv": "part,step\n",
        "train.csv": "a,b\n1,2\n",
    }
    for name, text in kept.items():
        Path(name).write_text(text)
    Path("link.csv").symlink_to("in.csv")
    assert predict("in.csv", output="link.csv") == 2
    assert predict(np.ones(2), output="run/history.csv") == predict(np.ones(2), output="train.csv") == 2
    assert {name: Path(name).read_text() for name in kept} == kept
    assert predict(np.ones(2), output="run/out.csv") == predict(-np.ones(2), output="run/out.csv") == 0
    assert written("run/out.csv") == ["0,down,0,1.0"]


@pytest.mark.parametrize(
    ("share", "deferred", "rows", "warns"),
    [
        (0.02, 1, 1, False),
        (0.02, 30, 1000, False),
        (0.02, 100, 1000, True),
        (0.2, 20, 1000, True),
        (0.0, 5, 1000, False),  # none of 500 is quite likely at this rate
        (None, 1000, 1000, False),
    ],
)
def test_a_share_deferred_beyond_sampling_noise_is_reported(share, deferred, rows, warns, capsys):
    save_run(fallback=True, guarantee={"deferred_share": share, "calibration_samples": 500})
    assert predict(np.repeat([[0, 0], [1, 0]], [deferred, rows - deferred], axis=0)) == 0
    assert (f"{deferred / rows:.1%} of these rows went to the fallback" in capsys.readouterr().err) == warns


@pytest.mark.parametrize(
    "counts", [(3, 10, 20, 500), (0, 40, 90, 300), (7, 7, 9, 9), (900, 50_000, 200, 9000)]
)
def test_the_tail_is_fishers(counts):
    table = [[counts[0], counts[1] - counts[0]], [counts[2], counts[3] - counts[2]]]
    tails = [fisher_exact(table, side).pvalue for side in ("less", "greater")]
    assert smaller_tail(*counts) == pytest.approx(min(tails))


def test_it_gives_the_answers_of_the_runs_own_test(quick):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"id": [f"r{row}" for row in range(300)], "size": rng.normal(size=300).round(3)})
    table["colour"] = rng.choice(["red", "blue", "?"], 300)
    table["kind"] = np.where(table["size"] + (table["colour"] == "red") > 0.4, "big", "small")
    table.to_csv("all.csv", index=False)
    task = [
        "task=table",
        "task.path=all.csv",
        "task.target=kind",
        "tuner.polish=3",
        "tuner.cma_evaluations=32",
    ]
    assert main(["run", *task, *quick, "search.restarts=1", "run_dir=run"]) == predict("all.csv") == 0
    tested = pd.read_csv("run/test_results.csv", index_col="row")[["prediction", "stage", "margin"]]
    answers = pd.read_csv("out.csv").drop(columns="id").rename_axis("row")
    pd.testing.assert_frame_equal(answers.loc[tested.index], tested, atol=1e-4)


def test_the_commands_import_only_what_they_use():
    save_run(fallback=True)
    np.save("x.npy", np.ones(2))
    assert predict("x.npy") == 0  # which leaves the compiled code in numba's cache
    code = """if True:
        import sys
        from neuroevo.cli.main import main
        assert main(["predict", "inptu=x.npy"]) == main(["export", "output=a.c"]) == 2
        assert "torch" not in sys.modules
        assert main(["export", "run_dir=run", "output=a.c"]) == 0
        assert main(["predict", "run_dir=run", "input=x.npy", "output=out.csv"]) == 0
        print(*sys.modules)
    """
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    slow = {
        "pytorch_lightning",
        "hydra",
        "omegaconf",
        "torchvision",
        "sklearn",
        "scipy.linalg",
        "scipy.stats",
        "cma",
        "onnx",
        "PIL",
    }
    assert not loaded & slow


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
