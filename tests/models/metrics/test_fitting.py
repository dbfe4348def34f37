import dataclasses
import itertools

import numpy as np
import pytest
import scipy.special
import tensorflow as tf

from task_builder.models.metrics.fitting import fit_metrics
from task_builder.models.model import Model
from task_builder.models.scoring import Output, Scored
from task_builder.runtime.schema import ExampleSchema, Feature
from task_builder.spec.metrics import METRICS, choose_metric

keras = tf.keras.metrics
losses = tf.keras.losses
BATCH_ENDS = [0, 1, 8, 8, 60]  # Clients of 1, 7, 0 and 52 examples.
RNG = np.random.default_rng(0)


@dataclasses.dataclass
class Case:
    output: np.ndarray
    label: np.ndarray
    logits: bool | None
    loss: object = None
    probabilities: np.ndarray | None = None  # What Keras is given where a metric needs probabilities.

    def model(self):
        label = Feature(
            "y", "string" if self.label.dtype == object else self.label.dtype.name, self.label.shape[1:]
        )
        spec = tf.TensorSpec([None, *self.output.shape[1:]])
        schema = ExampleSchema((), label)
        output = Output("", spec, label, self.logits, lambda o, y: self.loss(y, o))
        return Model("test", (), (), None, schema, (output,), None, {})


def scored(output, label, real=None):
    return Scored(tf.convert_to_tensor(output), tf.convert_to_tensor(label), real, None, None)


CLASSES = RNG.integers(0, 4, 60)
ONE_HOT = np.eye(4, dtype=np.float32)[CLASSES]
TAGS = RNG.integers(0, 2, (60, 4))
LOGITS = (2 * RNG.normal(size=(60, 4)) + ONE_HOT + TAGS).astype(np.float32)
SIGMOID, SOFTMAX = scipy.special.expit(LOGITS), scipy.special.softmax(LOGITS, axis=1)
COARSE = np.round(SIGMOID[:, 0], 1)  # Exact zeros, ones, ties and scores on a threshold.
CASES = {
    "binary": Case(COARSE, TAGS[:, :1].astype(np.float32), False),
    "binary_logits": Case(LOGITS[:, :1], TAGS[:, 0], True, probabilities=SIGMOID[:, :1]),
    "sparse": Case(SOFTMAX, CLASSES[:, None].astype(np.float32), False),
    "sparse_logits": Case(LOGITS, CLASSES.astype(np.int32), True, probabilities=SOFTMAX),
    "sequence": Case(LOGITS.reshape(20, 3, 4), CLASSES.reshape(20, 3), None),
    "one_hot": Case(SOFTMAX, ONE_HOT, False, losses.CategoricalCrossentropy()),
    "one_hot_logits": Case(LOGITS, ONE_HOT, True, losses.CategoricalCrossentropy(True, 0.1), SOFTMAX),
    "tags": Case(SIGMOID, TAGS, False, losses.BinaryCrossentropy()),
    "tags_logits": Case(LOGITS, TAGS, True, losses.BinaryCrossentropy(True), SIGMOID),
    "regression": Case(LOGITS, (LOGITS + RNG.normal(size=(60, 4))).astype(np.float32), None),
    "text_label": Case(LOGITS[:, :1], np.array([b"a"] * 60, object), None),
}
BINARY, TAGGED = ["binary", "binary_logits"], ["tags", "tags_logits"]
SPARSE, HOT = ["sparse", "sparse_logits"], ["one_hot", "one_hot_logits"]


class Perplexity(keras.CategoricalCrossentropy):
    def result(self):
        return tf.exp(super().result())


# The name, the parameter, Keras's metric, and the cases it is compared on.
EXPECTED = [
    ("auc-roc", "", keras.AUC(), BINARY + TAGGED + HOT),
    ("auc-pr", "", keras.AUC(curve="PR"), BINARY + TAGGED),
    ("auc-roc", "num_thresholds=11", keras.AUC(11), BINARY),
    ("auc-roc", "multi_label=true", keras.AUC(multi_label=True), TAGGED + SPARSE),
    ("auc-pr", "multi_label=true", keras.AUC(curve="PR", multi_label=True), TAGGED),
    ("auc-roc", "class_id=2", keras.AUC(label_weights=[0, 0, 1, 0]), SPARSE),
    ("accuracy", "", keras.BinaryAccuracy(), BINARY + TAGGED),
    ("accuracy", "", keras.CategoricalAccuracy(), HOT),
    ("accuracy", "", keras.SparseCategoricalAccuracy(), [*SPARSE, "sequence"]),
    ("binary_accuracy", "0.8", keras.BinaryAccuracy(threshold=0.8), BINARY + TAGGED),
    ("categorical_accuracy", "", keras.CategoricalAccuracy(), HOT),
    ("categorical_accuracy", "2", keras.TopKCategoricalAccuracy(2), HOT),
    ("sparse_categorical_accuracy", "", keras.SparseCategoricalAccuracy(), SPARSE),
    ("sparse_categorical_accuracy", "3", keras.SparseTopKCategoricalAccuracy(3), [*SPARSE, "sequence"]),
    ("precision", "", keras.Precision(), BINARY + TAGGED + HOT),
    ("precision", "top_k=2", keras.Precision(top_k=2), TAGGED + SPARSE),
    ("precision", "class_id=1, threshold=0.2", keras.Precision(0.2, class_id=1), TAGGED + SPARSE),
    ("recall", "0.7", keras.Recall(0.7), BINARY + TAGGED),
    ("recall", "top_k=2, class_id=3, threshold=0.5", keras.Recall(0.5, 2, 3), TAGGED + SPARSE),
    ("mean", "", keras.MeanMetricWrapper(lambda label, output: output), [*BINARY, "regression"]),
    ("mean", "class_id=1", keras.MeanMetricWrapper(lambda label, output: output[:, 1]), HOT),
    ("mean_absolute_error", "", keras.MeanAbsoluteError(), ["regression", "binary"]),
    ("mean_absolute_percentage_error", "", keras.MeanAbsolutePercentageError(), ["regression", "binary"]),
    ("mean_squared_error", "", keras.MeanSquaredError(), ["regression", "binary"]),
    ("mean_squared_logarithmic_error", "", keras.MeanSquaredLogarithmicError(), ["regression"]),
    ("root_mean_squared_error", "", keras.RootMeanSquaredError(), ["regression"]),
    ("binary_crossentropy", "", keras.BinaryCrossentropy(), ["binary", "tags"]),
    ("binary_crossentropy_from_logits", "", keras.BinaryCrossentropy(from_logits=True), ["tags_logits"]),
    ("categorical_crossentropy", "", keras.CategoricalCrossentropy(), ["one_hot"]),
    ("categorical_crossentropy_from_logits", "", keras.CategoricalCrossentropy(from_logits=True), HOT[1:]),
    ("sparse_categorical_crossentropy", "", keras.SparseCategoricalCrossentropy(), ["sparse"]),
    (
        "sparse_categorical_crossentropy_from_logits",
        "",
        keras.SparseCategoricalCrossentropy(from_logits=True),
        ["sparse_logits", "sequence"],
    ),
    ("perplexity", "", Perplexity(), [*HOT, *SPARSE]),
]
COMPARISONS = [(case, name, text, reference) for name, text, reference, cases in EXPECTED for case in cases]


def fitted(case, name, text):
    (metric,), _ = fit_metrics([choose_metric(name, text)], CASES[case].model())
    return metric


def test_every_metric_is_compared():
    assert {name for name, *_ in EXPECTED} == set(METRICS)


@pytest.mark.parametrize(("case", "name", "text", "reference"), COMPARISONS)
def test_unequal_clients_match_keras_on_the_pooled_data(case, name, text, reference):
    metric, data = fitted(case, name, text), CASES[case]
    sums = sum(
        metric.statistics(scored(data.output[a:b], data.label[a:b]))
        for a, b in itertools.pairwise(BATCH_ENDS)
    )
    output = data.output if data.probabilities is None or "from_logits" in name else data.probabilities
    label = ONE_HOT if case in SPARSE and "Sparse" not in type(reference).__name__ else data.label
    if case in BINARY:
        output, label = output.reshape(-1, 1), label.reshape(-1, 1)
    reference.reset_state()
    reference.update_state(tf.constant(label), tf.constant(output))
    assert metric.finalize(sums).numpy() == pytest.approx(reference.result().numpy(), rel=1e-5)
    assert metric.finalize(tf.zeros(metric.size)).numpy() == 0


@pytest.mark.parametrize(("case", "name", "text", "reference"), COMPARISONS)
def test_padding_counts_as_if_it_were_not_there(case, name, text, reference):
    metric, data = fitted(case, name, text), CASES[case]
    real = np.arange(len(data.output)) % 3 > 0
    by_position = np.float32(real)[:, None] * np.ones(data.output.shape[1:-1] or 1, np.float32)
    padded = metric.statistics(scored(data.output, data.label, by_position))
    np.testing.assert_allclose(
        padded, metric.statistics(scored(data.output[real], data.label[real])), rtol=1e-5
    )


def test_statistics_run_on_tflite_built_ins_with_any_batch_size():
    metrics = [(case, fitted(case, name, text)) for case, name, text, _ in COMPARISONS]
    arrays = [
        array for case in CASES.values() for array in (case.output, case.label) if array.dtype != object
    ]
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        inputs = [tf.compat.v1.placeholder(array.dtype, [None, *array.shape[1:]]) for array in arrays]
        pairs = dict(zip(CASES, zip(inputs[::2], inputs[1::2], strict=False), strict=False))
        vectors = [metric.statistics(scored(*pairs[case])) for case, metric in metrics]
        assert [(v.shape, v.dtype) for v in vectors] == [([metric.size], tf.float32) for _, metric in metrics]
        flatbuffer = tf.compat.v1.lite.TFLiteConverter.from_session(session, inputs, [tf.concat(vectors, 0)])
        interpreter = tf.lite.Interpreter(model_content=flatbuffer.convert())
    for rows in (1, 9):
        slots = [detail["index"] for detail in interpreter.get_input_details()]
        for slot, array in zip(slots, arrays, strict=True):
            interpreter.resize_tensor_input(slot, array[:rows].shape)
        interpreter.allocate_tensors()
        for slot, array in zip(slots, arrays, strict=True):
            interpreter.set_tensor(slot, np.ascontiguousarray(array[:rows]))
        interpreter.invoke()
        expected = [
            m.statistics(scored(CASES[case].output[:rows], CASES[case].label[:rows])) for case, m in metrics
        ]
        found = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
        np.testing.assert_allclose(found, np.concatenate(expected), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("case", "name", "text", "reason"),
    [
        ("sparse", "auc-roc", "", "the output has shape (4,) and the float32 label (1,)"),
        ("sparse", "mean_squared_error", "", "meant for regression"),
        ("sparse", "recall", "", "class_id=0"),
        ("sparse", "mean", "", "always 1/4"),
        ("sparse", "categorical_accuracy", "", "use sparse_categorical_accuracy"),
        ("sparse", "sparse_categorical_crossentropy_from_logits", "", "output is probabilities"),
        ("sparse", "recall", "class_id=4", "0 to 3"),
        ("sparse", "sparse_categorical_accuracy", "5", "only 4 classes"),
        ("one_hot", "sparse_categorical_accuracy", "", "use categorical_accuracy"),
        ("binary", "categorical_crossentropy", "", "use binary_crossentropy"),
        ("binary", "precision", "class_id=1", "the model has one"),
        ("binary_logits", "binary_crossentropy", "", "use binary_crossentropy_from_logits"),
        ("binary_logits", "mean_absolute_error", "", "output is logits"),
        ("text_label", "accuracy", "", "string label"),
    ],
)
def test_misfits_are_rejected_with_the_reason(case, name, text, reason):
    choice = choose_metric(name, text)
    accepted, rejected = fit_metrics([choice], CASES[case].model())
    assert accepted == ()
    assert reason in rejected[choice]


def test_a_duplicate_counts_once():
    choices = [choose_metric(name) for name in ("recall", "auc-roc", "RECALL")]
    assert [metric.key for metric in fit_metrics(choices, CASES["binary"].model())[0]] == [
        "recall",
        "auc-roc",
    ]


def test_an_output_of_unknown_shape_fits_nothing():
    model = CASES["binary"].model()
    model = dataclasses.replace(
        model, outputs=(dataclasses.replace(model.outputs[0], spec=tf.TensorSpec([None, None])),)
    )
    (reason,) = fit_metrics([choose_metric("mean")], model)[1].values()
    assert "not a fixed set of numbers" in reason
