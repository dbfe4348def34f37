"""What `export` may replace, and what it reads."""

import gzip
import os
import shutil
import tracemalloc

import numpy as np
import pytest
import tensorflow as tf

import task_builder
from task_builder import InputError
from task_builder.bundle.manifest import content_hash
from task_builder.models import export as writers
from tests import builds

pytestmark = pytest.mark.slow


def build(folder, model=None, name="test"):
    spec = builds.make_spec(more=f'population_name: "{name}"')
    return builds.build(folder, spec, model, targets=["odp"], skip_flex_ops_check=True)


def export(bundle, output, checkpoint=None):
    task_builder.export(bundle, checkpoint or bundle.path / "odp/training/checkpoint.ckp", output)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return build(tmp_path_factory.mktemp("export") / "bundle")


@pytest.fixture(autouse=True)
def at_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))


@pytest.mark.parametrize("name", ["m.keras", "m.h5", "m.npz", "m.tflite", "m"])
def test_an_earlier_export_is_replaced_and_keeps_its_mode(bundle, tmp_path, name):
    export(bundle, name)
    os.chmod(name, 0o700)
    first = os.stat(name).st_ino
    export(bundle, name)
    assert os.stat(name).st_ino != first and os.stat(name).st_mode & 0o777 == 0o700
    assert os.listdir() == [name]


def test_the_marked_forms_still_load(bundle):
    export(bundle, "m.npz")
    export(bundle, "m.tflite")
    model, x = builds.linear_model(), np.ones((1, builds.FEATURES), np.float32)
    np.testing.assert_array_equal(np.load("m.npz")["trainable/0"], model.get_weights()[0])
    (found,) = tf.lite.Interpreter("m.tflite").get_signature_runner()(x=x).values()
    np.testing.assert_allclose(found, model(x), rtol=1e-5)


@pytest.mark.parametrize("name", ["data.npz", "mine.keras", "mine.h5", "mine", "mine.tflite"])
def test_what_export_did_not_write_is_kept(bundle, tmp_path, name):
    if name == "data.npz":
        np.savez(name, x=np.ones((3, 5)), y=np.ones(3))
    elif name == "mine.tflite":
        (tmp_path / name).write_bytes(b"\x1c\0\0\0TFL3")
    else:
        builds.linear_model().save(name)
    before = content_hash(tmp_path / name)
    with pytest.raises(InputError, match="not a model that export wrote"):
        export(bundle, name)
    assert content_hash(tmp_path / name) == before


def test_an_export_is_kept_once_it_holds_a_users_file(bundle, tmp_path):
    export(bundle, "out")
    (tmp_path / "out/notes.txt").write_text("mine")
    for name in ("out", "out/notes.txt", "out/notes.txt/model.npz"):
        with pytest.raises(InputError, match="choose another --output"):
            export(bundle, name)
    assert (tmp_path / "out/notes.txt").read_text() == "mine"


def test_the_starting_model_and_another_tasks_export_are_kept(bundle, tmp_path):
    export(bundle, "start.keras")
    before = (tmp_path / "start.keras").read_bytes()
    spec = builds.make_spec(more="policies { model_release_policy { dp_total_epsilon: 100 } }")
    second = builds.build("second", spec, "start.keras", targets=["odp"], skip_flex_ops_check=True)
    with pytest.raises(InputError, match="the model that this task starts from"):
        export(second, "start.keras")
    with pytest.raises(InputError, match="not a model that export wrote for other"):
        export(build("other", name="other"), "start.keras")
    assert (tmp_path / "start.keras").read_bytes() == before


def test_no_bundle_is_written_into(bundle):
    shutil.copytree(bundle.path, "another")
    with pytest.raises(InputError, match="inside the bundle"):
        export(bundle, "another/model/m.npz")


def test_a_tilde_is_the_home_folder_and_a_slash_names_a_folder(bundle, tmp_path):
    shutil.copytree(bundle.path, "home/b")
    task_builder.export(bundle, "~/b/odp/training/checkpoint.ckp", "~/m.npz")
    with pytest.raises(InputError, match="names a folder"):
        export(bundle, "models.npz/")
    assert os.listdir() == ["home"] and (tmp_path / "home/m.npz").is_file()


def test_a_file_that_appears_meanwhile_is_kept_and_so_is_the_model(bundle, tmp_path, monkeypatch):
    def write(*arguments, write=writers.saving.write_weights):
        (tmp_path / "m.npz").write_text("mine")
        write(*arguments)

    monkeypatch.setattr(writers.saving, "write_weights", write)
    with pytest.raises(InputError, match=r"changed while the command ran.*m\.new\.npz"):
        export(bundle, "m.npz")
    assert (tmp_path / "m.npz").read_text() == "mine" and "trainable/0" in np.load("m.new.npz")


@pytest.mark.parametrize("zipped", [False, True])
def test_a_large_file_that_is_no_checkpoint_is_not_held_in_memory(bundle, zipped):
    export(bundle, "m.npz")  # So that no import is measured.
    size = 200 << 20
    with gzip.open("large", "wb", 1) if zipped else open("large", "wb") as file:
        file.write((bundle.path / "odp/training/checkpoint.ckp").read_bytes())
        file.seek(size)
        file.write(b"!")
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="not a single-file TensorFlow checkpoint"):
            export(bundle, "m.npz", "large")
        assert tracemalloc.get_traced_memory()[1] < size / 10
    finally:
        tracemalloc.stop()
