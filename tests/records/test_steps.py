"""A site's private steps, against NumPy and Keras, and the audit of them."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf

import task_builder
from task_builder.bundle.contents import initial_weights, read_round
from task_builder.compiler.processes import record_gradients, record_steps
from task_builder.compiler.processes.noisy_sum import NoisySum
from task_builder.runtime.round.noise import NoiseStream
from task_builder.runtime.round.runner import Program, Runner
from tests import builds
from tests.records import tasks
from tests.records.tasks import CLIP, METRICS, NOISE_OFF, ONE_STEP, RATE

pytestmark = pytest.mark.slow
layers = tf.keras.layers
UPDATE, STATISTICS = "upload/model_update/0", "upload/noised_statistics"


def _stack(name):
    if name == "dense":
        return [
            layers.Input([5]),
            layers.Dense(4, "tanh", kernel_regularizer="l2"),
            layers.LayerNormalization(),
        ]
    if name == "cnn":
        strided = layers.Conv2D(3, (2, 3), strides=2, padding="same", activation="relu")
        dilated = layers.Conv2D(2, 2, dilation_rate=2)
        return [layers.Input([12, 12, 2]), strided, dilated, layers.MaxPooling2D(), layers.Flatten()]
    if name == "text":
        words = layers.TextVectorization(vocabulary=["a", "b"], output_sequence_length=3)
        return [layers.Input([1], dtype="string"), words, layers.Embedding(4, 2), layers.Flatten()]
    # With fewer rows than a record reads, the gradient is written out.
    table = layers.Embedding(5 if name == "small table" else 7, 3, mask_zero=name == "recurrent")
    ids = [layers.Input([6], dtype="int64"), table]
    return [*ids, layers.GRU(3) if name == "recurrent" else layers.GlobalAveragePooling1D()]


def _inputs(name, shape, random):
    if name == "text":
        return random.choice(np.array([b"", b"a", b"b a", b"a c b a"], object), shape)
    return (
        random.normal(size=shape).astype(np.float32)
        if name in ("dense", "cnn")
        else random.integers(0, 5, shape)
    )


def site(bundle, phase="training"):
    """Gives a function from arrays to a site's uploads, in the first round."""
    runner = Runner(read_round(bundle, phase))
    broadcast = runner.broadcast(initial_weights(bundle))
    return lambda x, y, **options: runner.client(broadcast, list(map(_example, x, y)), **options)


def _example(x, y):
    """Not by our own encoder, which would refuse NaN."""
    example = tf.train.Example()
    for name, values in (("x", x), ("y", y)):
        feature = example.features.feature[name]
        stored = {"f": feature.float_list, "i": feature.int64_list, "O": feature.bytes_list}
        stored[values.dtype.kind].value.extend(values.ravel())
    return example.SerializeToString()


def flat(tensors):
    return np.concatenate([np.ravel(tf.convert_to_tensor(tensor)) for tensor in tensors]).astype(np.float64)


def reference_step(model, x, y, clip):
    """Keras gives one record's gradient at a time, and NumPy clips. Returns the records' norms."""
    gradients = []
    for record, label in zip(x, y, strict=True):
        with tf.GradientTape() as tape:
            logits = model(tf.constant(record[np.newaxis]), training=True)
            loss = tf.keras.losses.sparse_categorical_crossentropy(label, logits, from_logits=True) + sum(
                model.losses
            )
        gradients.append(flat(tape.gradient(loss, model.trainable_weights)))
    norms = np.linalg.norm(gradients, axis=1)
    step = RATE * (np.minimum(1, clip * (1 - 2**-15) / norms) @ gradients) / 8
    for weight in model.trainable_weights:
        part, step = np.split(step, [weight.shape.num_elements()])
        weight.assign_sub(part.reshape(weight.shape))
    return norms


@pytest.mark.parametrize("name", ["dense", "cnn", "embedding", "small table", "recurrent", "text"])
def test_steps_match_per_example_clipping(name, tmp_path):
    model, random = tf.keras.Sequential([*_stack(name), layers.Dense(3)]), np.random.default_rng(0)
    shape = (11, *model.input_shape[1:])  # More than records_per_site: the divisor stays the batch size.
    x = _inputs(name, shape, random)
    y, before = random.integers(0, 3, (11, 1)), model.get_weights()
    clip = float(np.median(reference_step(model, x, y, 1e-9)))
    model.set_weights(before)
    bundle = tasks.build(tmp_path, NOISE_OFF, f"differential_privacy {{ clip_norm: {clip} }}", model=model)
    tables = [part.table_rows for part in read_round(bundle, "training").gradient_parts]
    assert max(tables) == {"embedding": 7, "recurrent": 7, "text": 4}.get(name, 0)
    for _ in range(2):
        reference_step(model, x, y, clip)
    run, expected = site(bundle), flat(before) - flat(model.weights)
    np.testing.assert_allclose(run(x, y)[UPDATE], expected, atol=1e-6)
    # NaN, or an id or a label out of range, must not spill into the records beside it.
    bad = {"f": np.nan, "i": 7, "O": b"a"}[x.dtype.kind]
    broken = np.insert(x, 5, bad, axis=0), np.insert(y, 5, 9 if name == "text" else 0, axis=0)
    np.testing.assert_allclose(run(*broken, on_misfit=lambda _: None)[UPDATE], expected, atol=1e-6)


def test_a_misfit_that_is_reported_as_a_cancelled_loop_counts_as_zero_too(tmp_path, monkeypatch):
    run, real = site(tasks.build(tmp_path, NOISE_OFF, model=builds.linear_model())), Program.run

    def cancelling(*arguments):
        try:
            return real(*arguments)
        except tf.errors.InvalidArgumentError:
            raise tf.errors.CancelledError(None, None, "") from None

    monkeypatch.setattr(Program, "run", cancelling)
    x, y, told = np.ones((3, builds.FEATURES), np.float32), np.array([[0], [1], [9]]), []
    np.testing.assert_allclose(run(x, y, on_misfit=told.append)[UPDATE], run(x[:2], y[:2])[UPDATE], atol=1e-6)
    assert {type(each) for each in told} == {tf.errors.CancelledError}


def test_the_proximal_term_and_momentum_follow_the_noised_gradient(tmp_path):
    recipe = "federated_learning { learning_process { type: FED_PROX proximal_strength: 0.5 client_momentum: 0.9 } }"
    model, (x, y) = builds.linear_model(), builds.make_clients((7,))[0]
    run, start = site(tasks.build(tmp_path, NOISE_OFF, recipe)), flat(model.weights)
    reference_step(model, x, y, CLIP)
    first = start - flat(model.weights)
    reference_step(model, x, y, CLIP)
    expected = start - flat(model.weights) + (0.9 - RATE * 0.5) * first
    np.testing.assert_allclose(run(x, y)[UPDATE], expected, atol=1e-6)


@pytest.fixture(scope="module")
def quiet(tmp_path_factory):
    return tasks.build(tmp_path_factory.mktemp("quiet"), NOISE_OFF, ONE_STEP, METRICS)


@pytest.mark.parametrize("value", [1e4, 1e20, 3e38, 1e-30, np.inf, np.nan])
def test_one_record_moves_a_sum_by_at_most_the_clip_norm(quiet, value):
    (x, y), run = builds.make_clients((7,))[0], site(quiet)
    without = run(x, y)
    for label in range(3):
        odd = run(np.vstack([x, np.full((1, 5), value, np.float32)]), np.vstack([y, [[label]]]))
        moved = np.linalg.norm(odd[UPDATE] - without[UPDATE]) * 8 / RATE
        assert moved <= (CLIP if np.isfinite(value) else 1e-5)
        assert np.linalg.norm(odd[STATISTICS] - without[STATISTICS]) <= quiet.report.privacy.metrics.bound


def test_a_record_that_the_model_cannot_take_counts_as_zero(quiet):
    (x, y), run, told = builds.make_clients((7,))[0], site(quiet), []
    y[3] = 9
    kept = np.arange(7) != 3
    np.testing.assert_allclose(
        run(x, y, on_misfit=told.append)[UPDATE], run(x[kept], y[kept])[UPDATE], atol=1e-6
    )
    assert len(told) == 1


def test_metrics_are_sums_over_all_records(quiet):
    x, y = builds.make_clients((300,))[
        0
    ]  # More than one call of the graph takes, and than the limit on batches.
    logits = builds.linear_model()(x).numpy()
    loss = tf.keras.losses.sparse_categorical_crossentropy(y, logits, from_logits=True).numpy()
    expected = [300, loss.sum() / 10, np.sum(logits.argmax(1) == y[:, 0])]
    for phase in ("training", "evaluation"):
        np.testing.assert_allclose(site(quiet, phase)(x, y)[STATISTICS], expected, rtol=1e-4)


def test_a_site_samples_and_adds_the_reported_noise_even_with_no_record(tmp_path):
    sampled = "differential_privacy { records_per_site: 40 noise_multiplier: 0.01 }"
    bundle = tasks.build(tmp_path, METRICS, sampled, model=builds.linear_model(classes=300))
    run, privacy = site(bundle), bundle.report.privacy
    x, y = builds.make_clients((100,))[0]
    empty = [run(x[:0], y[:0], seed=(seed,)) for seed in range(150)]
    assert np.std(empty[0][UPDATE]) == pytest.approx(RATE * privacy.noise.step_stddev * 2**0.5, rel=0.05)
    stddev = privacy.metrics.bound * privacy.metrics.training_noise_multiplier * 2**0.5
    assert np.std([each[STATISTICS] for each in empty]) == pytest.approx(stddev, rel=0.1)
    # Two steps draw Binomial(200, 1/5) records. A batch of a fixed size would have no variance.
    drawn = [run(x, y, seed=(seed,))[STATISTICS][0] for seed in range(200)]
    assert np.mean(drawn) == pytest.approx(40, abs=1.5) and np.var(drawn) == pytest.approx(32, rel=0.3)
    assert not np.array_equal(run(x[:0], y[:0])[UPDATE], run(x[:0], y[:0])[UPDATE])


def test_sampling_is_even_and_takes_all_at_a_chance_of_one():
    assert len(NoiseStream().sample(1000, (7, 7))) == 1000
    stream = NoiseStream((1,))
    counts = np.bincount(np.concatenate([stream.sample(50, (16, 71)) for _ in range(4000)]))
    np.testing.assert_allclose(counts / 4000, 16 / 71, atol=0.025)


def _with(**changes):
    real = record_steps.noisy_sum

    def noisy_sum(parts, bound, noise_multiplier, name, beside):
        settings = {"parts": parts, "bound": bound, "noise_multiplier": noise_multiplier, "name": name}
        settings["beside"] = beside
        return real(**settings | {key: change(settings[key]) for key, change in changes.items()})

    return record_steps, "noisy_sum", noisy_sum


def _rows_of_the_batch(parts):
    return [[factor + tf.reduce_mean(factor, 0) for factor in part] for part in parts]


def _leaking(parts, bound, noise_multiplier, name, beside, real=record_steps.noisy_sum):
    return real(parts, bound, noise_multiplier, name, beside) + tf.reduce_sum(parts[0][0])


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (
            (record_gradients, "clip_scales", lambda norms, *_: tf.ones_like(norms)),
            "lets one record add a norm",
        ),
        (
            (
                record_gradients,
                "clip_scales",
                lambda n, bound, _: 0.99 * bound / tf.maximum(tf.norm(n), bound) + 0 * n,
            ),
            "each clipped alone",
        ),
        (
            (NoisySum, "get_noised_result", lambda _, total, state: [tf.cast(total, tf.float32)]),
            "without noise",
        ),
        ((NoisySum, "release", lambda _, noised, stddev: tf.cast(noised, tf.float32)), "not rounded"),
        (_with(noise_multiplier=lambda z: z / 2), "standard deviation"),
        (_with(parts=_rows_of_the_batch), "depend on the other records"),
        ((record_steps, "noisy_sum", _leaking), "needs examples"),
    ],
)
def test_a_faulty_step_fails_the_audit(fault, message, monkeypatch, tmp_path):
    monkeypatch.setattr(*fault)
    with pytest.raises(task_builder.TaskBuilderError, match=f"audit.*{message}"):
        tasks.build(tmp_path)


def test_an_id_that_a_record_reads_twice_must_count_as_one_row(monkeypatch, tmp_path):
    def apart(rows, owners, count):
        return dataclasses.replace(rows, owners=owners, count=count)

    monkeypatch.setattr(record_gradients._Sparse, "_added_up", apart)
    with pytest.raises(task_builder.TaskBuilderError, match=r"audit.*(each clipped alone|add a norm)"):
        tasks.build(tmp_path, model=tf.keras.Sequential([*_stack("embedding"), layers.Dense(3)]))


def _model(middle=lambda x: x, extra_loss=None):
    inputs = layers.Input([5])
    hidden = layers.Dropout(0.3)(layers.Dense(4, activity_regularizer="l2")(inputs))
    model = tf.keras.Model(inputs, layers.Dense(3, kernel_initializer="zeros")(middle(hidden)))
    if extra_loss:
        model.add_loss(extra_loss(hidden))
    return model


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"middle": lambda x: x - tf.reduce_mean(x, 0)}, "a layer mixes records"),
        (
            {"extra_loss": lambda x: tf.reduce_sum(tf.math.reduce_variance(x, 0))},
            "add_loss term .* mixes records",
        ),
    ],
)
def test_a_model_that_mixes_records_is_refused(parts, message, tmp_path):
    with pytest.raises(task_builder.InputError, match=message):
        tasks.build(tmp_path, model=_model(**parts))


def test_dropout_and_terms_of_one_record_are_not_mixing(tmp_path):
    bundle = tasks.build(tmp_path, NOISE_OFF, model=_model(extra_loss=lambda x: tf.reduce_mean(tf.square(x))))
    (x, y), run = builds.make_clients((7,))[0], site(bundle)
    np.testing.assert_array_equal(run(x, y, seed=(1,))[UPDATE], run(x, y, seed=(1,))[UPDATE])
    assert np.abs(run(x, y, seed=(1,))[UPDATE] - run(x, y, seed=(2,))[UPDATE]).max() > 1e-4
