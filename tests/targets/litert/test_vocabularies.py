"""Both device clients apply a vocabulary as Keras does, and a program that needs one trains as the round's graph."""

import dataclasses
import json
import string

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import task_builder
from task_builder import DeviceError, InputError
from task_builder.runtime.device import manifest as names
from task_builder.runtime.device.client import checked_columns
from task_builder.runtime.device.fingerprint import fingerprint
from task_builder.runtime.device.manifest import Feature, Layout, Manifest
from tests import builds
from tests.models.builders import layers, load
from tests.targets.litert.programs import Case

pytestmark = pytest.mark.slow
# Playwright's own transport would change a lone surrogate and round a large number.
_READ = """async ([listing, rows]) => {
  const { readManifest } = await import("/task_builder/manifest.js");
  const { readExamples } = await import("/task_builder/examples.js");
  const exactly = (_, value, { source }) => (/^-?\\d{16,}$/.test(source) ? BigInt(source) : value);
  try {
    const { columns } = readExamples(readManifest(new TextEncoder().encode(listing)), JSON.parse(rows, exactly));
    return [...columns[0].values];
  } catch (failure) { return String(failure); }
}"""
_TRICKY = (
    "aAbZ zİßÉé\u0301Σς😀 \t\n\r\v\f\x1c\x85\xa0\u2003\u3000\ufeff\ufffd\ufffe\ufdd0\U0001ffff’—"
    + string.punctuation
)
texts = st.text(
    st.sampled_from(_TRICKY) | st.sampled_from("ab A") | st.characters(codec="utf-8"), max_size=12
)
whole_numbers = st.integers(-3, 3) | st.integers(-(2**63), 2**63 - 1)
few_examples = settings(derandomize=True, deadline=None, max_examples=60)


def model_around(layer, shape, dtype):
    x = layers.Input(shape, dtype=dtype)
    return tf.keras.Model(x, layers.Dense(1)(tf.reduce_sum(tf.cast(layer(x), tf.float32), -1, keepdims=True)))


def manifest_of(layer, shape, dtype):
    (lookup,) = load(model_around(layer, shape, dtype), "mean_squared_error").lookups
    dtype = "int32" if lookup.on_device.output == "int" else "float32"
    feature = Feature("x", "feature_0", dtype, lookup.shape, 0, 0, False, vocabulary=lookup.on_device)
    return Manifest("p", "training", "", 1, 1, None, 0, (feature,), (), 1, 0, Layout(0, ()), Layout(0, ()))


def assert_both_give_keras_values(page, layer, rows, dtype):
    batch = tf.constant(rows, dtype)
    expected, listing = layer(batch).numpy(), manifest_of(layer, batch.shape[1:], dtype).to_json()
    in_python = checked_columns(Manifest.from_json(listing.encode()), {"x": rows})[0]["feature_0"]
    np.testing.assert_array_equal(in_python, expected)
    assert page.evaluate(_READ, [listing, json.dumps({"x": rows})]) == expected.ravel().tolist()


def lookup_options(draw, tokens, modes):
    options = {"output_mode": draw(st.sampled_from(modes)), "vocabulary": tokens}
    if options["output_mode"] == "tf_idf":
        options["idf_weights"] = [0.1 + index / 3 for index in range(len(tokens))]
    if options["output_mode"] != "int" and draw(st.booleans()):
        options |= {"max_tokens": len(tokens) + 9, "pad_to_max_tokens": True}
    return options


@few_examples
@given(st.data(), st.booleans())
def test_string_and_integer_lookups_give_keras_ids(chromium_runtime, data, is_text):
    # NumPy, and so Keras, drops a token's last character if that is NUL.
    values = texts.map(lambda text: text.rstrip("\0")) if is_text else whole_numbers
    mask, *tokens = data.draw(st.lists(values.filter(lambda v: v != -1), min_size=2, max_size=6, unique=True))
    options = lookup_options(data.draw, tokens, ["int", "int", "one_hot", "multi_hot", "count", "tf_idf"])
    options |= {"mask_token": data.draw(st.sampled_from([None, mask]))}
    buckets = data.draw(st.sampled_from([0, 1, 2, 7]))
    layer = (layers.StringLookup if is_text else layers.IntegerLookup)(num_oov_indices=buckets, **options)
    known = st.sampled_from(tokens if options["mask_token"] is None else [mask, *tokens])
    width = 1 if options["output_mode"] == "one_hot" else 4
    row = st.lists(known | values if buckets else known, min_size=width, max_size=width)
    rows = data.draw(st.lists(row, min_size=3, max_size=6))
    assert_both_give_keras_values(chromium_runtime.page, layer, rows, "string" if is_text else "int64")


@few_examples
@given(
    st.data(),
    st.sampled_from([None, "lower", "strip_punctuation", "lower_and_strip_punctuation"]),
    st.sampled_from([None, "whitespace", "character"]),
    st.sampled_from([None, None, 2, (3, 1)]),
)
def test_text_vectorization_gives_keras_ids(chromium_runtime, data, standardize, split, ngrams):
    row = st.lists(texts, min_size=1 if split else 3, max_size=1 if split else 3)
    rows = data.draw(st.lists(row, min_size=3, max_size=6))
    steps = {"standardize": standardize, "split": split, "ngrams": ngrams}
    # Most of the text's own tokens are known, so that a wrong step changes an id.
    pieces = layers.TextVectorization(output_mode=None, **steps)(tf.constant(rows))
    seen = {each.decode().rstrip("\0") for each in tf.reshape(pieces, [-1]).numpy()} - {"", "[UNK]"}
    tokens = ["<never>", *(token for index, token in enumerate(sorted(seen)) if index % 5 != 4)]
    options = lookup_options(data.draw, tokens, ["int", "int", "multi_hot", "count", "tf_idf"])
    if options["output_mode"] == "int":
        options["output_sequence_length"] = data.draw(st.sampled_from([2, 40]))
    layer = layers.TextVectorization(**steps, **options)
    assert_both_give_keras_values(chromium_runtime.page, layer, rows, "string")


def test_every_character_of_the_first_planes_is_treated_as_in_keras(chromium_runtime):
    points = [*range(1, 0x3100), *range(0xFD00, 0x10010), 0x10FFFE]
    characters = sorted({chr(point) for point in points})
    for split, length in (("character", len(points)), ("whitespace", 2 * len(points))):
        text = ("" if split == "character" else " ").join(f"{each}" for each in characters)
        layer = layers.TextVectorization(split=split, vocabulary=characters, output_sequence_length=length)
        assert_both_give_keras_values(chromium_runtime.page, layer, [[text]], "string")


def test_unknown_text_of_every_length_gets_keras_bucket(chromium_runtime):
    generator = np.random.default_rng(0)
    data = [generator.bytes(size) for size in range(300)]
    expected = tf.strings.to_hash_bucket_fast(data, 2**63 - 1).numpy().tolist()
    assert [fingerprint(each) % (2**63 - 1) for each in data] == expected
    rows = [["".join(generator.choice(list("aé€😀" if size % 2 else "ab"), size))] for size in range(300)]
    layer = layers.StringLookup(vocabulary=["known"], num_oov_indices=100_003)
    assert_both_give_keras_values(chromium_runtime.page, layer, rows, "string")


def test_a_float_input_is_rounded_and_cut_as_in_keras(chromium_runtime):
    layer = layers.IntegerLookup(vocabulary=[0, 2, -2, 2**24], num_oov_indices=3)
    rows = [[2.9], [-2.9], [-0.5], [2**24 + 1], [1e12], [-7.0]]
    assert_both_give_keras_values(chromium_runtime.page, layer, rows, "float32")


@pytest.mark.parametrize(
    ("vocabulary", "rows", "message"),
    [
        (["a"], ["a", "b"], "example 1 has .b. in the feature 'x', whose vocabulary lacks it"),
        (["a"], ["a", 3], "example 1 has 3 in the feature 'x', which takes text"),
        (["a"], [None], "which takes text"),
        (["a"], ["\ud800"], "which takes text in UTF-8"),
        (["a"], [["a", "a"]], "but each example must have shape"),
        (["a"], "a", "but each example must have shape"),
        ([1], [1, 1.5], "example 1 has 1.5 in the feature 'x', which takes whole numbers"),
        ([1], ["1"], "which takes whole numbers"),
        ([1], [2**63], "that fit in int64"),
    ],
)
def test_a_value_that_a_vocabulary_cannot_take_is_named(chromium_runtime, vocabulary, rows, message):
    kind, dtype = (layers.StringLookup, "string") if vocabulary == ["a"] else (layers.IntegerLookup, "int64")
    manifest = manifest_of(kind(vocabulary=vocabulary, num_oov_indices=0), (1,), dtype)
    with pytest.raises(DeviceError, match=message):
        checked_columns(manifest, {"x": rows})
    with pytest.raises(DeviceError, match=message):
        raise DeviceError(
            chromium_runtime.page.evaluate(_READ, [manifest.to_json(), json.dumps({"x": rows})])
        )


WORDS = ["the", "zürich", *(f"word{number}" for number in range(5000))]
EXAMPLES = {
    "text": [["The ZüRICH, word7!"], [""], ["word4999 unknown the the the the"], ["the"], ["😀"], ["Word1"]],
    "city": ["Oslo", "Lima", "Lima", "Oslo", "", "Oslo"],
    "size": [[3], [10], [4], [3], [0], [1]],
    "y": [[0], [1], [2], [0], [1], [2]],
}


def spec(more):
    return builds.make_spec(more=more + " model { adapted_to_public_data: true }")


def mixed_model():
    """`text` has two vocabularies, `city` one that knows every token, and `size` is also read as a number."""
    tf.keras.utils.set_random_seed(0)
    text, city = (
        layers.Input((1,), dtype="string", name="text"),
        layers.Input((), dtype="string", name="city"),
    )
    size = layers.Input((1,), dtype="int32", name="size")
    ids = layers.TextVectorization(vocabulary=WORDS, output_sequence_length=4, name="words")(text)
    pairs = {"vocabulary": ["the", "the the"], "idf_weights": [0.5, 2], "ngrams": 2, "output_mode": "tf_idf"}
    parts = [
        layers.GRU(2)(layers.Embedding(len(WORDS) + 2, 1, mask_zero=True)(ids)),
        layers.TextVectorization(**pairs)(text),
        layers.StringLookup(
            vocabulary=["Oslo", "Lima"], num_oov_indices=0, mask_token="", output_mode="one_hot"
        )(city),
        layers.IntegerLookup(vocabulary=[3, 10], num_oov_indices=2, output_mode="multi_hot")(size),
        tf.cast(size, tf.float32),
    ]
    return tf.keras.Model([text, city, size], layers.Dense(3)(layers.Concatenate()(parts)))


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return builds.build(
        tmp_path_factory.mktemp("bundle"), spec('label_name: "y"'), mixed_model(), targets=["litert"]
    )


@pytest.mark.parametrize("phase", ["training", "evaluation"])
def test_a_program_gives_the_upload_of_the_rounds_own_graph(runtime, bundle, phase):
    case = Case(bundle, phase)
    upload = runtime.run(case.folder, case.broadcast, EXAMPLES)
    np.testing.assert_allclose(upload, case.expected(EXAMPLES), rtol=1e-5, atol=1e-6)


def test_a_vocabulary_is_downloaded_once_and_older_clients_refuse_it(bundle, monkeypatch):
    case, (entry, _) = Case(bundle), bundle.report.device_programs
    assert [each.name for each in case.manifest.features if not each.vocabulary] == ["size", "y"]
    assert entry.bytes_down < 4 * (mixed_model().layers[-1].count_params() + len(WORDS) + 50)
    assert entry.bytes_once == sum(
        (case.folder / name).stat().st_size for name in (names.PROGRAM, names.MANIFEST)
    )
    assert b"word4999" not in (case.folder / names.PROGRAM).read_bytes()

    plain = dataclasses.replace(case.manifest, features=case.manifest.features[:2]).to_json()
    assert json.loads(plain)["format_version"] == 2 and "vocabulary" not in plain
    monkeypatch.setattr(names, "FORMAT_VERSION", 1)
    with pytest.raises(DeviceError, match="format version 2, and this task_builder reads up to 1"):
        task_builder.DeviceClient(case.folder)


def test_dropout_after_a_vocabulary_gets_its_draws(tmp_path):
    members = [
        layers.Input((), dtype="string"),
        layers.TextVectorization(vocabulary=["a"], output_sequence_length=5),
        layers.Embedding(3, 3),
        layers.Dropout(0.5),
        layers.GlobalAveragePooling1D(),
    ]
    built = builds.build(
        tmp_path, spec("mode: TRAINING_ONLY"), tf.keras.Sequential(members), targets=["litert"]
    )
    assert Case(built).manifest.draws_size == builds.BATCH * 5 * 3


def test_text_that_is_also_hashed_is_refused(tmp_path):
    x = layers.Input((1,), dtype="string")
    ids = layers.StringLookup(vocabulary=["a"])(x) + layers.Hashing(2)(x)
    model = tf.keras.Model(x, layers.Flatten()(layers.Embedding(3, 3)(ids)))
    with pytest.raises(InputError, match="takes 'x' as text"):
        builds.build(tmp_path, spec("mode: TRAINING_ONLY"), model, targets=["litert"])
