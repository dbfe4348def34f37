import pathlib
import re
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from task_builder.spec.metrics import (
    METRICS,
    PARAMETER_NAMES,
    MetricParameterError,
    UnknownMetricError,
    choose_metric,
)


def test_the_names_are_their_own_keys_and_are_documented():
    manual = (pathlib.Path(__file__).parents[3] / "docs" / "metrics.md").read_text()
    for name in METRICS:
        assert choose_metric(name).key == name
        assert f"`{name}`" in manual


def test_catalog_is_light():
    code = "import sys, task_builder.spec.metrics; sys.exit(bool({'numpy', 'tensorflow'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("key", "spellings"),
    [
        (
            "auc-roc",
            [("AUC_ROC", ""), (" auc-roc", "num_thresholds=200, multi_label=False"), ("auc-roc", "{}")],
        ),
        ("auc-pr_multi_label", [("auc_pr", "multi-label: TRUE"), ("auc-pr", '{"multi_label": true}')]),
        ("binary_accuracy", [("BinaryAccuracy", "0.5"), ("binary-accuracy", " ")]),
        ("categorical_accuracy", [("categorical_accuracy", "1")]),
        ("categorical_accuracy_top_k_3", [("categorical_accuracy", "3"), ("categorical_accuracy", "k=3.0")]),
        ("recall_threshold_0.3", [("recall", ".30"), ("recall", '{"thresholds": "0.3"}')]),
        (
            "recall_class_id_0_top_k_1",
            [("recall", "top_k=1,class_id=0"), ("recall", "class_id = 0; top_k = 1;")],
        ),
        ("recall_threshold_0.5_top_k_2", [("recall", "top_k=2, threshold=0.5")]),
    ],
)
def test_spellings_of_one_metric_are_equal(key, spellings):
    (choice,) = {choose_metric(name, text, f"metrics[{i}]") for i, (name, text) in enumerate(spellings)}
    assert choice.key == key


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("acuracy", "did you mean accuracy?"),
        ("MSE", "did you mean mean_squared_error?"),
        ("roc_auc", "did you mean auc-roc?"),
        ("f1", "the names are auc-roc, auc-pr"),
        ("Loss", "always reported"),
        ("", "has no name"),
    ],
)
def test_unknown_names(name, reason):
    with pytest.raises(UnknownMetricError, match=re.escape(reason)):
        choose_metric(name)


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("precision", "1", 'written like "threshold=0.3"'),
        ("precision", "threshold=0,3", "write decimals with a point"),
        ("precision", "threshold=nan", "from 0 to 1, not 'nan'"),
        ("precision", "threshold=30", "from 0 to 1"),
        ("precision", '{"thresholds": [0.1, 0.2]}', "one probability"),
        ("precision", "treshold=0.3", "did you mean threshold?"),
        ("precision", "top_k=1.5", "whole number"),
        ("precision", "top_k=1e999", "whole number"),
        ("precision", '{"top_k": 1, "top_k": 2}', "twice"),
        ("precision", "{top_k: 1}", "not valid JSON"),
        ("precision", "x" * 501, "longer than 500"),
        ("auc-roc", "num_thresholds=1", "from 3 to 10000"),
        ("auc-roc", "multi_label=true, class_id=1", "not both"),
        ("mean_squared_error", "0.5", "takes none"),
    ],
)
def test_bad_parameters(name, text, reason):
    with pytest.raises(MetricParameterError, match=re.escape(reason)):
        choose_metric(name, text)


WORDS = [
    "threshold=",
    "top_k=",
    "class_id=",
    "multi_label=true",
    "num_thresholds=",
    "1e-9",
    *'013.-, {}":=\n',
]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.sampled_from(["recall", "auc-pr", "binary_accuracy"]), st.lists(st.sampled_from(WORDS), max_size=5))
def test_any_text_is_refused_or_round_trips(name, words):
    try:
        choice = choose_metric(name, "".join(words))
    except MetricParameterError:
        return
    assert re.fullmatch(r"[a-z0-9_.-]+", choice.key)
    values = {name: getattr(choice, name) for name in PARAMETER_NAMES}
    written = ", ".join(f"{name}={str(value).lower()}" for name, value in values.items() if value is not None)
    assert choose_metric(choice.name, written) == choice
