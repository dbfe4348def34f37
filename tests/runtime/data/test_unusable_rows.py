"""At a site, no row stops the reading, or changes how another row is read."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from task_builder.runtime.data import DataError, DataSettings, encode_examples, read_examples, write_records
from task_builder.runtime.schema import ExampleSchema, Feature
from tests.runtime.data.samples import SCHEMA, parsed
from tests.runtime.data.test_settings import TOWNS

ONE_HOT = ExampleSchema(SCHEMA.inputs, Feature("y", "float32", (2,)))
PETS = DataSettings(class_names=("cat", "dog"))
FILLED = DataSettings(class_names=("cat", "dog"), fill_missing={"x1": "9", "x": "9", "y": "dog"})
TASKS = st.sampled_from([(SCHEMA, DataSettings()), (SCHEMA, PETS), (ONE_HOT, PETS), (ONE_HOT, FILLED)])
SEEDED = settings(derandomize=True, max_examples=300, deadline=None)


def read(path, schema=SCHEMA, **options):
    told = []
    return read_examples(path, schema, at_site=True, warn=told.append, **options), "\n".join(told)


def assert_independent(path, header, rows, added, place, task):
    def examples(lines):
        path.write_bytes(b"\n".join([*header, *lines]))
        return read(path, task[0], settings=task[1])[0]

    before, own, after = rows[:place], examples([added]), rows[place:]
    assert len(own) <= 1
    assert examples(rows) == examples(before) + examples(after)
    assert examples([*before, added, *after]) == examples(before) + own + examples(after)


NUMBERS = st.sampled_from(
    ["1", "-7", "1.234", "1,234", "0.5", "0,5", "1.234,5", "1,234.5", "1e-00005", "3.4028234663852886e38", ""]
)
LABELS = st.sampled_from(["0", "1", "1.0", "cat", "dog", "fox", "", "1e99"])
NOTES = st.sampled_from(["", "a;b", "a,b|c\td", "é"])
PIECES = [b'"', b",", b";", b"\t", b"1", b"\0", b"\xff", b"\xc3", b"{", b"}", b"[", b"#", b"Total", b"ustar "]
NOISE = st.one_of(st.lists(st.sampled_from(PIECES)).map(b"".join), st.binary()).map(
    lambda line: line.translate(None, b"\r\n")
)


def spoilt(lines):
    def insert(line, noise, place):
        return line[:place] + noise + line[place:]

    return st.one_of(lines, NOISE, st.builds(insert, lines, NOISE, st.integers(0, 30)))


@SEEDED
@given(st.data(), st.sampled_from(",;\t|"), st.integers(0, 4), TASKS)
def test_adding_a_row_to_a_csv_file_leaves_the_others(tmp_path_factory, data, separator, place, task):
    def line(cells):
        return separator.join(f'"{cell}"' if separator in cell else cell for cell in cells).encode()

    lines = st.tuples(NUMBERS, NUMBERS, LABELS, NOTES).map(line)
    rows, added = data.draw(st.lists(lines | spoilt(lines), max_size=5)), data.draw(spoilt(lines))
    path = tmp_path_factory.getbasetemp() / "rows.csv"
    assert_independent(path, [line(["x0", "x1", "y", "note"])], rows, added, place, task)


VALUES = st.recursive(st.none() | st.floats() | st.integers() | NUMBERS | LABELS, st.lists, max_leaves=4)
KEYS = st.sampled_from(["x", "X", "x0", "x_0", "x2", "y", "Y", "label", "user_data", "client", "\ud800"])
OBJECTS = st.builds(
    lambda inputs, label, odd: json.dumps(inputs | {"y": label} | odd).encode(),
    st.sampled_from([{"x": [1, 2.5]}, {"x0": 3, "x1": "0.5"}, {"x1": 4, "x0": 5}, {"x0": 6}, {"x": None}]),
    st.sampled_from([0, 1, "cat", [0, 1], None]),
    st.just({}) | st.dictionaries(KEYS, VALUES, max_size=2),
)


@SEEDED
@given(st.lists(OBJECTS, max_size=5), spoilt(OBJECTS), st.integers(0, 4), TASKS)
def test_adding_a_row_to_json_lines_leaves_the_others(tmp_path_factory, rows, added, place, task):
    assert_independent(tmp_path_factory.getbasetemp() / "rows.jsonl", [], rows, added, place, task)


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (b"1,,cat", "is missing"),
        (b"1,2,fox", "class names"),
        (b"1,2", "has 2 cells"),
        (b"1,2,c\xe4t", "TASK_BUILDER_SITE_ENCODING"),
        (b'"1,234",2,cat', "is ambiguous"),
        (b'1,"2,cat', "stray quote"),
        (b"Total,2,cat", "row of totals"),
        (b"1,2," + b"a" * 200_000, "class names"),
    ],
    ids=range(8),
)
def test_a_site_leaves_out_and_explains_what_the_simulator_refuses(tmp_path, row, reason):
    (path := tmp_path / "data.csv").write_bytes(b"x0,x1,y\n1.5,2,dog\n" + row + b"\n3,4,cat\n")
    examples, told = read(path, settings=PETS)
    assert parsed(examples) == {"x": [[1.5, 2], [3, 4]], "y": [1, 0]}
    assert "1 of 3 rows" in told and "row 3" in told and reason in told
    with pytest.raises(DataError):
        read_examples(path, SCHEMA, settings=PETS)


def test_each_number_has_its_own_decimal_mark_or_the_separators(tmp_path):
    (path := tmp_path / "data.csv").write_text("x0;x1;y\n0.5;0,25;0\n1,125;1.000,5;1\n1.125;1;2")
    assert parsed(read(path)[0]) == {"x": [[0.5, 0.25], [1.125, 1000.5]], "y": [0, 1]}


def test_neither_end_of_a_cell_of_two_lines_is_a_row(tmp_path):
    (path := tmp_path / "data.csv").write_text('town,y\n"Upper\nBern",0\n"Lyon ""Est""",1')
    assert parsed(read(path, TOWNS)[0], TOWNS)["town"] == [b'Lyon "Est"']


def test_a_broken_character_of_utf_16_costs_one_row(tmp_path):
    (path := tmp_path / "data.csv").write_bytes("town,y\n\ud800a,0\nLyon,1".encode("utf-16", "surrogatepass"))
    assert parsed(read(path, TOWNS, encoding="utf-16")[0], TOWNS)["town"] == [b"Lyon"]


def test_json_objects_are_read_by_their_own_keys(tmp_path):
    lines = ["{", '{"x":[1,2],"y":0,"Y":1}', '{"x0":3,"y":1}', '{"y":1,"y":1}', "7", "[" * 9999, '{"y":0}']
    (path := tmp_path / "data.jsonl").write_text("\n".join(lines))
    examples, told = read(path, settings=DataSettings(fill_missing={"x1": "9"}))
    assert parsed(examples) == {"x": [[1, 2], [3, 9]], "y": [0, 1]} and "5 of 7 rows" in told


@pytest.mark.parametrize("kind", [pa.float16(), pa.float64()], ids=str)
def test_parquet_loses_only_its_bad_rows(tmp_path, kind):
    x = pa.array([[1, 2], None, [1], [1, None], [np.nan, 1], [5, 6], [3, 4]], pa.list_(pa.float32()))
    y = pa.array([b"dog", *[b"cat"] * 4, b"\xff", b"cat"]).view(pa.string())
    pq.write_table(pa.table({"x": x.cast(pa.list_(kind)), "y": y}), path := tmp_path / "data.parquet")
    examples, told = read(path, settings=PETS)
    assert parsed(examples) == {"x": [[1, 2], [3, 4]], "y": [1, 0]} and "5 of 7 rows" in told


def test_arrays_and_records_lose_only_their_bad_rows(tmp_path):
    np.savez(tmp_path / "data.npz", x=[[1, 2], [np.inf, 0], [0, 0], [3, 4]], y=[1, 0, 0.5, 0])
    first, last = encode_examples(SCHEMA, {"x": [[1, 2], [3, 4]], "y": [1, 0]})
    write_records(tmp_path / "data.tfrecord", [b"", first, b"\xff", last])
    for name in ("data.npz", "data.tfrecord"):
        examples, told = read(tmp_path / name)
        assert examples == [first, last] and "2 of 4 rows" in told


def test_a_file_with_no_usable_row_is_told_plainly_and_briefly(tmp_path):
    (path := tmp_path / "data.csv").write_text("x0,x1,y\n" + f"1,{'a' * 5000},0\n" * 1500)
    examples, told = read(path)
    assert not examples and "no row can be used, of 1,500" in told and len(told) < 21_000


def test_a_fault_of_the_whole_file_still_fails(tmp_path):
    with pytest.raises(DataError, match="cannot read"):
        read(path := tmp_path / "data.csv")
    path.write_text("x0,x1,z\n1,2,0")
    with pytest.raises(DataError, match="there is no column 'y'"):
        read(path)
