"""A site reads columns by name, and guesses nothing that would let one row change what another holds."""

import re

import pytest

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


def test_the_only_column_that_is_left_needs_a_name_too(tmp_path):
    schema = ExampleSchema((Feature("x", "float32", (1,)),), SCHEMA.label)
    with pytest.raises(DataError, match=re.escape('input_columns: ["age"]')):
        read(tmp_path, "age,y\n40,1", schema)
    told = []
    assert read(tmp_path, '{"values": [1, 2], "y": 0}', warn=told.append)["y"] == []
    assert 'input_columns: ["values"]' in told[0]


@pytest.mark.parametrize(
    ("encoding", "said"), [("utf-8", None), ("utf-8-sig", None), ("cp1252", "cp1252"), ("utf-16", "utf-16")]
)
def test_utf_8_or_the_stated_encoding_is_read(tmp_path, encoding, said):
    content = "größe,age,y\n2,1,0".encode(encoding)
    assert read(tmp_path, content, settings=NAMED, encoding=said) == {"x": [[1, 2]], "y": [0]}


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("town,y\nZürich,0".encode("utf-16"), {"schema": TOWNS}),
        ("größe,age,y\n2,1,0".encode("cp1252"), {"settings": NAMED}),
    ],
    ids=["utf-16", "header"],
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
    assert read(tmp_path, table + "5,6,1,0,late") == read(tmp_path, table)
