import subprocess
import sys
from datetime import datetime

import numpy as np
import openpyxl
import pandas as pd
import pytest

from neuroevo.core.errors import InputError
from neuroevo.data.tables.reading import read_table

CLEAN = "day,size,city\n2024-01-31,1.5,Zürich\n2024-02-01,1200,New York\n2024-02-02,-3,Zürich\n"
EXPECTED = {
    "day": [datetime(2024, 1, 31), datetime(2024, 2, 1), datetime(2024, 2, 2)],
    "size": [1.5, 1200, -3],
    "city": ["Zürich", "New York", "Zürich"],
}
SPELLINGS = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "tabs": CLEAN.replace(",", "\t"),
    "padded": CLEAN.replace(",", " , "),
    "aligned": CLEAN.replace(",", "   ").replace("New York", '"New York"'),
    "german": "day;size;city\n31.01.2024;1,5;Zürich\n01.02.2024;1.200;New York\n02.02.2024;-3;Zürich\n",
    "american": 'day,size,city\n1/31/24,$1.50,Zürich\n2/1/24,"$1,200",New York\n2/2/24,($3),Zürich\n',
    "stated separator": "sep=|\n" + CLEAN.replace(",", "|"),
    "titles": "Sales, by city\n\nAll shops,,\n" + CLEAN,
    "comments": "# made by a script\n# today\n" + CLEAN,
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,\n\n"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "units": CLEAN.replace("city\n", "city\n,kg,\n"),
    "dashes for units": CLEAN.replace("city\n", "city\n-,-,-\n"),
    "footers": CLEAN + "Total,1198.5,\n\nSource: the shops\n",
    "repeated header": CLEAN.replace("2024-02-02", "day,size,city\n2024-02-02"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_give_the_clean_table(write, spelling):
    assert read_table(write(SPELLINGS[spelling])).to_dict("list") == EXPECTED


def test_parquet_keeps_a_named_index(tmp_path):
    pd.DataFrame(EXPECTED).set_index("day").to_parquet(tmp_path / "table.parquet")
    assert read_table(tmp_path / "table.parquet").to_dict("list") == EXPECTED


def save_workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_the_only_sheet_with_a_table_is_read(tmp_path):
    rows = [list(EXPECTED), *zip(*EXPECTED.values(), strict=True)]
    path = save_workbook(tmp_path / "one.xlsx", about=[["Read me"]], data=[["Sales"], [], *rows])
    assert read_table(path).to_dict("list") == EXPECTED
    path = save_workbook(tmp_path / "two.xlsx", old=rows[:3], new=rows)
    with pytest.raises(InputError, match=r"task\.sheet.*old, new"):
        read_table(path)
    assert read_table(path, sheet="New").to_dict("list") == EXPECTED


@pytest.mark.parametrize("decimal", [None, "comma"])
def test_a_number_cell_is_never_taken_for_thousands(tmp_path, decimal):
    path = save_workbook(tmp_path / "book.xlsx", data=[["a", "b"], [1.234, "1,5"], [2.345, "2,5"]])
    assert read_table(path, decimal=decimal).to_dict("list") == {"a": [1.234, 2.345], "b": [1.5, 2.5]}


def test_markers_and_decimal_commas_leave_a_column_of_numbers(write):
    frame = read_table(write("a;b\n?;x\n1,5;none\nN/A;x\n-;?\n12%;x\n"))
    np.testing.assert_array_equal(frame["a"], [np.nan, 1.5, np.nan, np.nan, 0.12])
    assert frame["b"].fillna("gap").tolist() == ["x", "none", "x", "gap", "x"]


def test_in_text_chosen_markers_replace_the_usual_ones(write):
    frame = read_table(write("region,t\nNA,-999.0\nEU,4\n"), missing=[-999])
    assert frame.fillna(0).to_dict("list") == {"region": ["NA", "EU"], "t": [0, 4]}


@pytest.mark.parametrize("marker", [-200, "-200,0", "-200.00"])
def test_a_chosen_number_is_missing_however_it_is_spelled(write, marker):
    frame = read_table(write("a;b\n-200,0;1\n1,5;-200\n-2,00E+02;NA\n"), missing=[marker])
    assert frame.fillna(0).to_dict("list") == {"a": [0, 1.5, 0], "b": [1, 0, 0]}


@pytest.mark.parametrize(
    "text", ["18.00.00", "1.2.3", "4-4-2", "2019-20", "12345678-9", "20210313-0071", "123-45-6789", "DEC123"]
)
def test_codes_are_not_dates(write, text):
    assert read_table(write(f"a,b\n{text},1\n"))["a"].tolist() == [text]


@pytest.mark.parametrize("rows", [3, 30, 300])
def test_total_is_a_firm_unless_the_rows_add_up_to_it(write, rows):
    text = "firm,a,b\n" + "".join(f"f{row},{row + 2},1.5\n" for row in range(rows))
    assert read_table(write(text + "Total,4,2.5\n"))["firm"].iloc[-1] == "Total"
    assert len(read_table(write(text + f"Total,{sum(range(2, rows + 2))},1.5\n"))) == rows


def test_a_few_levels_with_a_common_word_are_categories(write):
    frame = read_table(write("doors,y\n" + "2,a\n3,b\n4,a\n5more,b\n" * 2))
    assert frame["doors"].tolist() == ["2", "3", "4", "5more"] * 2


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2024/3/1", "2024-03-01"),
        ("2024-03", "2024-03-01"),
        ("1 Mar 2024", "2024-03-01"),
        ("March 1st, 2024", "2024-03-01"),
        ("01-MAR-99", "1999-03-01"),
        ("01.03.2024", "2024-03-01"),
        ("3/13/2024 12:30 AM", "2024-03-13 00:30"),
        ("2024-03-01T01:00:00+02:00", "2024-02-29 23:00"),
        ("2024-03-01 18:00:00,125", "2024-03-01 18:00:00.125"),
        ("2024-03-01 18:00:00:125", "2024-03-01 18:00:00.125"),
        ("2024-03-01 24:00", "2024-03-02"),
        ("Mar 2024", "2024-03-01"),
        ("Sept. 3, 2024", "2024-09-03"),
        ("13MAR2021:18:00:00", "2021-03-13 18:00"),
        *(
            (text, "2021-03-13 18:00")
            for text in (
                "13/03/2021 18.00.00",
                "13.03.2021 18.00",
                "13.03.21, 18:00",
                "13-03-2021 18h00",
                "2021-03-13_18-00-00",
                "2021-03-13-18.00.00.000000",
                "2021-03-13T18",
                "2021:03:13 18:00:00",
                "20210313T180000Z",
                "20210313_180000",
                "20210313 1800",
                "[13/Mar/2021:19:00:00 +0100]",
                "Sat Mar 13 18:00:00 2021",
                "Sat Mar 13 19:00:00 CET 2021",
                "Sat, 13 Mar 2021 18:00:00 GMT",
                "Sat Mar 13 2021 19:00:00 GMT+0100 (Central European Standard Time)",
                "2021-03-13 13:00:00 -0500 EST",
                "2021/03/13 7:00:00 pm GMT+1",
                "March 13, 2021 at 6 p.m.",
                "18:00:00 13/03/2021",
            )
        ),
    ],
)
def test_date_spellings(write, text, expected):
    assert read_table(write(f"when;y\n{text};1\n"))["when"][0] == pd.Timestamp(expected)


@pytest.mark.parametrize(
    ("text", "setting", "value", "expected"),
    [
        ("a;b\n1,234;1\n", "decimal", "comma", 1.234),
        ("a;b\n1.234;1\n", "decimal", "comma", 1234),
        ("a,b\n01/02/2024,1\n", "day_first", True, datetime(2024, 2, 1)),
        ("a,b\n01/02/2024,1\n", "day_first", False, datetime(2024, 1, 2)),
        ("a,2019,2020,2021\nx,1,5,2\ny,4,1,9\n", "header", True, "x"),
    ],
)
def test_an_ambiguous_file_names_the_setting_that_settles_it(write, text, setting, value, expected):
    with pytest.raises(InputError, match=f"task.{setting}"):
        read_table(write(text))
    assert read_table(write(text), **{setting: value})["a"][0] == expected


@pytest.mark.parametrize("other", ["UTC", "CET", "+01:00", "NZDT"])
def test_an_unknown_time_zone_beside_another_zone_is_refused(write, other):
    path = write(f"when,y\n2024-03-01 12:00 {other},1\n2024-03-01 12:00 IST,2\n")
    with pytest.raises(InputError, match=r"Column 'when', line \d.*unknown time zone (IST|NZDT).*offset"):
        read_table(path)


@pytest.mark.parametrize(
    ("zones", "hours"),
    [(("IST", "ist", ""), [12, 12, 12]), (("GMT", "Z", "CET"), [12, 12, 11]), (("IST+0500", "UTC"), [7, 12])],
)
def test_one_unknown_zone_keeps_its_local_times_and_known_zones_mix(write, zones, hours):
    path = write("when,y\n" + "".join(f"2024-03-01 12:00 {zone},1\n" for zone in zones))
    assert read_table(path)["when"].dt.hour.tolist() == hours


def test_one_column_may_have_decimal_commas(write):
    assert read_table(write("sea level\n1,5\n2,25\n")).to_dict("list") == {"sea level": [1.5, 2.25]}


def test_a_last_row_with_one_value_is_not_a_remark(write):
    assert read_table(write("city,a\nOslo,1\nRome,2\nNew York,\n"))["city"][2] == "New York"


def test_another_column_settles_the_decimal_mark(write):
    assert read_table(write("a;b\n1.234;0,5\n"))["a"][0] == 1234


@pytest.mark.parametrize("text", ["?,x,1\n2,y,0\n3,x,1\n", "p,x,a\nq,y,b\np,x,a\n"])
def test_columns_without_a_header_are_named_by_position(write, text):
    frame = read_table(write(text))
    assert list(frame.columns) == ["0", "1", "2"]
    assert frame["1"].tolist() == ["x", "y", "x"]


def test_empty_and_repeated_names_are_completed_as_pandas_does(write):
    path = write(",a,a\n0,1,2\n1,3,4\n")
    assert list(read_table(path).columns) == list(pd.read_csv(path).columns)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_unicode_needs_no_setting(write, encoding):
    assert read_table(write(CLEAN, encoding=encoding)).to_dict("list") == EXPECTED


@pytest.mark.parametrize("encoding", ["cp1252", "mac_roman"])
def test_other_encodings_need_the_setting(write, encoding):
    path = write(CLEAN, encoding=encoding)
    with pytest.raises(InputError, match=r"task\.encoding"):
        read_table(path)
    assert read_table(path, encoding=encoding).to_dict("list") == EXPECTED


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        ("", "t.csv", "is empty"),
        ("\n,,\n", "t.csv", "is empty"),
        ("a,b,c\n1,2,3\n4,5\n6,7,8\n", "t.csv", "Line 3 has 2 cells"),
        ("a,b\n1,2\n4,5,6\n6,7\n", "t.csv", "Line 3 has 3 cells"),
        ("a,b,c\n1,2,3\n4,5,6\n7", "t.csv", "Line 4 has 1 cells"),
        ('a,b\n1,x\n2,"y\n3,z\n', "t.csv", "unmatched quote near line 3"),
        ("a,b\n1,x\n2,x\n3o,y\n4,y\n", "t.csv", "Column 'a', line 4: '3o' is not a number"),
        ("a,b\n2024-02-28,x\n2024-02-30,x\n", "t.csv", "line 3: '2024-02-30' is not a date"),
        (CLEAN, "t.xlsx", "not a readable xlsx"),
        (CLEAN, "t.parquet", "not a readable Parquet"),
        (CLEAN, "t.xls", "Save the table as"),
    ],
)
def test_faults_are_named(write, text, name, message):
    with pytest.raises(InputError, match=message):
        read_table(write(text, name))


def test_reading_does_not_import_torch():
    code = "import sys, neuroevo.data.tables.encoding; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("chunk", [1000, 10**6])
@pytest.mark.parametrize("rows", [150, 1000])
def test_total_is_a_firm_beside_signed_values_that_cancel(write, monkeypatch, rows, chunk):
    monkeypatch.setattr("neuroevo.data.tables.files.CHUNK_SIZE", chunk)
    text = "firm,rev,growth\n" + "".join(f"f{row},10,{2 - row % 2 * 4}\n" for row in range(rows))
    for growth in (2, 0):
        assert read_table(write(text + f"Total,15,{growth}\n"))["firm"].iloc[-1] == "Total"
    assert len(read_table(write(text + f"Total,{10 * rows},1\n"))) == rows
