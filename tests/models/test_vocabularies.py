"""Lookup layers give Keras's values from every Keras 2 source, and are exported with their vocabularies."""

import numpy as np
import pytest
import tensorflow as tf

from task_builder.compiler.litert.export import checked_tflite
from task_builder.models.export import export_model
from task_builder.models.saving import save_model
from task_builder.models.screening import refuse_unsafe_model
from task_builder.models.vocabularies import Obstacle
from task_builder.support.diagnostics import TaskBuilderError
from tests.models.builders import layers, load, predict, refusal, sequential

pytestmark = pytest.mark.slow
TEXT = np.array([["Der Bär, der"], ["b"], [""], ["new words"]], object)
X = {"text": TEXT, "id": np.array([[2**40], [7], [0], [-5]])}


def adapted(layer, data=("der bär b", "der c")):
    layer.adapt(list(data))
    return layer


def with_every_kind(*, given_only=False, ngrams=(1, 2)):
    text, id_ = layers.Input((1,), dtype="string", name="text"), layers.Input((1,), dtype="int64", name="id")
    found = [
        layers.TextVectorization(vocabulary=["der", "der bär"], ngrams=ngrams, output_sequence_length=5)(
            text
        ),
        layers.StringLookup(vocabulary=["b", "c"], idf_weights=[2, 3], output_mode="tf_idf")(text),
        layers.IntegerLookup(vocabulary=[7, 2**40], mask_token=0, num_oov_indices=3)(id_),
    ]
    if not given_only:
        inner = [layers.Input((1,), dtype="string"), adapted(layers.TextVectorization(output_mode="tf_idf"))]
        found += [
            tf.keras.Sequential(inner)(text),
            adapted(layers.TextVectorization(split="character", output_sequence_length=9))(text),
            adapted(layers.StringLookup(output_mode="one_hot"), ["b", "é"])(text),
            adapted(layers.IntegerLookup(mask_token=0), [7, 7, -5])(id_),
        ]
    joined = layers.Concatenate()([tf.cast(each, tf.float32) for each in found])
    model = tf.keras.Model([text, id_], layers.Dense(2)(layers.Dense(3, trainable=False)(joined)))
    model.compile(loss="mse")
    return model


def in_keras(model, x):
    return model(tf.nest.map_structure(tf.constant, x)).numpy()


@pytest.mark.parametrize("name", ["m.keras", "m.h5", "saved", None])
def test_each_source_gives_keras_values_and_exports(name, tmp_path):
    source = original = with_every_kind(given_only=name == "m.h5")  # Keras cannot save the others as .h5.
    if name:
        original.save(source := tmp_path / name)
        refuse_unsafe_model(source)
    model = load(source, label_name="y")
    np.testing.assert_allclose(predict(model, X), in_keras(original, X), rtol=1e-5, atol=1e-6)
    assert [weight.ndim for weight in model.non_trainable] == [2, 1]  # The frozen Dense's, and no vocabulary.
    assert [each.on_device for each in model.lookups] == [
        each.on_device for each in load(original, label_name="y").lookups
    ]

    save_model(model, tmp_path / "bundle")
    output = tmp_path / "exported" / (name or "m.keras")
    export_model(tmp_path / "bundle", [2 * w for w in model.trainable], model.non_trainable, output)
    exported = tf.keras.models.load_model(output)
    np.testing.assert_allclose(in_keras(exported, X), 2 * in_keras(original, X), rtol=1e-5, atol=1e-6)


def test_tflite_holds_the_vocabularies(tmp_path):
    original = with_every_kind(ngrams=None)
    model = load(original, label_name="y")
    save_model(model, tmp_path)
    export_model(
        tmp_path, model.trainable, model.non_trainable, tmp_path / "m.tflite", convert=checked_tflite
    )
    run = tf.lite.Interpreter(str(tmp_path / "m.tflite")).get_signature_runner()
    (output,) = run(text=np.char.encode(TEXT.astype(str)), id=X["id"]).values()
    np.testing.assert_allclose(output, in_keras(original, X), rtol=1e-5, atol=1e-5)


def test_an_op_that_tflite_lacks_is_named(tmp_path):
    model = load(with_every_kind(given_only=True), label_name="y")
    save_model(model, tmp_path)
    with pytest.raises(TaskBuilderError, match="it has no op for StringNGrams\n"):
        export_model(
            tmp_path, model.trainable, model.non_trainable, tmp_path / "m.tflite", convert=checked_tflite
        )


def around(*members):
    pooled = [layers.Embedding(9, 2), layers.Lambda(lambda x: tf.reduce_sum(x, 1)), layers.Flatten()]
    return sequential(*members, *pooled, layers.Dense(1), shape=(1,), dtype="string", loss="mse")


def vectorizing(**options):
    return layers.TextVectorization(vocabulary=["der", "b"], name="odd", **options)


class Subclass(layers.StringLookup):
    pass


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: [vectorizing()], "gives sequences of any length"),
        (lambda: [vectorizing(ragged=True)], "ragged or sparse"),
        (lambda: [vectorizing(standardize=tf.strings.upper, output_sequence_length=2)], "a function as its"),
        (
            lambda: [layers.Lambda(tf.strings.lower), vectorizing(output_sequence_length=2)],
            "does not read an input",
        ),
        (lambda: [Subclass(vocabulary=["b"], name="odd")], "a class of your own"),
        (lambda: [layers.StringLookup(vocabulary=[b"\xff", b"b"], name="odd")], "not UTF-8"),
        (
            lambda: [
                layers.StringLookup(vocabulary=["b"]),
                layers.IntegerLookup(vocabulary=[5], oov_token=3, invert=True, name="odd"),
            ],
            "gives tokens and not ids",
        ),
    ],
)
def test_what_no_device_can_do_still_runs_in_tensorflow(make, expected):
    original = around(*make())
    model = load(original)
    np.testing.assert_allclose(predict(model, TEXT), in_keras(original, TEXT), rtol=1e-5, atol=1e-7)
    obstacle = model.lookups[-1].on_device
    assert model.lookups[-1].layer == "odd" and isinstance(obstacle, Obstacle) and expected in obstacle.found


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: [layers.Flatten(), layers.StringLookup(vocabulary=["b"])], None),
        (lambda: [layers.TimeDistributed(layers.StringLookup(vocabulary=["b"]))], "does not read an input"),
        (lambda: [vectorizing(output_sequence_length=3)], "takes a batch of shape (None, 2, 1)"),
    ],
)
def test_a_device_applies_a_vocabulary_only_to_a_whole_example(make, expected):
    members = *make(), layers.Embedding(4, 1), layers.Flatten()
    original, x = sequential(*members, shape=(2, 1), dtype="string", loss="mse"), TEXT.reshape(2, 2, 1)
    model = load(original)
    np.testing.assert_allclose(predict(model, x), in_keras(original, x))
    (lookup,) = model.lookups
    assert expected in lookup.on_device.found if expected else lookup.on_device.shape == (2, 1)


def test_an_unknown_token_fails_where_keras_fails():
    model = load(around(layers.StringLookup(vocabulary=["b"], num_oov_indices=0, output_mode="one_hot")))
    predict(model, TEXT[1:2])
    with pytest.raises(tf.errors.InvalidArgumentError, match="token_not_in_the_vocabulary"):
        predict(model, TEXT)


def test_a_vocabulary_file_is_read_only_by_the_users_own_keras(tmp_path):
    (tmp_path / "words.txt").write_text("c\nb\n")
    original = around(layers.StringLookup(vocabulary=str(tmp_path / "words.txt"), name="odd"))
    assert load(original).lookups[0].on_device.tokens == ("c", "b")
    plain = [original.layers[0], layers.Embedding(3, 1), layers.Flatten()]
    sequential(*plain, shape=(1,), dtype="string", loss="mse").save(tmp_path / "m.keras")
    assert "the layer 'odd' is in the file" in refusal(tmp_path / "m.keras").message


def test_a_vocabulary_that_is_missing_or_that_the_file_garbles_is_refused(tmp_path):
    assert (
        "the vocabulary of the layer 'odd' is empty"
        in refusal(around(layers.StringLookup(name="odd"))).message
    )
    layer = adapted(
        layers.TextVectorization(split="character", output_sequence_length=2, name="odd"), ["a\nb"]
    )
    members = layer, layers.Embedding(5, 1), layers.Flatten()
    sequential(*members, shape=(1,), dtype="string", loss="mse").save(tmp_path / "m.keras")
    assert "the layer 'odd' has a token with a line break" in refusal(tmp_path / "m.keras").message
