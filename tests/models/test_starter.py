import pytest

from task_builder.frontend.resolve.options import ResolveOptions
from task_builder.frontend.resolve.resolver import resolve
from task_builder.frontend.spec.reading import parse_spec
from task_builder.models.loading import load_model
from task_builder.models.metrics.fitting import fit_metrics
from task_builder.models.starter import starter_spec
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
