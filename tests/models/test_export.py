import numpy as np
import pytest
import tensorflow as tf

from task_builder.compiler.litert.export import checked_tflite
from task_builder.models.export import export_model
from task_builder.models.saving import save_model
from task_builder.support.diagnostics import InputError
from tests.models.builders import NAMED_X, floats, layers, load, named_model, sequential

X = floats(3, 4)


@pytest.fixture(scope="module")
def keras_model():
    return sequential(layers.Dense(3, trainable=False), layers.Dropout(0.5), layers.Dense(2), loss="mse")


@pytest.fixture
def export(keras_model, tmp_path):
    """Exports the model with its trainable weights doubled, which doubles its output."""
    model = load(keras_model)
    save_model(model, tmp_path / "bundle")

    def run(name, trainable=None, **options):
        trainable = trainable or [2 * weight for weight in model.trainable]
        export_model(tmp_path / "bundle", trainable, model.non_trainable, tmp_path / name, **options)
        return tmp_path / name

    return run


def run_tflite(path, inputs):
    (output,) = tf.lite.Interpreter(str(path)).get_signature_runner()(**inputs).values()
    return output


def test_the_same_file_gives_the_same_folder(keras_model, tmp_path):
    keras_model.save(tmp_path / "model.keras")
    for name in ("first", "second"):
        save_model(load(tmp_path / "model.keras"), tmp_path / name)
    first, second = (
        {f.name: f.read_bytes() for f in (tmp_path / name).iterdir()} for name in ("first", "second")
    )
    assert first == second
    kernel = keras_model.get_weights()[0].tobytes()
    assert [name for name, content in first.items() if kernel in content] == ["weights.npz"]


@pytest.mark.parametrize("name", ["out.keras", "out.H5", "new/out.v2"])
def test_a_model_from_memory_exports_in_any_keras_2_form(export, keras_model, name, tmp_path):
    exported = tf.keras.models.load_model(export(name))
    np.testing.assert_allclose(exported(X), 2 * keras_model(X), rtol=1e-6)
    assert not list(tmp_path.rglob(".export-*"))


def test_a_saved_model_is_written_and_read_with_brackets_in_the_temporary_folder(
    export, keras_model, tmp_path, monkeypatch
):
    (tmp_path / "job [1]").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "job [1]"))
    np.testing.assert_allclose(load(export("out")).trainable[0], 2 * keras_model.trainable_weights[0])


def test_npz(export, keras_model):
    arrays = np.load(export("out.npz"))
    assert list(arrays) == ["trainable/0", "trainable/1", "non_trainable/0", "non_trainable/1"]
    np.testing.assert_array_equal(arrays["trainable/0"], 2 * keras_model.trainable_weights[0])


def test_tflite(export, keras_model):
    output = run_tflite(export("out.tflite", convert=checked_tflite), {"x": X})
    np.testing.assert_allclose(output, 2 * keras_model(X), rtol=1e-5)


def test_tflite_with_named_inputs(tmp_path):
    keras_model = named_model()
    model = load(keras_model, label_name="clicked")
    save_model(model, tmp_path)
    export_model(tmp_path, model.trainable, [], tmp_path / "out.tflite", convert=checked_tflite)
    output = run_tflite(tmp_path / "out.tflite", NAMED_X)
    np.testing.assert_allclose(output, keras_model(NAMED_X), rtol=1e-5)


def test_a_model_with_python_code_exports_as_a_saved_model(tmp_path):
    keras_model = sequential(layers.Lambda(lambda x: x**2), layers.Dense(2), loss="mse")
    model = load(keras_model)
    save_model(model, tmp_path / "bundle")
    export_model(tmp_path / "bundle", model.trainable, [], tmp_path / "out")
    np.testing.assert_allclose(tf.saved_model.load(str(tmp_path / "out"))(X), keras_model(X), rtol=1e-6)
    with pytest.raises(InputError, match=r"cannot be exported as a \.keras file"):
        export_model(tmp_path / "bundle", model.trainable, [], tmp_path / "out.keras")


def test_wrong_weights_leave_an_earlier_export_alone(export):
    before = export("out.npz").read_bytes()
    with pytest.raises(InputError, match="1 trainable weights, and the model has 2"):
        export("out.npz", [np.zeros((3, 2))])
    with pytest.raises(InputError, match=r"weight 1 is float64 of shape \(5,\).*\(2,\)"):
        export("out.npz", [np.zeros((3, 2)), np.zeros(5)])
    assert export("out.npz").read_bytes() == before
