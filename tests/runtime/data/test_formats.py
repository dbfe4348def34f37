import decimal
import gzip
import hashlib
import json
import lzma
import pickle
import re
import sqlite3
import sys
import zipfile

import h5py
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from task_builder.runtime.data import DataError, DataSettings, Split, open_clients, read_examples, spool
from task_builder.runtime.data.split import deal
from task_builder.runtime.schema import ExampleSchema, Feature
from tests.runtime.data import writers
from tests.runtime.data.samples import CLIENT, EXPECTED, SCHEMA, X, Y, contents, parsed
from tests.runtime.data.writers import WRITERS, example_of

ROWS = [{"client": c, "x": x, "y": y} for c, x, y in zip(CLIENT, X.tolist(), Y.tolist(), strict=True)]
MIXED = ExampleSchema(
    (Feature("count", "int64", ()), Feature("grid", "float32", (2, 3)), Feature("town", "string", ())),
    Feature("tokens", "int32", (2,)),
)
FLOATS = st.floats(width=32, allow_nan=False, allow_infinity=False)
MIXED_ROWS = st.fixed_dictionaries(
    {
        "client": st.sampled_from(["al", "zoë", "7", "o'b"]),
        "count": st.integers(-(2**63), 2**63 - 1) | st.integers(0, 130),
        "grid": st.lists(st.lists(FLOATS, min_size=3, max_size=3), min_size=2, max_size=2),
        "town": st.text(st.sampled_from('aé中 ,"1\n')).map(str.strip),
        "tokens": st.lists(st.integers(-1, 200), min_size=2, max_size=2),
    }
)


def stored(clients):
    return {name: clients.examples(i) for i, name in enumerate(clients.ids)}


@pytest.mark.parametrize("kind", WRITERS)
@settings(derandomize=True, max_examples=12, deadline=None)
@given(rows=st.lists(MIXED_ROWS, min_size=2, max_size=6))
def test_every_format_gives_the_bytes_that_protobuf_does(tmp_path_factory, kind, rows):
    path = tmp_path_factory.mktemp("data") / "any name?%#"
    WRITERS[kind](path, rows)
    expected = {c: [example_of(row) for row in rows if row["client"] == c] for c in writers.by_client(rows)}
    assert stored(open_clients(path, MIXED)) == expected


@pytest.mark.parametrize("kind", WRITERS)
def test_every_format_follows_the_spec(tmp_path, kind):
    names = ("cat", "dog", "hen")
    rows = [
        {"client": r["client"], "b": r["x"][1], "a": r["x"][0], "pet": names[r["y"]], "n": 1} for r in ROWS
    ]
    rows[1]["b"] = float("nan")
    WRITERS[kind](tmp_path / "data", rows)
    stated = DataSettings(
        label_column="pet", input_columns=("a", "b"), fill_missing={"b": "2e3"}, class_names=names
    )
    clients = open_clients(tmp_path / "data", SCHEMA, settings=stated)
    assert contents(clients) == EXPECTED
    assert (clients.findings.filled, list(clients.findings.ignored)) == ({"b": 1}, ["n"])


@pytest.mark.parametrize("kind", ["npz", "leaf", "hdf5", "sqlite"])
def test_arrays_made_for_the_model_need_not_have_the_specs_columns(tmp_path, kind):
    WRITERS[kind](tmp_path / "data", ROWS)
    stated = DataSettings(label_column="pet", input_columns=("a", "b"), class_names=("cat", "dog", "hen"))
    assert contents(open_clients(tmp_path / "data", SCHEMA, settings=stated)) == EXPECTED


@pytest.mark.parametrize("kind", ["parquet", "json_lines", "npz", "leaf", "hdf5", "sqlite"])
def test_the_one_list_is_the_input_whatever_its_name(tmp_path, kind):
    WRITERS[kind](
        tmp_path / "data", [{"client": r["client"], "pixels": r["x"], "label": r["y"]} for r in ROWS]
    )
    assert contents(open_clients(tmp_path / "data", SCHEMA)) == EXPECTED


@pytest.mark.parametrize("split", [None, Split(7, seed=3)])
def test_clients_spread_over_many_parts_keep_their_order_and_fingerprint(tmp_path, monkeypatch, split):
    monkeypatch.setattr(spool, "_HELD_BYTES", 1)
    rows = [{"client": f"é{i % 11}", "x": [i / 4, 1.0], "y": i % 300} for i in range(2500)]
    writers.write_csv(tmp_path / "data", rows)
    clients, examples = open_clients(tmp_path / "data", SCHEMA, split=split), list(map(example_of, rows))
    if split:
        members = {str(i): each.tolist() for i, each in enumerate(deal(split, np.zeros(2500, np.int16)))}
    else:
        members = {f"é{i}": range(i, 2500, 11) for i in range(11)}
    assert stored(clients) == {name: [examples[i] for i in each] for name, each in members.items()}
    digest = hashlib.sha256(repr(split).encode())  # As run folders of the first release hold it.
    for row, example in zip(rows, examples, strict=True):
        digest.update(f"{'' if split else row['client']!a}{len(example)}:".encode() + example)
    assert clients.fingerprint == digest.hexdigest()


def test_parquets_own_types(tmp_path):
    table = pyarrow.table(
        {
            "client": pyarrow.array(CLIENT).dictionary_encode(),
            "row": [9, 4, 6],
            "a": [decimal.Decimal(text) for text in ("0.5", "1.234", "3")],
            "b": X[:, 1],
            "y": pyarrow.array(Y, pyarrow.uint8()),
        },
        metadata={"pandas": json.dumps({"index_columns": ["row"]})},
    )
    pyarrow.parquet.write_table(table, tmp_path / "data")
    assert contents(open_clients(tmp_path / "data", SCHEMA)) == EXPECTED
    fixed = pyarrow.FixedSizeListArray.from_arrays(X.ravel(), 2)
    pyarrow.parquet.write_table(table.append_column("x", fixed).drop(["a", "b"]), tmp_path / "data")
    assert contents(open_clients(tmp_path / "data", SCHEMA)) == EXPECTED


def test_parquets_empty_row_groups(tmp_path):
    table = pyarrow.Table.from_pylist(ROWS)
    with pyarrow.parquet.ParquetWriter(tmp_path / "data", table.schema) as writer:
        for part in (table[:0], table[:1], table[:0], table[1:], table[:0]):
            writer.write_table(part)
    assert contents(open_clients(tmp_path / "data", SCHEMA)) == EXPECTED
    pyarrow.parquet.write_table(table[:0], tmp_path / "data")
    with pytest.raises(DataError, match="no examples"):
        open_clients(tmp_path / "data", SCHEMA)


def test_a_site_without_pyarrow_is_told_what_to_install(tmp_path, monkeypatch):
    writers.write_parquet(tmp_path / "data", ROWS)
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(DataError, match="needs pyarrow; run pip install"):
        read_examples(tmp_path / "data", SCHEMA)


@pytest.mark.parametrize("kind", ["parquet", "json_lines"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": [1.0]}, "row 2, column 2 ('x'): the cell has shape (1,), but the model takes (2,)"),
        ({"x": [1.0, None]}, "row 2, column 2 ('x'), item 2: the value null is missing"),
        ({"x": None}, 'add data { fill_missing { column: "x" value: "0" } } to the spec'),
        ({"y": 0.5}, "row 2, column 3 ('y'): the value 0.5 is not a whole number"),
        ({"client": None}, "row 2, column 1 ('client'): the value null is missing"),
    ],
)
def test_a_bad_cell_is_named(tmp_path, kind, change, message):
    WRITERS[kind](tmp_path / "data", [ROWS[0], ROWS[1] | change])
    with pytest.raises(DataError, match=re.escape(message)):
        open_clients(tmp_path / "data", SCHEMA)


def test_json_lines_as_people_write_them(tmp_path):
    lines = [
        '\ufeff{"client": "zoë", "a": 0.5, "y": true}\r\n\r\n',
        '{"y": "0", "b": 2e3, "a": "1.234", "client": "al"}\n',
        '\ufeff{"b": 0.004, "client": "zo\\u00eb", "a": 3, "y": 2.0}',
    ]
    (tmp_path / "data").write_text("".join(lines), encoding="utf-8")
    clients = open_clients(tmp_path / "data", SCHEMA, settings=DataSettings(fill_missing={"b": "-1.25"}))
    assert contents(clients) == EXPECTED


LINE = b'{"client": "a", "x": [1, 2], "y": 0}\n'
LEAF = {"users": ["a"], "num_samples": [1], "user_data": {"a": {"x": [[1, 2]], "y": [0]}}}
REFUSED = [
    (LINE + LINE[:-5], "line 2, character 33 is not valid JSON"),
    (b"// Notes\n" + LINE, "line 1, character 1 is not valid JSON"),
    (LINE + b"[1, 2]", "row 2 is not an object"),
    (LINE + LINE.replace(b'"x"', b'"y"'), "line 2 cannot be read: an object has the key 'y' twice"),
    (b"[" * 100_000, "cannot be read"),
    (b"[" + LINE.strip() + b"]\n[" + LINE.strip() + b"]", "goes on after its first JSON document"),
    (f"{json.dumps(LEAF)}\n\n{json.dumps(LEAF)}".encode(), "goes on after its first JSON document"),
    (b"[]", "has no examples"),
    (json.dumps(LEAF | {"num_samples": [2]}).encode(), '"num_samples" gives another number'),
    (json.dumps(LEAF | {"users": ["a", "b"]}).encode(), "name different users"),
    (json.dumps(LEAF | {"user_data": []}).encode(), "for each user"),
    (json.dumps(LEAF).replace("[0]", "[0, 1]").encode(), "client 'a': every array needs one row for each"),
    (json.dumps(LEAF).replace("2]]", "null]]").encode(), "client 'a', x[0, 1]: the value null is missing"),
    (pickle.dumps(ROWS), "is a Python pickle"),
    (lzma.compress(gzip.compress(LINE)), "is compressed twice"),
    (lzma.compress(LINE)[:40], "is damaged or cut short"),
    (gzip.compress(b"SQLite format 3\0"), "is compressed, and only text"),
    (b"\x93NUMPY\x01\x00", "is a single NumPy array"),
    (b"\n<!DOCTYPE html>", "is a web page"),
    (b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
    (bytes(range(256)), "is binary"),
]


@pytest.mark.parametrize(("content", "message"), REFUSED, ids=range(len(REFUSED)))
def test_a_file_that_cannot_be_read_is_named_for_what_it_is(tmp_path, content, message):
    (tmp_path / "data.csv").write_bytes(content)
    with pytest.raises(DataError, match=r"data\.csv.*" + re.escape(message)):
        open_clients(tmp_path / "data.csv", SCHEMA)


def test_other_files_in_the_same_containers(tmp_path):
    with zipfile.ZipFile(tmp_path / "book", "w") as archive:
        archive.writestr("xl/workbook.xml", "")
    with h5py.File(tmp_path / "weights", "w") as file:
        file["kernel"] = [1.0]
    sqlite3.connect(tmp_path / "shop").execute("CREATE TABLE orders (id)").connection.close()
    writers.write_sqlite(tmp_path / "empty", [])
    for name, message in {
        "book": "save the sheet as CSV",
        "weights": "no group examples/<client> as TFF's have, only 'kernel'",
        "shop": "not one of TFF's",
        "empty": "its table of examples has no rows",
    }.items():
        with pytest.raises(DataError, match=message):
            open_clients(tmp_path / name, SCHEMA)


def test_a_database_that_tff_wrote(tmp_path):
    import tensorflow_federated as tff

    columns = writers.by_client(ROWS)
    tff.simulation.datasets.save_to_sql_client_data(
        list(columns),
        lambda client: tf.data.Dataset.from_tensor_slices(columns[client]),
        str(tmp_path / "data"),
    )
    assert contents(open_clients(tmp_path / "data", SCHEMA)) == EXPECTED


def test_a_databases_splits_are_never_mixed(tmp_path):
    path = tmp_path / "data.sqlite"
    writers.write_sqlite(path, ROWS[:1], "test")
    writers.write_sqlite(path, ROWS, "train")
    assert contents(open_clients(f"{path}#train", SCHEMA)) == EXPECTED
    assert parsed(read_examples(f"{path}#test", SCHEMA))["y"] == [1]
    for name in (path, f"{path}#validation"):
        with pytest.raises(DataError, match="has the splits 'test', 'train'; choose one by adding #NAME"):
            open_clients(name, SCHEMA)


@pytest.mark.parametrize("kind", ["parquet", "json_lines", "leaf", "hdf5", "sqlite", "workbook", "bzip2_csv"])
@settings(derandomize=True, max_examples=60, deadline=None)
@given(share=st.floats(0, 1, exclude_max=True), byte=st.none() | st.sampled_from(b'\0\x01"[{,9\xff'))
def test_damage_never_crashes(tmp_path_factory, kind, share, byte):
    path = tmp_path_factory.mktemp("damaged") / "data"
    WRITERS[kind](path, ROWS)
    whole = path.read_bytes()
    places = [index for index, value in enumerate(whole) if value]
    place = places[int(share * len(places))]
    path.write_bytes(whole[:place] if byte is None else whole[:place] + bytes([byte]) + whole[place + 1 :])
    try:
        assert 1 <= len(parsed(read_examples(path, SCHEMA))["y"]) <= 3
    except DataError as problem:
        assert str(path) in str(problem)


def test_a_folders_tables_may_order_their_columns_differently(tmp_path):
    (tmp_path / "al.CSV").write_text("width,height,y\n1.234,2000,0\n")
    (tmp_path / "zoë.tsv.gz").write_bytes(gzip.compress(b"y\tHeight\twidth\n1\t-1.25\t0.5\n2\t4e-3\t3\n"))
    for name in ("README.txt", "Thumbs.db", "._al.csv", "~$al.csv"):
        (tmp_path / name).write_bytes(b"\0")
    clients = open_clients(tmp_path, SCHEMA)
    assert (contents(clients), clients.findings.warnings) == (EXPECTED, {})

    with pytest.raises(DataError, match="no column 'user'"):
        open_clients(tmp_path, SCHEMA, client_column="user")

    (tmp_path / "bo.ods").touch()
    (tmp_path / "cy.csv").write_text("width,height,y\n")
    (tmp_path / "test.csv").write_text("width,height,y\n1,2,0\n")
    warnings = " ".join(open_clients(tmp_path, SCHEMA).findings.warnings.values())
    assert all(part in warnings for part in ("'bo.ods'", "cy.csv has no examples", "'test'"))

    (tmp_path / "di.csv").write_text("width,depth,y\n1,2,0\n")
    with pytest.raises(DataError, match=r"di\.csv.*no column 'height'"):
        open_clients(tmp_path, SCHEMA)
    (tmp_path / "di.jsonl").touch()
    with pytest.raises(DataError, match="same client"):
        open_clients(tmp_path, SCHEMA)
