"""An exported .tflite file against Keras, in LiteRT and in LiteRT.js; and the check that refuses a wrong one."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

from task_builder.compiler.litert import export_check, rewrite
from task_builder.compiler.litert.export import checked_tflite
from task_builder.models.export import export_model
from task_builder.models.inference import read_predictor
from task_builder.models.saving import save_model
from task_builder.support.diagnostics import TaskBuilderError
from tests.chromium import chromium, client_page
from tests.models.builders import floats, layers, load, sequential

pytestmark = pytest.mark.slow
IDS = np.array([[3, 1, 0], [4, 4, 2], [1, 0, 0]])
# The layers, and a batch.
CASES = {
    "softplus": (lambda: [layers.Dense(2, "softplus")], 200 * floats(3, 4)),
    "group normalization": (
        lambda: [layers.Conv2D(4, 2), layers.GroupNormalization(2), layers.Flatten()],
        floats(3, 4, 4, 2),
    ),
    "gelu": (lambda: [layers.Dense(3, "gelu"), layers.LayerNormalization()], floats(3, 4)),
    "ids in int64": (lambda: [layers.Embedding(5, 2, mask_zero=True), layers.GRU(2)], IDS),
    "ids in floats": (lambda: [layers.Embedding(5, 2), layers.Flatten()], np.float32(IDS)),
    "counts of ids": (lambda: [layers.CategoryEncoding(5, "count"), layers.Dense(2)], np.int32(IDS)),
    "each step": (lambda: [layers.TimeDistributed(layers.Dense(2, "relu"))], floats(3, 2, 4)),
}
_IN_BROWSER = """async ({values, isWhole}) => {
  const { Program } = await import("/task_builder/program.js");
  const { liteRtOnPage } = await import("/task_builder/litert_on_page.js");
  const program = await Program.compile(await (await fetch("/model.tflite")).bytes(), await liteRtOnPage());
  const x = isWhole ? new Int32Array(values) : new Float32Array(values);
  return Array.from((await program.call("serving_default", { x })).output_0);
}"""


def exported(keras_model, folder):
    model = load(keras_model, "mean_squared_error", label_name="y")
    save_model(model, folder)
    export_model(folder, model.trainable, model.non_trainable, folder / "m.tflite", convert=checked_tflite)
    return (folder / "m.tflite").read_bytes()


def made(name):
    members, x = CASES[name]
    return sequential(*members(), shape=x.shape[1:], dtype=x.dtype.name)


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    @functools.cache
    def of(name):
        keras_model, x = made(name), CASES[name][1]
        given = np.int32(x) if x.dtype.kind == "i" else x
        return exported(keras_model, tmp_path_factory.mktemp("export")), given, keras_model(x).numpy()

    return of


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


@pytest.mark.parametrize("name", CASES)
def test_litert_gives_keras_predictions_for_any_batch(case, name):
    flatbuffer, x, expected = case(name)
    predict = Interpreter(model_content=flatbuffer).get_signature_runner()
    for count in (3, 1, 2):
        np.testing.assert_allclose(predict(x=x[:count])["output_0"], expected[:count], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_litert_js_gives_keras_predictions(case, browser, name):
    flatbuffer, x, expected = case(name)
    with client_page(browser, {"/model.tflite": flatbuffer}) as page:
        found = page.evaluate(_IN_BROWSER, {"values": x[0].ravel().tolist(), "isWhole": x.dtype.kind == "i"})
    np.testing.assert_allclose(found, expected[0].ravel(), rtol=1e-5, atol=1e-5)


def test_a_file_with_other_predictions_is_not_written(tmp_path, monkeypatch):
    monkeypatch.delitem(rewrite.RULES, "Softplus")
    with pytest.raises(TaskBuilderError, match=r"its 'output_0' is \S+ where the model gives \d+"):
        exported(made("softplus"), tmp_path)
    assert not list(tmp_path.glob("*.tflite"))


def test_a_file_that_cannot_run_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setitem(rewrite.RULES, "Softplus", lambda op: [tf.gather(op.inputs[0], [99])])
    with pytest.raises(TaskBuilderError, match="was not written, as it cannot run"):
        exported(made("softplus"), tmp_path)


def test_each_input_gets_varied_values_that_the_model_accepts(tmp_path):
    word, code = (
        layers.Input((1,), dtype="string", name="word"),
        layers.Input((1,), dtype="int64", name="code"),
    )
    row, size = layers.Input((9,), name="row"), layers.Input((2,), name="size")
    parts = [
        layers.Embedding(2, 1)(layers.StringLookup(vocabulary=["no", "yes"], num_oov_indices=0)(word)),
        layers.Embedding(2, 1)(layers.IntegerLookup(vocabulary=[77, 2**40], num_oov_indices=0)(code)),
        layers.Embedding(20, 1)(row),
        size,
    ]
    joined = layers.Concatenate()([layers.Flatten()(part) for part in parts])
    keras_model = tf.keras.Model([word, code, row, size], joined)
    exported(keras_model, tmp_path)
    inputs = export_check.make_trials(
        read_predictor(tmp_path, load(keras_model, "huber", label_name="y").trainable)
    )[-1].inputs
    assert set(inputs["word"].ravel()) <= {b"no", b"yes"} and set(inputs["code"].ravel()) <= {77, 2**40}
    assert 9 < inputs["row"].max() < 20 and np.abs(inputs["size"]).max() > 500


def test_int64_values_that_are_no_ids_stay_int64(tmp_path):
    keras_model, x = sequential(layers.Dense(1), shape=(1,), dtype="int64"), np.array([[2**40]])
    predict = Interpreter(model_content=exported(keras_model, tmp_path)).get_signature_runner()
    np.testing.assert_allclose(predict(x=x)["output_0"], keras_model(x), rtol=1e-5)


def test_rounding_that_the_model_magnifies_is_no_mismatch(tmp_path):
    exported(sequential(layers.Dense(64), layers.Dense(8), layers.Lambda(tf.sin), shape=(32,)), tmp_path)


def test_a_model_that_draws_when_it_predicts_is_exported(tmp_path):
    x = layers.Input((4,))
    exported(tf.keras.Model(x, layers.Dropout(0.5)(layers.Dense(4)(x), training=True)), tmp_path)
