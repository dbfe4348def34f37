"""Tables as pandas, R and spreadsheets save them, and what must not pass in silence."""

import json
import re
import zipfile

import numpy as np
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from task_builder.runtime.data import (
    DataError,
    DataSettings,
    Split,
    encode_examples,
    open_clients,
    read_examples,
    text,
    write_records,
)
from tests.runtime.data import writers
from tests.runtime.data.samples import SCHEMA, contents, parsed

ROWS = [{"client": "al", "x0": 0.5, "x1": 2, "y": 1}, {"client": "bo", "x0": 1.5, "x1": 3, "y": 0}]
EXPECTED = {"al": {"x": [[0.5, 2]], "y": [1]}, "bo": {"x": [[1.5, 3]], "y": [0]}}
POOLED = {"x": [[0.5, 2], [1.5, 3]], "y": [1, 0]}
BY_COLUMN = {name: {str(i): row[name] for i, row in enumerate(ROWS)} for name in ROWS[0]}
FORMS = {
    "pandas's columns": json.dumps(BY_COLUMN),
    "indented": json.dumps(BY_COLUMN, indent=2),
    "pandas's index": json.dumps(dict(zip(["first", "second"], ROWS, strict=True))),
    "pandas's table": json.dumps({"schema": {"fields": []}, "data": ROWS}),
    "write.table": '"client" "x0" "x1" "y"\n"1" "al" 0.5 2 1\n"2" "bo" 1.5 3 0\n',
    "a title in quotes": '"My study" "spring"\nclient,x0,x1,y\nal,0.5,2,1\nbo,1.5,3,0\n',
    "a long note": f"client,x0,x1,y,note\nal,0.5,2,1,{'n' * 200_000}\nbo,1.5,3,0,\n",
}


@pytest.mark.parametrize("form", FORMS)
def test_a_form_gives_the_plain_table_s_examples(tmp_path, form):
    (tmp_path / "data").write_text(FORMS[form])
    clients = open_clients(tmp_path / "data", SCHEMA)
    assert (contents(clients), clients.findings.warnings) == (EXPECTED, {})


def test_pandas_s_na_is_missing(tmp_path):
    (tmp_path / "data").write_text("x0,x1,y\n0.5,<NA>,1\n1.5,3,0\n")
    assert (
        parsed(read_examples(tmp_path / "data", SCHEMA, settings=DataSettings(fill_missing={"x1": "2"})))
        == POOLED
    )


def test_without_a_header_the_last_column_is_the_label_unless_the_spec_names_one(tmp_path):
    (path := tmp_path / "data").write_text("0.5,2,1\n1.5,3,0\n")
    told = []
    assert parsed(read_examples(path, SCHEMA, warn=told.append)) == POOLED and "having no header" in told[0]
    path.write_text("1,al,0.5,2\n0,bo,1.5,3\n")
    settings = DataSettings(
        label_column="column_1", client_column="column_2", input_columns=("column_3", "column_4")
    )
    assert contents(open_clients(path, SCHEMA, settings=settings)) == EXPECTED
    with pytest.raises(DataError, match="has no header"):
        read_examples(path, SCHEMA, settings=settings, at_site=True)


@pytest.mark.parametrize(
    ("writer", "client"),
    [
        ("csv", "1.2345678901234568e+18"),
        ("csv", "1.23457E+15"),
        ("csv", "1e+16"),
        ("csv", "9007199254740992.0"),
        ("parquet", 2.0**53),
        ("json_lines", 1e18),
        ("workbook", 1234567890123450),
    ],
)
def test_a_rounded_id_is_refused(tmp_path, writer, client):
    writers.WRITERS[writer](tmp_path / "data", [row | {"client": client} for row in ROWS])
    with pytest.raises(DataError, match="has rounded, which merges clients"):
        open_clients(tmp_path / "data", SCHEMA)
    assert open_clients(tmp_path / "data", SCHEMA, split=Split(1)).count(0) == 2


def test_an_exact_id_is_kept_in_any_form(tmp_path):
    ids = ["1.000000000000000000e+00", "1.1e+07", "1000000000000001.0", "1E+05"]
    writers.write_csv(tmp_path / "data", [ROWS[0] | {"client": each} for each in ids])
    assert list(open_clients(tmp_path / "data", SCHEMA).ids) == sorted(ids)


def test_pandas_s_index_is_no_input(tmp_path):
    rows = [{"pid": 907, "client": "al", "a": 5, "y": 1}]
    (tmp_path / "data").write_text(
        json.dumps({"schema": {"fields": [], "primaryKey": ["pid"]}, "data": rows})
    )
    with pytest.raises(DataError, match="'pid' is left out as an index"):
        open_clients(tmp_path / "data", SCHEMA)


def test_partitions_make_up_no_client_and_merge_none(tmp_path):
    table = pyarrow.Table.from_pylist(ROWS).drop(["client"])
    for name in ("client=%E8", "client=%E9"):
        (tmp_path / name).mkdir()
        pyarrow.parquet.write_table(table, tmp_path / name / "0.parquet")
    assert len(open_clients(tmp_path, SCHEMA).ids) == 2
    pyarrow.parquet.write_table(table, tmp_path / "part-0.parquet")
    with pytest.raises(DataError, match=r"part-0\.parquet has no column 'client'"):
        open_clients(tmp_path, SCHEMA)


def test_a_float_is_an_id_only_while_it_is_exact(tmp_path):
    def ids(*owners):
        np.savez(tmp_path / "data.npz", client=np.array(owners, np.float32), **POOLED)
        return list(open_clients(tmp_path / "data.npz", SCHEMA).ids)

    assert ids(7, 2**24 - 1) == ["16777215", "7"]
    with pytest.raises(DataError, match="has rounded"):
        ids(7, 2**24 + 1)


def test_a_file_without_the_client_column_that_its_neighbours_have_is_named(tmp_path):
    (tmp_path / "b.csv").write_text("x0,x1,y\n1.5,3,0\n")
    settings = DataSettings(client_column="site")
    assert list(open_clients(tmp_path, SCHEMA, settings=settings).ids) == ["b"]
    (tmp_path / "a.csv").write_text("site,x0,x1,y\nal,0.5,2,1\n")
    with pytest.raises(DataError, match=r"b\.csv has no column 'site', which a\.csv has"):
        open_clients(tmp_path, SCHEMA, settings=settings)


def test_a_partition_s_files_are_no_clients_and_its_name_replaces_no_column(tmp_path):
    (folder := tmp_path / "year=2020" / "x0=9").mkdir(parents=True)
    table = pyarrow.Table.from_pylist(ROWS)
    pyarrow.parquet.write_table(table, folder / "part-0")
    assert contents(open_clients(tmp_path, SCHEMA)) == EXPECTED
    pyarrow.parquet.write_table(table.drop(["client"]), folder / "part-0")
    with pytest.raises(DataError, match="no column 'client'"):
        open_clients(tmp_path, SCHEMA)
    (folder / "more.csv").write_text("x0,x1,y\n")
    with pytest.raises(DataError, match=r"more\.csv is in a partition"):
        open_clients(tmp_path, SCHEMA)


def test_one_of_several_sheets_must_be_named(tmp_path):
    writers.write_workbook(path := tmp_path / "book.xlsx", ROWS)
    book = openpyxl.load_workbook(path)
    book["Empty"].append(["Notes"])
    book["Sheet"].append(["cy", 1, "=B4+1", 0])  # No program has worked it out.
    book.save(path)
    with pytest.raises(DataError, match=re.escape("2 sheets with cells ('Sheet', 'Empty')")):
        open_clients(path, SCHEMA)
    with pytest.raises(DataError, match="no sheet 'Other'"):
        open_clients(f"{path}#Other", SCHEMA)
    with pytest.raises(DataError, match="row 6 has a formula with no saved value"):
        open_clients(f"{path}#Sheet", SCHEMA)
    assert parsed(read_examples(f"{path}#Sheet", SCHEMA, at_site=True)) == POOLED


def test_an_archive_beside_tfrecord_files_is_not_opened(tmp_path):
    write_records(tmp_path / "al.tfrecord", encode_examples(SCHEMA, EXPECTED["al"]))
    (tmp_path / "backup.zip").write_bytes(b"PK\x03\x04 cut short")
    assert contents(open_clients(tmp_path, SCHEMA)) == {"al": EXPECTED["al"]}


def test_a_zip_file_of_two_tables_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        for name in ("train.csv", "test.csv"):
            archive.writestr(name, "client,x0,x1,y\nal,0.5,2,1\n")
    with pytest.raises(DataError, match="nor just one table"):
        open_clients(tmp_path / "data.zip", SCHEMA)


@pytest.mark.parametrize("kind", ["csv", "jsonl"])
@pytest.mark.parametrize("size", [5000, 12_345])
def test_a_line_past_the_limit_is_refused_and_costs_a_site_only_that_row(tmp_path, monkeypatch, kind, size):
    monkeypatch.setattr(text, "LONGEST_LINE", 5000)
    {"csv": writers.write_csv, "jsonl": writers.write_json_lines}[kind](
        path := tmp_path / f"data.{kind}", ROWS
    )
    *first, last = path.read_text().splitlines()
    path.write_text("\n".join([*first, "1" * size, last]))
    with pytest.raises(
        DataError, match=f"line {len(first) + 1} is longer than the limit of 5,000 characters"
    ):
        open_clients(path, SCHEMA)
    told = []
    assert parsed(read_examples(path, SCHEMA, at_site=True, warn=told.append)) == POOLED
    assert "1 of 3 rows" in told[0]
