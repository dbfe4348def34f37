"""Raw values become the same numbers in every file format, at a site, and in both clients."""

import dataclasses
import json
import math

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from task_builder.runtime.data import DataError, DataSettings, read_examples
from task_builder.runtime.data.records import values_of
from task_builder.runtime.raw_columns import Column, RawValueError, canonical, prepared
from task_builder.runtime.schema import ExampleSchema, Feature
from task_builder.runtime.stored import to_plain
from tests.chromium import chromium, client_page
from tests.columns import tasks

AGE = Column(name="age", kind="number", minimum=10, maximum=90, center=40, scale=20, fill=30)
SEX = Column(name="sex", kind="category", tokens=("female", "male"), length=3)
IDS = Column(name="note", kind="word_ids", tokens=("the", "o'er"), length=4, alphabet="'")
LETTERS = Column(name="note", kind="letters", length=2, longest=3, alphabet="abcé😀")
WHOLE = Column(name="town", kind="letters", tokens=("ab",), length=1, longest=4, alphabet="ab ", splits=False)


@pytest.mark.parametrize(
    ("column", "value", "expected"),
    [
        (AGE, 50, [0.5, 0]),
        (AGE, -1e300, [-1.5, 0]),
        (AGE, np.float32(200), [2.5, 0]),
        (AGE, None, [-0.5, 1]),
        (AGE, math.nan, [-0.5, 1]),
        (SEX, " ＭＡＬＥ ", [0, 1, 0, 0, 0]),
        (SEX, "x", [0, 0, 0, 1, 0]),
        (SEX, "N/A", [0, 0, 0, 0, 1]),
        (SEX, None, [0, 0, 0, 0, 1]),
        (Column(name="c", kind="category", tokens=("none",), length=1), "None", [1, 0, 0]),
        (IDS, "The—hills, o'er", [3, 1, 4, 0]),
        (IDS, "the the the the o'er", [3, 3, 3, 3]),
        (dataclasses.replace(IDS, starts=True), "the o'er", [2, 3, 0, 0]),
        (LETTERS, "abca x CAB cab E\u0301😀 b", [3, 1, 2, 4, 5, 0]),
        (WHOLE, "B  a", [2, 3, 1, 0]),
        (WHOLE, "AB", [0, 0, 0, 0]),
    ],
)
def test_a_value_becomes_what_the_manual_says(column, value, expected):
    assert prepared([column], {column.name: [value]}).tolist() == [expected]


def test_a_category_has_one_form_however_it_is_stored():
    assert {canonical(each) for each in (3, 3.0, "3", "3.00", np.int8(3), b" 3")} == {"3"}
    assert {canonical(each) for each in (True, "TRUE", np.True_)} == {"true"}
    assert canonical("007") != canonical(7)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({"Age": [1], "sex": ["x"]}, "no column 'age', only 'Age', 'sex'"),
        ({"age": [1, "2"], "sex": ["x", "x"]}, "example 1 has '2' in the column 'age', which takes finite"),
        ({"age": [math.inf], "sex": ["x"]}, "takes finite numbers"),
        ({"age": [1], "sex": [["x"]]}, "which takes text"),
        ({"age": [1], "sex": "x"}, "must be a list"),
        ([{"age": 1, "sex": "x"}], "the rows are a list"),
        ({"age": [1], "sex": []}, "'age' has 1, 'sex' has 0"),
    ],
)
def test_a_bad_value_is_named(rows, message):
    with pytest.raises(RawValueError, match=message):
        prepared([AGE, SEX], rows)


COLUMNS = (AGE, SEX, IDS, dataclasses.replace(WHOLE, alphabet="abcdefghijklmnopqrstuvwxyz ", longest=9))
ROW = Feature("x", "float32", (sum(column.width for column in COLUMNS),))


def read(path, **options):
    examples = read_examples(
        path, ExampleSchema((ROW,), None), settings=DataSettings(columns=COLUMNS), **options
    )
    return values_of(examples, ROW)


@pytest.mark.parametrize("at_site", [False, True])
@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_each_format_gives_the_same_values_in_any_order_of_columns(tmp_path, suffix, at_site):
    columns, path = dict(reversed(tasks.table().items())), tmp_path / f"table.{suffix}"
    if suffix == "csv":
        tasks.write(path, columns)
    elif suffix == "parquet":
        pq.write_table(pa.table(columns), path)
    else:
        rows = pa.table(columns).to_pylist()
        path.write_text(
            "\n".join(json.dumps({k: v for k, v in row.items() if v is not None}) for row in rows)
        )
    np.testing.assert_array_equal(read(path, at_site=at_site), prepared(COLUMNS, columns).astype(np.float32))


def test_a_bad_number_stops_a_simulation_and_costs_a_site_only_its_row(tmp_path):
    columns = tasks.table()
    columns["age"][4] = "old"
    path = tasks.write(tmp_path / "table.csv", columns)
    with pytest.raises(DataError, match=r"row 6, column 2 \('age'\): the value 'old' is not a number"):
        read(path)
    rest = {name: values[:4] + values[5:] for name, values in columns.items()}
    np.testing.assert_array_equal(read(path, at_site=True), prepared(COLUMNS, rest).astype(np.float32))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("age", 4000, "60 of the 60 numbers in 'age' are outside its range"),
        ("sex", "F", "60 of the 60 values in 'sex' are none of its categories"),
        ("age", None, "every value of 'age' is missing"),
    ],
)
def test_a_wrong_unit_or_spelling_is_not_silent(tmp_path, name, value, message):
    said = []
    read(tasks.write(tmp_path / "clean.csv", tasks.table()), warn=said.append)
    assert not said
    read(tasks.write(tmp_path / "table.csv", tasks.table() | {name: [value] * 60}), warn=said.append)
    assert len(said) == 1 and message in said[0]


def test_a_value_that_is_nearly_a_category_is_named(tmp_path):
    said, columns = [], tasks.table()
    columns["sex"][3] = "Mâle."
    read(tasks.write(tmp_path / "table.csv", columns), warn=said.append)
    assert len(said) == 1 and "row 5, column 3 ('sex'): 'mâle.' is none of its categories" in said[0]


@pytest.mark.parametrize("at_site", [False, True])
def test_a_gap_in_the_only_column_is_a_row(tmp_path, at_site):
    (path := tmp_path / "table.csv").write_text('age\n50\n""\n\n90\n')
    row = Feature("x", "float32", (2,))
    examples = read_examples(
        path, ExampleSchema((row,), None), settings=DataSettings(columns=(AGE,)), at_site=at_site
    )
    assert values_of(examples, row)[:, 1].tolist() == [0, 1, 0]


@pytest.fixture(scope="module")
def page():
    with chromium() as browser, client_page(browser, {}) as opened:
        yield opened


TEXT = st.one_of(
    st.text("abcéE\u0301😀'’-. \t\xa0ΣİßＡ1①", max_size=12),
    st.sampled_from(["Male", "the o'er", "NA", "3.0", "-0.", "\\N", None, True]),
    st.integers(-(2**52), 2**52),
    st.floats(1e-4, 1e15),
)
NUMBERS = st.one_of(st.none(), st.booleans(), st.floats(-1e300, 1e300), st.floats(0, 100))
ANY = Column(
    name="sex", kind="category", tokens=("3", "true", "-0", "ς", "σ", "i̇", "1", "0.5", "ß"), length=9
)


@pytest.mark.slow
@hypothesis.settings(max_examples=60, deadline=None, derandomize=True)
@hypothesis.given(st.lists(st.tuples(NUMBERS, TEXT, TEXT, TEXT), max_size=20))
def test_the_browser_gives_the_same_bits(page, rows):
    columns = [AGE, SEX, ANY, IDS, dataclasses.replace(IDS, starts=True), LETTERS, WHOLE]
    values = {name: [row[i] for row in rows] for i, name in enumerate(("age", "sex", "note", "town"))}
    script = "async (text) => [...(await import('task_builder')).prepare(...JSON.parse(text))]"
    found = page.evaluate(script, json.dumps([{"columns": to_plain(columns), "dtype": "float32"}, values]))
    assert found == prepared(columns, values).astype(np.float32).ravel().tolist()
