import collections

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from task_builder.compiler.litert.export import checked_tflite
from task_builder.models.export import export_model
from task_builder.models.functional.tracing import save_functional_model
from task_builder.models.saving import save_model
from task_builder.models.screening import refuse_unsafe_model
from task_builder.runtime.schema import Feature
from task_builder.support.diagnostics import InputError
from tests.models.builders import (
    NAMED_X,
    assert_trains_like_keras,
    floats,
    layers,
    load,
    loss_and_gradients,
    named_model,
    predict,
    refusal,
    sequential,
)
from tests.outside import SHARED

pytestmark = pytest.mark.slow
SAMPLE = SHARED / "odp-sample" / "keras_model"
OFFSET = tf.constant([[1.0], [2.0]])
X = {"z-a": floats(3, 2), "b-a": floats(4, 2)[1:]}


def by_hand(predict_fn=None, label_shape=(None, 1)):
    """Has two inputs of one shape out of order, a captured constant, and a weight that is not trained."""

    def linear(weights, x, training=True):
        (kernel,), (scale,) = weights
        return (x["z-a"] @ kernel + x["b-a"] @ OFFSET) * scale * (2.0 if training else 1.0)

    spec = collections.OrderedDict((name, tf.TensorSpec([None, 2])) for name in X)
    return tff.learning.models.FunctionalModel(
        initial_weights=((np.float32([[3], [5]]),), (np.float32(0.5),)),
        predict_on_batch_fn=tf.function(predict_fn or linear),
        loss_fn=tf.function(lambda output, label, sample_weight=None: tf.reduce_mean((output - label) ** 2)),
        input_spec=(spec, tf.TensorSpec(label_shape)),
    )


def saved(functional, path):
    save_functional_model(functional, path)
    return path


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_model_written_by_hand(on_disk, tmp_path):
    source = saved(by_hand(), tmp_path / "model").rename(tmp_path / "model [1]") if on_disk else by_hand()
    model = load(source, "huber", label_name="t")
    expected = (X["z-a"] @ [[3], [5]] + X["b-a"] @ [[1], [2]]) * 0.5
    np.testing.assert_allclose(predict(model, X), expected, rtol=1e-6)
    loss, (gradient,) = loss_and_gradients(model, X, np.zeros((3, 1), np.float32))
    np.testing.assert_allclose(loss, np.mean(4 * expected**2), rtol=1e-6)
    np.testing.assert_allclose(gradient, X["z-a"].T @ expected * 4 / 3, rtol=1e-5)
    assert list(model.batch_spec[0]) == ["z-a", "b-a"]
    assert [found.field for found in model.warnings] == ["model.loss"]


def test_a_loop_from_keras_is_differentiated(tmp_path):
    loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    def make():
        return sequential(layers.SimpleRNN(2), layers.Dense(3), shape=(3, 2), loss=loss)

    spec = tf.TensorSpec([None, 3, 2]), tf.TensorSpec([None, 1], tf.int64)
    model = load(saved(tff.learning.models.functional_model_from_keras(make(), loss, spec), tmp_path))
    assert model.outputs[0].logits is True
    # TFF's conversion leaves the Keras model that it was given unusable, so the reference is made again.
    assert_trains_like_keras(model, make(), floats(2, 3, 2), np.array([[2], [0]]))


def test_a_label_that_would_be_broadcast_is_reported_with_both_shapes():
    message = refusal(by_hand(label_shape=(None, 5)), label_name="t").message
    assert "(None, 5)" in message and "(None, 1)" in message


def test_a_model_that_writes_a_file_is_refused_and_never_run(tmp_path):
    def writes(weights, x, training=True):
        tf.io.write_file(str(tmp_path / "written"), "text")
        return x["z-a"] @ weights[0][0]

    folder = saved(by_hand(writes), tmp_path / "model")
    assert "'WriteFile'" in refusal(folder, label_name="t").message
    with pytest.raises(InputError, match="'WriteFile'"):
        refuse_unsafe_model(folder)
    assert not (tmp_path / "written").exists()


def test_tff_loads_an_exported_model(tmp_path):
    save_model(load(by_hand(), label_name="t"), tmp_path / "bundle")
    export_model(tmp_path / "bundle", [np.float32([[1], [0]])], [np.float32(1)], tmp_path / "out")
    refuse_unsafe_model(tmp_path / "out")
    exported = tff.learning.models.load_functional_model(str(tmp_path / "out"))
    x = collections.OrderedDict((name, tf.constant(value)) for name, value in X.items())
    output = exported.predict_on_batch(exported.initial_weights, x, training=False)
    np.testing.assert_allclose(output, X["z-a"][:, :1] + X["b-a"] @ [[1], [2]], rtol=1e-6)


def test_it_exports_to_tflite(tmp_path):
    save_model(load(by_hand(), label_name="t"), tmp_path)
    weights = [np.float32([[1], [0]])], [np.float32(1)]
    export_model(tmp_path, *weights, tmp_path / "m.tflite", convert=checked_tflite)
    (output,) = tf.lite.Interpreter(str(tmp_path / "m.tflite")).get_signature_runner()(**X).values()
    np.testing.assert_allclose(output, X["z-a"][:, :1] + X["b-a"] @ [[1], [2]], rtol=1e-6)


def test_tff_takes_a_batch_spec_with_hyphens():
    model = load(named_model(), label_name="clicked")

    @tff.tensorflow.computation(tff.SequenceType(tff.types.tensorflow_to_type(model.batch_spec)))
    def total_loss(batches):
        def add(total, batch):
            return total + model.score(model.trainable, (), batch, training=True).loss

        return batches.reduce(0.0, add)

    assert all(f"{name}=" in str(total_loss.type_signature) for name in NAMED_X)


@pytest.mark.skipif(not SAMPLE.exists(), reason="ODP's sample model is not beside the checkout")
def test_odp_sample_predicts_as_tff_does():
    refuse_unsafe_model(SAMPLE)
    model, reference = load(SAMPLE), tff.learning.models.load_functional_model(str(SAMPLE))
    x, y = floats(3, 784), np.array([[0], [1], [1]])
    expected = reference.predict_on_batch(reference.initial_weights, tf.constant(x))
    np.testing.assert_allclose(predict(model, x), expected, atol=1e-6)
    np.testing.assert_allclose(
        loss_and_gradients(model, x, y)[0], reference.loss(expected, tf.constant(y)), atol=1e-6
    )
    assert model.schema.features == (Feature("x", "float32", (784,)), Feature("y", "int64", (1,)))
