"""A site reads columns by name, and guesses nothing that would let one row change what another holds."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from task_builder.runtime.data import DataError, DataSettings, read_examples
from task_builder.runtime.schema import ExampleSchema, Feature
from tests.runtime.data.samples import SCHEMA, parsed
from tests.runtime.data.test_settings import TOWNS, stated

NAMED = DataSettings(input_columns=("age", "größe"))


def read(folder, content, schema=SCHEMA, **options):
    (path := folder / "data.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return parsed(read_examples(path, schema, at_site=True, **options), schema)


def test_the_line_in_the_refusal_makes_two_sites_agree(tmp_path):
    with pytest.raises(DataError, match="a site takes columns only by name") as refusal:
        read(tmp_path, "age,weight,y\n40,70,1")
    spec = stated(re.search(r"add (.* }) to the spec", str(refusal.value))[1])
    for content in ("age,weight,y\n40,70,1", "y;Weight;Age\n1;70;40"):
        assert read(tmp_path, content, settings=spec) == {"x": [[40, 70]], "y": [1]}


@pytest.mark.parametrize(
    ("content", "shape", "line"),
    [("age,y\n40,1", (1,), '["age"]'), ('{"values": [1, 2], "y": 0}', (2,), '["values"]')],
)
def test_the_only_column_that_is_left_needs_a_name_too(tmp_path, content, shape, line):
    schema = ExampleSchema((Feature("x", "float32", shape),), SCHEMA.label)
    with pytest.raises(DataError, match=re.escape(f"input_columns: {line}")):
        read(tmp_path, content, schema)


@pytest.mark.parametrize(
    ("encoding", "said"), [("utf-8", None), ("utf-8-sig", None), ("cp1252", "cp1252"), ("utf-16", "utf-16")]
)
def test_utf_8_or_the_stated_encoding_is_read(tmp_path, encoding, said):
    content = "größe,age,y\n2,1,0".encode(encoding)
    assert read(tmp_path, content, settings=NAMED, encoding=said) == {"x": [[1, 2]], "y": [0]}


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("town,y\nZürich,0".encode("cp1252"), {"schema": TOWNS}),
        ("town,y\nZürich,0".encode("utf-16"), {"schema": TOWNS}),
        ("größe,age,y\n2,1,0".encode("cp1252"), {"settings": NAMED}),
        ("x0,x1,y\n2\xa0000,1,0".encode("cp1252"), {}),
    ],
    ids=["text", "utf-16", "header", "number"],
)
def test_any_other_is_refused_with_the_setting(tmp_path, content, options):
    with pytest.raises(DataError, match="TASK_BUILDER_SITE_ENCODING"):
        read(tmp_path, content, **options)


def test_a_byte_order_mark_that_contradicts_the_setting_is_refused(tmp_path):
    with pytest.raises(DataError, match="starts as UTF-8, but its encoding is stated as cp1252"):
        read(tmp_path, "note,town,y\na,Zürich,0".encode("utf-8-sig"), TOWNS, encoding="cp1252")


def test_a_stray_byte_in_one_record_changes_no_other(tmp_path):
    content = ("town,y,note\n" + "Zürich,0,\n" * 50).encode() + b"Lyon,1,\xe9"
    assert read(tmp_path, content, TOWNS)["town"] == ["Zürich".encode()] * 50 + [b"Lyon"]


def test_one_row_cannot_shift_the_columns_of_the_others(tmp_path):
    table = '"x0","x1","y","note"\n1,2,0,1,\n3,4,1,0,\n'
    assert read(tmp_path, table) == {"x": [[1, 2], [3, 4]], "y": [0, 1]}
    with pytest.raises(DataError, match=r"row 4 has 5 cells.*name every column"):
        read(tmp_path, table + "5,6,1,0,late")


NUMBERS = st.sampled_from(["1", "7", "1.234", "1,234", "0.5", "0,5", "1.234,5", "1,234.5", "1.234.567"])
ROW = st.tuples(NUMBERS, NUMBERS, st.sampled_from("01"), st.sampled_from(["", "1", "a;b", "a,b|c\td"]))


@settings(derandomize=True, max_examples=400, deadline=None)
@given(ROW, ROW, st.sampled_from(",;\t|"), st.booleans())
def test_no_row_changes_the_numbers_of_another(tmp_path_factory, row, other, separator, comes_first):
    def inputs(*rows):
        lines = (separator.join(f'"{cell}"' for cell in each) for each in [("x0", "x1", "y", "note"), *rows])
        return read(tmp_path_factory.getbasetemp(), "\n".join(lines))["x"]

    try:
        alone, beside = inputs(row)[0], inputs(other, row)[1] if comes_first else inputs(row, other)[0]
    except DataError:
        return  # A refusal misreads nothing.
    assert alone == beside
