"""A table as people, Windows and spreadsheets save it gives the clean file's columns, or a message."""

import io
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ortlab
from ortlab.data.table import cells, csv_files

CLEAN = """size,weight,town,price
5.1,1400.5,Très,10
4.9,1250,Orléans,20
,4700.25,Très,35
6.4,-45,Orléans,41
"""
HEADER, *ROWS = CLEAN.splitlines(keepends=True)
FRAME = pd.read_csv(io.StringIO(CLEAN))
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def read(folder, content, name="t.csv", **options):
    """The table as one frame, and the text of the warnings."""
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (train, _) = ortlab.read_data(folder / name, holdout=0, **({"target": -1} | options))
    return train[0].assign(**{train.target: train[1]}), " ".join(str(each.message) for each in caught)


def assert_clean(frame):
    pd.testing.assert_frame_equal(frame, FRAME, check_dtype=False, check_column_type=False)


SILENT = {
    "Excel on Windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "Unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "typographic minus": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "decomposed accent": CLEAN.replace("è", "e\N{COMBINING GRAVE ACCENT}", 1),
    "spaces": CLEAN.replace("\n,", "\nNA,").replace(",", "   "),
    "savetxt": "# " + CLEAN,
    "savetxt with spaces": "# " + CLEAN.replace("\n,", "\nnan,").replace(",", " "),
    "comments": "# From the archive, box 3\n" + HEADER + ROWS[0] + "# a, b, c, d, e\n" + "".join(ROWS[1:]),
    "hint": "sep=;\n" + GERMAN,
    "thousands points": GERMAN.replace("1400", "1.400").replace("1250", "1.250"),
    "Swiss": CLEAN.replace("1400", "1'400").replace("4700", "4 700"),
    "accountant": CLEAN.replace("-45", "($45.00)").replace("1250", '"$1,250"'),
    "empty rows": HEADER + "\n" + ROWS[0] + ",,,\n" + "".join(ROWS[1:]) + "\n\n",
    "a late trailing comma": CLEAN.replace("41\n", "41,,\n"),
    **{f"a gap as {gap}": CLEAN.replace("\n,", f"\n{gap},") for gap in ("NA", "#N/A", "?", "-", " null ")},
}
ANNOUNCED = {
    "line 6: the row 'Total' is taken for totals": CLEAN + "16.4,7305.75,Total,106\n",
    "line 6: the row holds the totals": CLEAN + "16.4,7305.75,,106\n",
    "line 7: 'Source: a survey,2020' is taken for a note": CLEAN + "\nSource: a survey, 2020\n",
    "line 2: the row has no numbers": HEADER + "cm,g,,EUR\n" + "".join(ROWS),
    "line 4: the row repeats the header": HEADER + "".join([*ROWS[:2], HEADER, *ROWS[2:]]),
    "line 6: the target 'price' has no value": CLEAN + "1,2,Très,\n",
    "left out as the rows' index": HEADER + "".join(f'"r{at}",{row}' for at, row in enumerate(ROWS)),
    "line 4: the column 'size' holds 'tiny'": CLEAN.replace("\n,", "\ntiny,"),
}


@pytest.mark.parametrize("form", SILENT)
def test_a_file_as_it_is_saved(form, tmp_path):
    frame, said = read(tmp_path, SILENT[form])
    assert_clean(frame)
    assert not said


@pytest.mark.parametrize("message", ANNOUNCED)
def test_what_is_left_out_is_named(message, tmp_path):
    frame, said = read(tmp_path, ANNOUNCED[message])
    assert_clean(frame)
    assert message in said


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('n,a,y\n"Ann,1,2\nBob,2,3\nTV 32",3,4\nDi,1,1\n', "line 2: a quotation mark opens there"),
        ('n,a,y\n"two\nlines",1,2\nBob,2\nDi,1,1\n', "line 4: it has 2 cells"),
        ("a,b,y\n" + "1,2,3\n" * 300 + "1,2,3,4\n", "line 302: it has 4 cells"),
        ("a,b,y\n" + "1,2,3\n" * 300 + "1,2\n", "line 302: it has 2 cells"),
        ("a b y\n1 2 3\n1 2 3\n1 2\n1 2 3\n", "line 4: it has 2 cells"),
        ("a\ty\n1.234\t1\n5.678\t2\n", "line 2: .*'1.234', which can be read in two ways"),
        ('a,y\n"1,234",1\n"5,678",2\n', "line 2: .*'1,234', which can be read in two ways"),
        ("a;y\n1,5;1\n2.5;2\n", "line 3: .*'2.5', which is not a number with ','"),
        ('n,a,y\n"two\nlines",1,2\nBob,inf,2\n', "line 4: the column 'a' has infinity"),
        ("a:b:y\n1:2:3\n", "no column besides the target.* separated"),
        (b"\x81\x8d\x8f\x90\x9d", "not text"),
    ],
    ids=range(11),
)
def test_a_fault_is_given_with_its_line(text, message, tmp_path):
    with pytest.raises(ortlab.Error, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "names", "rows"),
    [
        ("2021,2022,2023\n5,6,7\n8,9,3\n", ["2021", "2022", "2023"], 2),
        ("2021,2022,2023\n1999,2005,2010\n", ["column 1", "column 2", "column 3"], 2),
        ("5.1,,,oak\n1,2,3,elm\n4,5,6,oak\n", ["column 1", "column 2", "column 3", "column 4"], 3),
        ("# of rooms,y\n1,2\n3,4\n", ["# of rooms", "y"], 2),
        ("tag,y\n# 1,2\n#2,4\n3rd,5\n", ["tag", "y"], 3),
        ("low,red,no\nlow,blue,yes\nhigh,red,no\n", ["column 1", "column 2", "column 3"], 3),
        ('ham\t"Hi there\nspam\tWin 5" now\nham\tSee you\nspam\tFree\n', ["column 1", "column 2"], 4),
        ('text,y\n"Good, really\nfine",a\n"Bad",b\n', ["text", "y"], 2),
    ],
    ids=range(8),
)
def test_the_header_and_the_rows_are_told_apart(text, names, rows, tmp_path):
    frame, _ = read(tmp_path, text)
    assert list(frame) == names and len(frame) == rows


def test_only_a_columns_own_numbers_settle_its_decimal_mark_in_silence(tmp_path):
    frame, said = read(tmp_path, "section;a;y\n3.1;1,200;4\n4.1;1,500;5\n")
    assert frame.a.tolist() == [1200, 1500] and "'1,200', which is read as 1200" in said
    assert read(tmp_path, "a;b;y\n0,5;1,200;4\n1;1,500;5\n")[0].b.tolist() == [1.2, 1.5]
    assert read(tmp_path, "a,y\n5'11,1\n6'1,2\n")[0].a.tolist() == ["5'11", "6'1"]


@settings(max_examples=60, derandomize=True)
@given(st.integers(-(10**11), 10**11), st.sampled_from([",.", ".,", " ,", "'.", "\u202f,"]))
def test_a_number_is_read_as_it_was_written(cents, marks):
    text = f"{cents / 100:,.2f}".translate(str.maketrans(",.", marks))
    assert cells.proved_mark([text]) == marks[1] and cells.number_in(text, marks[1]) == cents / 100


def test_a_column_may_change_after_the_first_piece(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_files, "_PIECE_CELLS", 1)
    frame, _ = read(tmp_path, "a,b,c,y\n" + "1,007,true,1\n" * 250 + "70000.5,x7,,2\n", columns=["a", "c"])
    assert frame.a.tolist() == [1] * 250 + [70000.5] and frame.c.tolist() == ["true"] * 250 + [None]


@pytest.mark.parametrize("suffix", [".xlsx", ".ods"])
def test_a_workbook(suffix, tmp_path):
    frame = FRAME.assign(size=[1.234, 2.345, np.nan, 4.567], day=pd.date_range("2024-02-27", periods=4))
    with pd.ExcelWriter(path := tmp_path / f"made{suffix}") as book:
        pd.DataFrame({"a": ["Read me"], "y": [1]}).to_excel(book, sheet_name="About", index=False)
        frame.to_excel(book, sheet_name="Flats", startrow=2, startcol=1, index=False)
    found, said = read(tmp_path, path.read_bytes(), f"t{suffix}", target="price")
    found["day"] = pd.to_datetime(found.day)
    pd.testing.assert_frame_equal(found[list(frame)], frame, check_dtype=False, check_column_type=False)
    assert "'Flats', is read. For 'About', give sheet=" in said
    assert read(tmp_path, path.read_bytes(), f"t{suffix}", sheet="About")[0].a.tolist() == ["Read me"]
    with pytest.raises(ortlab.FileError, match="not a valid workbook"):
        read(tmp_path, path.read_bytes()[:500], f"t{suffix}")


def test_a_sheet_with_a_cell_in_its_far_corner_is_refused(tmp_path):
    import openpyxl

    book = openpyxl.Workbook()
    book.active["A1"], book.active["XFD1048576"] = "a", "stray"
    book.save(tmp_path / "far.xlsx")
    with pytest.raises(ortlab.FileError, match="reaches to the cell XFD1048576"):
        ortlab.read_data(tmp_path / "far.xlsx")


def test_frames_of_other_makes():
    polars, pyarrow = pytest.importorskip("polars"), pytest.importorskip("pyarrow")
    arrow = pyarrow.Table.from_pandas(FRAME)
    for other in (arrow, polars.from_arrow(arrow), polars.from_arrow(arrow).lazy()):
        (x, y), _ = ortlab.read_data(other, target="price", holdout=0)
        assert_clean(x.assign(price=y))
    ranks = polars.Series(["low", "high"] * 2, dtype=polars.Enum(["low", "mid", "high"]))
    assert ortlab.from_table((arrow, ranks)).classes == ["low", "mid", "high"]


@pytest.mark.parametrize(
    ("header", "row", "target", "doubted"),
    [
        ("a,b,label,c", "{0},2.5,x,{0}.5", "label", False),
        ("a,b,kind", "{0},2.5,k{1}", "kind", False),
        ("x,y,z,heat", "{0}.1,{0}.2,{0}.3,2{0}.5", "heat", True),
        ("class,age,survived", "{1},2{0},{1}", "class", True),
        ("rooms,price,id", "{1},{0}00.5,{0}", "price", True),
        ("kind,review", "k{1},it was good {0} times", "kind", False),
    ],
)
def test_a_doubtful_target_is_named(header, row, target, doubted, tmp_path):
    text = "\n".join([header, *(row.format(at, at % 2) for at in range(8))])
    frame, said = read(tmp_path, text, target=None)
    assert frame.columns[-1] == target and (f"taken to be '{target}'" in said) == doubted
