"""Writes the same examples in each format, with that format's own library. `rows` are dicts with a "client"."""

import bz2
import contextlib
import csv
import gzip
import json
import lzma
import sqlite3
import zipfile

import h5py
import numpy as np
import openpyxl
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import tensorflow as tf


def by_client(rows):
    """Each client's columns."""
    clients = {}
    for row in rows:
        for name, value in row.items():
            if name != "client":
                clients.setdefault(row["client"], {}).setdefault(name, []).append(value)
    return clients


def flat(row):
    cells = {}
    for name, value in row.items():
        is_list = isinstance(value, list)
        cells |= (
            {f"{name}{i}": each for i, each in enumerate(np.ravel(value).tolist())}
            if is_list
            else {name: value}
        )
    return cells


def write_csv(path, rows):
    with open(path, "w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(flat(rows[0])))
        writer.writeheader()
        writer.writerows(map(flat, rows))


def write_csv_folder(path, rows):
    path.mkdir()
    for client in by_client(rows):
        own = [{k: v for k, v in row.items() if k != "client"} for row in rows if row["client"] == client]
        write_csv(path / f"{client}.csv", own)


def write_parquet(path, rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=2)


def write_partitions(path, rows):
    pyarrow.parquet.write_to_dataset(pyarrow.Table.from_pylist(rows), path, ["client"], use_threads=False)


def write_feather(path, rows):
    pyarrow.feather.write_feather(pyarrow.Table.from_pylist(rows), path, chunksize=2)


def write_workbook(path, rows):
    def cell(value):
        """As text, if a spreadsheet's 15 digits cannot hold it."""
        return (
            value
            if isinstance(value, str) or (str(value) != "-0.0" and float(f"{value:.15g}") == value)
            else str(value)
        )

    book, names = openpyxl.Workbook(), list(flat(rows[0]))
    for row in (["A title"], [], names, *([cell(flat(row)[name]) for name in names] for row in rows)):
        book.active.append(row)
    book.create_sheet("Empty")
    with open(path, "wb") as file:
        book.save(file)


def write_zipped_csv(path, rows):
    write_csv(path, rows)
    content = path.read_bytes()
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("data.csv", content)
        archive.writestr("__MACOSX/._data.csv", b"\0")


def write_bzip2_csv(path, rows):
    write_csv(path, rows)
    path.write_bytes(bz2.compress(path.read_bytes()))


def write_xz_split_json(path, rows):
    document = {
        "columns": list(rows[0]),
        "index": list(range(len(rows))),
        "data": [[r[n] for n in rows[0]] for r in rows],
    }
    path.write_bytes(lzma.compress(json.dumps(document).encode()))


def write_parquet_parts(path, rows):
    path.mkdir()
    (path / "_SUCCESS").touch()
    write_parquet(path / "part-0.parquet", rows[:1])
    write_parquet(path / "part-1.parquet", [flat(row) for row in rows[1:]])


def write_json_lines(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")


def write_gzipped_json_array(path, rows):
    path.write_bytes(gzip.compress(json.dumps(rows, indent=1).encode()))


def write_npz(path, rows):
    with open(path, "wb") as file:
        np.savez(file, **{name: [row[name] for row in rows] for name in rows[0]})


def write_leaf(path, rows):
    users = by_client(rows)
    counts = [sum(row["client"] == user for row in rows) for user in users]
    path.write_text(json.dumps({"users": list(users), "num_samples": counts, "user_data": users}))


def write_hdf5(path, rows):
    with h5py.File(path, "w") as file:
        for client, columns in by_client(rows).items():
            for name, values in columns.items():
                file[f"examples/{client}/{name}"] = values


def example_of(row):
    example = tf.train.Example()
    for name in row.keys() - {"client"}:
        values, feature = np.ravel(np.array(row[name], object)).tolist(), example.features.feature[name]
        if isinstance(values[0], str):
            feature.bytes_list.value.extend(map(str.encode, values))
        else:
            (feature.float_list if isinstance(values[0], float) else feature.int64_list).value.extend(values)
    return example.SerializeToString(deterministic=True)


def write_sqlite(path, rows, split="train"):
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute(
            "CREATE TABLE IF NOT EXISTS examples (split_name TEXT, client_id TEXT, serialized_example_proto BLOB)"
        )
        database.execute("CREATE TABLE IF NOT EXISTS client_metadata (client_id, split_name, num_examples)")
        for row in rows:
            database.execute("INSERT INTO examples VALUES (?, ?, ?)", (split, row["client"], example_of(row)))
        for client in by_client(rows):
            count = sum(row["client"] == client for row in rows)
            database.execute("INSERT INTO client_metadata VALUES (?, ?, ?)", (client, split, count))


WRITERS = {
    name.removeprefix("write_"): value for name, value in globals().items() if name.startswith("write_")
}
