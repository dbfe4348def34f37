import csv
import gzip
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from task_builder.runtime.data import DataError, open_clients, read_examples
from task_builder.runtime.schema import ExampleSchema, Feature
from tests.runtime.data.samples import EXPECTED, SCHEMA, contents, parsed

CLEAN = "client,x0,x1,y\nzoë,0.5,-1.25,1\nal,1.234,2000,0\nzoë,3,4e-3,2\n"
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
SAME = {
    "clean": CLEAN,
    "gzip": gzip.compress(CLEAN.encode()),
    **{
        encoding: CLEAN.encode(encoding)
        for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252")
    },
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": EUROPEAN,
    "semicolons with points": CLEAN.replace(",", ";"),
    "thousands": EUROPEAN.replace("2000", "2.000,0").replace("-1", "−1"),
    "spaced thousands": EUROPEAN.replace("2000", "2\u202f000"),
    "quoted decimal commas": re.sub(r"(-?\d)\.(\d+)", r'"\1,\2"', CLEAN),
    "sep line": "sep=:\n" + CLEAN.replace(",", ":"),
    "title": '"Study" 7, client; y\n,,,\n\n' + CLEAN,
    "blank rows": CLEAN.replace("\n", "\n\n,,,\n \n"),
    "padding": CLEAN.replace(",", " , "),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "header spelling": CLEAN.replace("client,x0,x1,y", " Client ,X_1,x 2,Y"),
    "other names": CLEAN.replace("x0,x1,y", "width,height,Label"),
    "pandas index": ",client,a,b,y\n0,zoë,0.5,-1.25,1.0\n1,al,1.234,2000,0.0\n2,zoë,3,4e-3,2.0\n",
    "reordered": "y,x[1],note,x[0],client\nTRUE,-1.25,,.5,zoë\nFALSE,2000,hi,1.234,al\n2,4E-3,,+3,zoë",
    "joined files": CLEAN.replace("al,", "client,x0,x1,y\nal,"),
}
REFUSED = [
    (CLEAN.replace("2000", ""), "row 3, column 3 ('x1'): the value '' is missing"),
    ("Title\n\n" + CLEAN.replace("2000", "NaN"), "row 5, column 3 ('x1'): the value 'NaN' is missing"),
    (CLEAN.replace("2000", "inf"), "not a number"),
    (CLEAN.replace("2000", "2_000"), "not a number"),
    (CLEAN.replace("2000", "2;0"), "not a number"),
    (CLEAN.replace("2000", "\x1b[2J"), r"'\x1b[2J' is not a number"),
    (CLEAN.replace("2000", "1e39"), "outside the range"),
    (CLEAN.replace("2000,0", "2000,0.5"), "row 3, column 4 ('y'): the value '0.5' is not a whole number"),
    (CLEAN.replace("2000,0", "2000,3000000000"), "outside the range of the model's int32"),
    (CLEAN.replace("2000", '"2,000"'), "'2,000' is ambiguous"),
    (EUROPEAN.replace("2000", "2.000"), "'2.000' is ambiguous"),
    ("client;a;b;y\nal;1,234;5;0", "'1,234' is ambiguous"),
    ("client;a;b;y\nal;1.234;5;0", "'1.234' is ambiguous"),
    (EUROPEAN.replace("2000", "2.5"), "the file's numbers have a decimal comma"),
    (CLEAN.replace("1.234", "1,234"), "row 3 has 5 cells"),
    (CLEAN.replace("\n", ",\n").replace("1.234", "1,234"), "row 3 has 6 cells"),
    (CLEAN[:-3], "row 4 has 3 cells"),
    (CLEAN.replace("al,", '"al,'), "row 3 cannot be read"),
    (CLEAN.replace("al,", ","), "row 3, column 1 ('client'): the value '' is missing"),
    (CLEAN + "Total,4.734,1998.754,3\n", "row of totals"),
    ("Title\n" + CLEAN.replace("client", "user"), "row 2 as the header, there is no column 'client'"),
    (EUROPEAN.replace(";y", ";class"), "no column 'y' among 'client', 'x0'"),
    (CLEAN.replace("x1", "y"), "columns 3 and 4 are both named 'y'"),
    ("client,age,a,b,y\nal,1,2,3,0", "takes 2 values, but there are 3 columns"),
    ("client,x,y,label\nal,1,2,0", "'label' would be an input"),
    (CLEAN.partition("\n")[2], "the file has no header"),
    ("client,x0,x1,y\n", "no examples"),
    ("", "no rows"),
    (CLEAN.encode("utf-16")[:-1], "cut short or in an unknown encoding"),
    (gzip.compress(CLEAN.encode())[:-9], "cut short"),
]
MIXED = ExampleSchema(
    (Feature("user-age", "int64", (1,)), Feature("town", "string", ()), Feature("v", "float32", (1, 2))),
    Feature("clicked", "bool", ()),
)


def saved(folder, content):
    path = folder / "data.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("form", SAME)
def test_files_as_people_save_them(tmp_path, form):
    assert contents(open_clients(saved(tmp_path, SAME[form]), SCHEMA)) == EXPECTED


@pytest.mark.parametrize(("content", "message"), REFUSED, ids=range(len(REFUSED)))
def test_what_cannot_be_known_is_refused(tmp_path, content, message):
    with pytest.raises(DataError, match=r"data\.csv.*" + re.escape(message)):
        open_clients(saved(tmp_path, content), SCHEMA)


def test_a_later_number_settles_the_decimal_mark(tmp_path):
    examples = read_examples(saved(tmp_path, "a;b;y\n1,125;2;0\n0,5;1;1\n"), SCHEMA)
    assert parsed(examples) == {"x": [[1.125, 2], [0.5, 1]], "y": [0, 1]}


def test_a_sites_file_may_keep_its_client_column(tmp_path):
    assert parsed(read_examples(saved(tmp_path, SAME["other names"]), SCHEMA))["y"] == [1, 0, 2]


def test_a_vector_feature_needs_all_its_columns(tmp_path):
    with pytest.raises(DataError, match="needs the columns v_0 to v_1"):
        read_examples(saved(tmp_path, "user-age,town,v0,v2,clicked\n1,a,1,2,0"), MIXED)


FLOATS = st.floats(width=32, allow_nan=False, allow_infinity=False, allow_subnormal=False)
TEXT = st.text(st.sampled_from("aé中 ,;\t\n\"'1.")).map(str.strip)
ROWS = st.lists(st.tuples(st.integers(-(2**63), 2**63 - 1), TEXT, FLOATS, FLOATS, st.booleans()), max_size=4)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(ROWS, st.sampled_from(",;\t|"), st.sampled_from(".,"), st.sampled_from(["utf-8", "utf-16"]))
def test_round_trip(tmp_path_factory, rows, delimiter, mark, encoding):
    rows = [*rows, (7, "", 0.5, 1.0, True)]
    path = tmp_path_factory.getbasetemp() / "round_trip.csv"
    with path.open("w", encoding=encoding, newline="") as file:
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerow(["User Age", "town", "v_0", "v_1", "clicked"])
        writer.writerows([repr(v).replace(".", mark) if type(v) is float else v for v in row] for row in rows)
    assert parsed(read_examples(path, MIXED), MIXED) == {
        "user-age": [[row[0]] for row in rows],
        "town": [row[1].encode() for row in rows],
        "v": [[list(row[2:4])] for row in rows],
        "clicked": [int(row[4]) for row in rows],
    }


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.integers(0, len(CLEAN)), st.integers(0, 3), st.text(',;"\n\r.e-+ 09\0é', max_size=4))
def test_a_slip_of_the_keyboard_never_crashes(tmp_path_factory, place, deleted, typed):
    path = saved(tmp_path_factory.getbasetemp(), CLEAN[:place] + typed + CLEAN[place + deleted :])
    try:
        assert len(parsed(read_examples(path, SCHEMA))["y"]) == 3
    except DataError as problem:
        assert str(path) in str(problem)
