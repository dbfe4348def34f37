import pytest
import tensorflow as tf

from task_builder.api.starter.spec import starter_spec
from task_builder.api.starter.table import DataRequest
from task_builder.models.loading import load_model
from task_builder.models.metrics.fitting import fit_metrics
from task_builder.spec.resolve.options import ResolveOptions
from task_builder.spec.resolve.resolver import resolve
from task_builder.spec.task import ModelSettings
from task_builder.spec.text.reading import parse_spec
from tests.models.builders import SPARSE, layers, named_model, sequential

BINARY = ["binary_accuracy", "auc-roc"]
REGRESSION = ["mean_absolute_error", "root_mean_squared_error"]


def head(units, activation=None, loss=None):
    return lambda: sequential(layers.Dense(units, activation), loss=loss)


@pytest.mark.parametrize(
    ("make", "given_loss", "loss", "logits", "metrics"),
    [
        (head(3), None, SPARSE, True, ["sparse_categorical_accuracy"]),
        (
            head(3, "softmax", "categorical_crossentropy"),
            None,
            "categorical_crossentropy",
            False,
            ["categorical_accuracy"],
        ),
        (head(3, "sigmoid"), None, "binary_crossentropy", False, BINARY),
        (head(1), None, "mean_squared_error", None, REGRESSION),
        (head(1), "binary_crossentropy", "binary_crossentropy", True, BINARY),
        (named_model, None, "binary_crossentropy", False, BINARY),
    ],
)
def test_the_spec_fits_its_model_with_no_warning(make, given_loss, loss, logits, metrics, tmp_path):
    path = tmp_path / 'a "modèle" $1\\.keras'
    make().save(tmp_path / "model.keras")
    (tmp_path / "model.keras").rename(path)
    (folder := tmp_path / "specs").mkdir()
    text = starter_spec(path, spec_folder=folder, population_name="my_task", loss=given_loss)

    resolution = resolve(parse_spec(text.encode(), "spec.textproto", folder), ResolveOptions())
    task = resolution.task
    model = load_model(task.model.path, task.model)
    assert resolution.warnings == model.warnings == ()
    assert (model.loss_name, model.outputs[0].logits) == (loss, logits)
    assert [metric.name for metric in task.metrics] == metrics
    assert fit_metrics(task.metrics, model)[1] == {}
    assert (
        task.training.privacy.mechanism.name == "BLT" and task.training.privacy.request.target_epsilon <= 10
    )


def test_several_outputs_and_weights_are_described_from_a_table(tmp_path):
    x = layers.Input((1,))
    heads = [layers.Dense(2, name="kind")(x), layers.Dense(1, name="price")(x)]
    tf.keras.Model(x, heads).save(tmp_path / "model.h5")
    (tmp_path / "data.csv").write_text("user,size,Kind,price,sample_weight\na,1.5,dog,2,1\nb,0.5,cat,3,2\n")
    found, data = [], DataRequest(tmp_path / "data.csv", is_public=True)
    text = starter_spec(
        tmp_path / "model.h5", spec_folder=tmp_path, population_name="t", data=data, warn=found.append
    )

    task = resolve(parse_spec(text.encode(), "spec.textproto", tmp_path), ResolveOptions()).task
    model = load_model(task.model.path, task.model)
    assert (found, model.warnings, fit_metrics(task.metrics, model)[1]) == ([], (), {})
    assert [(each.loss_name, each.logits) for each in model.outputs] == [
        (SPARSE, True),
        ("mean_squared_error", None),
    ]
    assert task.data.of_label("kind").class_names == ("cat", "dog")
    assert (task.data.input_columns, model.schema.weight.name) == (("size",), "sample_weight")


def test_a_log_softmax_that_is_read_as_probabilities_draws_a_warning():
    model = tf.keras.Sequential([tf.keras.Input([2]), tf.keras.layers.Dense(3, "log_softmax")])
    (found,) = load_model(model, ModelSettings(None, "sparse_categorical_crossentropy", None, "")).warnings
    assert "from_logits: true" in found.help
