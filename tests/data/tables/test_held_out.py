import pytest
from neuroevo.tasks import table

from neuroevo import InputError
from neuroevo.data.splits import SplitSettings
from neuroevo.data.splitter import Splitter

TRAIN = "id,size,ward,y\nr1,1,n,a\nr2,2,n,b\nr3,9,s,c\nr4,,s,c\n"


def test_a_held_out_file_is_matched_by_name_and_encoded_like_the_training_rows(write):
    held_out = write("Y;ward;size;id\nC;e;?;h1\nb;e;70,5;h2\n;w;1;h3\nb;w;80;h4\nc;w;90;h5\n", "held.csv")
    task = table.load(write(TRAIN), "y", group="ward", held_out=held_out)
    splitter = Splitter(task, SplitSettings(group="ward"))
    splits = splitter.splits(splitter.parts(calibrate=False, test=True))
    found = [
        (part.ids.tolist(), part.x[:, 0].tolist(), part.y.tolist())
        for part in (splits.validation, splits.test)
    ]
    assert sorted(found) == [(["h1", "h2"], [2, 70.5], [2, 1]), (["h4", "h5"], [80, 90], [1, 2])]
    assert splits.train.ids.tolist() == ["r1", "r2", "r3", "r4"] and "1 of 5 held-out" in task.notes[-1]


def test_a_headerless_regression(write):
    held_out = write("5,0.25\n6,7.5\n", "held.csv")
    task = table.load(write("1,1.5\n4,2.5\n2,3.5\n"), -1, held_out=held_out)
    assert (task.held_out.frame["0"].tolist(), task.held_out.y.tolist()) == ([5, 6], [0.25, 7.5])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("size,ward,y\n1,e,d\n", "held_out: The class 'd'"),
        ("size,ward\n1,e\n", "held_out: The table lacks these columns: y"),
        ("size,ward,y\nbig,e,a\n", "held_out: Column 'size', line 2"),
        ("", "held_out: .*empty"),
    ],
)
def test_a_bad_held_out_file_is_named(write, text, message):
    with pytest.raises(InputError, match=message):
        table.load(write(TRAIN), "y", group="ward", held_out=write(text, "held.csv"))


def test_the_training_table_cannot_be_held_out(write):
    with pytest.raises(InputError, match="itself"):
        table.load(write(TRAIN), "y", held_out=write(TRAIN))
