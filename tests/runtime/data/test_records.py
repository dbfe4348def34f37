import os
import re

import numpy as np
import pytest
import tensorflow as tf

from task_builder.runtime.data import (
    DataError,
    Split,
    encode_examples,
    open_clients,
    read_examples,
    write_records,
)
from task_builder.runtime.schema import ExampleSchema, Feature
from tests.runtime.data.samples import EXPECTED, SCHEMA, X, Y, contents

EXAMPLES = encode_examples(SCHEMA, {"x": X, "y": Y})


@pytest.fixture
def folder(tmp_path):
    write_records(tmp_path / "al.tfrecord", EXAMPLES[1:2])
    write_records(tmp_path / "zoë.tfrecords.gz", EXAMPLES[::2])
    return tmp_path


def record(**lists):
    example = tf.train.Example()
    for name, values in lists.items():
        feature = example.features.feature[name]
        (feature.float_list if isinstance(values[0], float) else feature.int64_list).value.extend(values)
    return example.SerializeToString()


def test_a_folder_with_stray_files(folder):
    for name in (".DS_Store", "._al.tfrecord", "Thumbs.db", "README", "labels.csv"):
        (folder / name).write_bytes(b"\0 not records, whatever it is")
    (folder / "_SUCCESS").touch()
    (folder / "old").mkdir()
    with tf.Graph().as_default():  # Reading must not need eager mode.
        clients = open_clients(folder, SCHEMA)
    assert contents(clients) == EXPECTED


def test_any_name_will_do_and_an_empty_file_is_a_client(folder):
    write_records(folder / "part-[0]*", [record(x=[1.0, 2.0], y=[1], extra=[5])])
    write_records(folder / "idle.tfrecord", [])
    clients = open_clients(folder, SCHEMA)
    assert {name: clients.count(i) for i, name in enumerate(clients.ids)} == {
        "al": 1,
        "idle": 0,
        "part-[0]*": 1,
        "zoë": 2,
    }


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (b"\xff\xff", "not a tf.train.Example"),
        (record(pixels=[1.0, 2.0], y=[1]), "no feature 'x', only 'pixels', 'y'"),
        (record(x=[1, 2], y=[1]), "stored as int64_list, but must be float_list"),
        (record(x=[1.0], y=[1]), "has 1 values, but the model takes 2"),
        (record(x=[1.0, np.nan], y=[1]), "value 1 of its feature 'x', nan, is missing"),
        (record(x=[1.0, 2.0], y=[2**40]), "outside the range"),
    ],
)
def test_records_are_checked_when_first_read(folder, bad, message):
    write_records(folder / "bo.tfrecord", [EXAMPLES[0], bad])
    clients = open_clients(folder, SCHEMA)
    with pytest.raises(DataError, match=r"bo\.tfrecord: record 2 .*" + re.escape(message)):
        clients.examples(1)


@pytest.mark.parametrize("name", ["a.tfrecord", "a.tfrecord.gz"])
def test_a_file_cut_short_is_refused(tmp_path, name):
    write_records(tmp_path / name, EXAMPLES[:1])
    whole = (tmp_path / name).read_bytes()
    for length in range(1, len(whole)):
        (tmp_path / name).write_bytes(whole[:length])
        with pytest.raises(DataError, match=name):
            open_clients(tmp_path, SCHEMA)


def test_a_record_whose_length_looks_like_gzip(tmp_path):
    schema = ExampleSchema((), Feature("y", "string", ()))
    (example,) = encode_examples(schema, {"y": [b"a" * (0x088B1F - 23)]})
    write_records(tmp_path / "a", [example])
    assert (tmp_path / "a").read_bytes().startswith(b"\x1f\x8b\x08")
    assert read_examples(tmp_path / "a", schema) == [example]


def test_paths_that_are_not_clients(folder):
    (folder / "empty").mkdir()
    os.mkfifo(folder / "pipe")
    for name, message in [
        ("empty", "has no TFRecord file"),
        ("absent", "No such file"),
        ("pipe", "a pipe"),
        ("al.tfrecord", "give a folder"),
    ]:
        with pytest.raises(DataError, match=message):
            open_clients(folder / name, SCHEMA)
    write_records(folder / "al.tfrecord.gz", EXAMPLES)
    with pytest.raises(DataError, match="same client"):
        open_clients(folder, SCHEMA)


def test_records_can_be_pooled_and_split(folder):
    clients = open_clients(folder, SCHEMA, split=Split(3))
    assert sorted(clients.examples(i) for i in range(3)) == sorted([example] for example in EXAMPLES)
    assert open_clients(folder / "zoë.tfrecords.gz", SCHEMA, split=Split(2)).ids == ["0", "1"]


def test_a_change_is_noticed(folder):
    clients = open_clients(folder, SCHEMA)
    assert open_clients(folder, SCHEMA).fingerprint == clients.fingerprint
    write_records(folder / "al.tfrecord", EXAMPLES)
    assert open_clients(folder, SCHEMA).fingerprint != clients.fingerprint
    with pytest.raises(DataError, match="changed"):
        clients.examples(0)


def test_a_failed_write_leaves_the_old_file(folder):
    with pytest.raises(TypeError):
        write_records(folder / "al.tfrecord", [EXAMPLES[0], None])
    assert len(os.listdir(folder)) == 2
    assert read_examples(folder / "al.tfrecord", SCHEMA) == EXAMPLES[1:2]
