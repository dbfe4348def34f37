import gzip
import io
import pickle
import shutil
import zipfile

import hypothesis
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st

from task_builder.support.diagnostics import InputError
from tests.models.builders import layers, load, refusal, sequential

pytestmark = pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    keras_model = sequential(layers.Dense(2), loss="mse")
    for name in ("model.keras", "model.h5", "saved"):
        keras_model.save(str(folder / name))
    keras_model.save_weights(str(folder / "weights.h5"))
    tf.saved_model.save(tf.Module(), str(folder / "serving"))
    np.savez(folder / "arrays.npz", np.zeros(1))
    (folder / "empty").mkdir()
    return folder


def zipped(*names):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name in names:
            archive.writestr(zipfile.ZipInfo(name), "")
    return content.getvalue()


@pytest.mark.parametrize(
    ("expected", "content"),
    {
        "an empty file": b"",
        "it is a PyTorch file": zipped("model/data.pkl", "model/data/0", "model/version"),
        "a PyTorch file": pickle.dumps(0x1950A86A20F9469CFC6C, protocol=2),
        "a Python pickle": pickle.dumps({}),
        "a gzip archive": gzip.compress(b"model", mtime=0),
        "a TFLite model": b"\x1c\0\0\0TFL3",
        "a Git LFS pointer": b"version https://git-lfs",
        "that Keras did not write": zipped("folder/saved_model.pb"),
        "cannot be read": zipped("config.json", "metadata.json"),
        "an unknown kind": b"population_name: 'p'",
    }.items(),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_foreign_file_is_named(expected, content, tmp_path):
    (tmp_path / "model.keras").write_bytes(content)
    diagnostic = refusal(tmp_path / "model.keras")
    assert expected in diagnostic.message and diagnostic.location.file == str(tmp_path / "model.keras")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("absent", "does not exist"),
        ("empty", "an empty folder"),
        (".", "a folder with no saved_model.pb"),
        ("saved/saved_model.pb", "one file of a SavedModel"),
        ("serving", "a SavedModel for serving"),
        ("weights.h5", "no layers"),
        ("arrays.npz", "a NumPy archive"),
    ],
)
def test_a_near_miss_is_named(files, name, expected):
    assert expected in refusal(files / name).message


@pytest.mark.parametrize(
    "name",
    [
        "model.keras",
        "model.h5",
        "saved/saved_model.pb",
        "saved/keras_metadata.pb",
        "saved/variables/variables.index",
        "saved/variables/variables.data-00000-of-00001",
    ],
)
def test_a_truncated_file_gets_one_message(files, name, tmp_path):
    shutil.copytree(files, tmp_path, dirs_exist_ok=True)
    content = (files / name).read_bytes()
    (tmp_path / name).write_bytes(content[: len(content) // 2])
    diagnostic = refusal(tmp_path / name.split("/")[0])
    assert "again" in diagnostic.help and diagnostic.message.isprintable()


@hypothesis.settings(derandomize=True, max_examples=40, deadline=None, database=None)
@hypothesis.given(place=st.floats(0, 1, exclude_max=True), flip=st.integers(1, 255))
def test_a_damaged_archive_is_refused_or_read_correctly(files, place, flip):
    content = bytearray((files / "model.keras").read_bytes())
    content[int(place * len(content))] ^= flip
    (files / "damaged.keras").write_bytes(content)
    try:
        model = load(files / "damaged.keras")
    except InputError as refused:
        assert len(refused.diagnostics) == 1
    else:
        np.testing.assert_equal(model.trainable, load(files / "model.keras").trainable)
