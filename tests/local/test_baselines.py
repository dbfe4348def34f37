"""`simulate --baselines` and recalibration, against scikit-learn and formulas by hand."""

import csv
import json

import numpy as np
import pytest
import scipy.special
import tensorflow as tf
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import task_builder
from task_builder.bundle.contents import initial_weights, read_round
from task_builder.bundle.reading import read_config
from task_builder.local.runs.holding_out import people_in, split_within_sites
from task_builder.local.simulate.baselines import judging
from task_builder.local.simulate.baselines.plain_model import PlainModel, Rows, features_of
from task_builder.report.render.terminal import render_sections
from task_builder.report.sections import baselines
from task_builder.runtime.data import encode_examples, open_clients
from task_builder.runtime.data.records import write_records
from task_builder.spec.resolve.data import data_settings
from tests import builds
from tests.models.torch.test_torch_files import FILES
from tests.records import tasks
from tests.targets.nvflare.jobs import read_weights

pytestmark = pytest.mark.slow
SIZES = {"a": 200, "b": 350, "c": 600, "d": 1100, "e": 2000}
SLOPES = np.array([0.9, -0.7, 0.5, 0.3, 0.0])
BINARY = """
    model { loss: "binary_crossentropy" }
    policies {
      model_release_policy { num_max_training_rounds: 10 }
      dataset_policy { batch_size: 500  max_training_batches_per_client: 4 }
    }
    federated_learning { learning_process { client_learning_rate: 2  runtime_config { report_goal: 5 } } }
"""
MEASURED = """
    mode: TRAINING_AND_EVAL
    federated_learning { evaluation { report_goal: 5  evaluation_traffic: 0.2 } }
    differential_privacy { metrics_share: 0.1  max_examples_per_person: 3 }
"""
layers = tf.keras.layers


def patients(sizes, seed=0):
    """Site "a" has no case, and at "d" the inputs act the other way."""
    random, parts = np.random.default_rng(seed), []
    for site, size in sizes.items():
        people = np.repeat(np.arange(size), random.integers(1, 4, size))
        x = random.normal(size=(size, 5))[people] + random.normal(0, 0.3, (len(people), 5))
        risks = scipy.special.expit(x @ SLOPES * (-1 if site == "d" else 1) - 3.4) * (site != "a")
        ids = np.array([f"{site}{seed}-{each}" for each in people])
        parts.append((np.full(len(x), site, object), ids, x, (random.random(len(x)) < risks).astype(int)))
    return [np.concatenate(each) for each in zip(*parts, strict=True)]


def write(path, sites, ids, x, y):
    columns = {"client": sites, "patient": ids, **{f"x{i}": each for i, each in enumerate(x.T)}, "y": y}
    columns = {name: values for name, values in columns.items() if values is not None}
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    return path


def compared(bundle, data, folder, **options):
    options = task_builder.SimulationOptions(baselines=True, seed=1, run_dir=folder / "run", **options)
    return task_builder.simulate(bundle, data, options)


def sequential(*stack):
    builds.seed_weights()
    return tf.keras.Sequential([tf.keras.Input([5], name="x"), *stack])


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder, spec = tmp_path_factory.mktemp("study"), tasks.by_person(BINARY, MEASURED, sites=SIZES)
    bundle = tasks.build(folder, spec, model=sequential(layers.Dense(1, kernel_initializer="zeros")))
    table = write(folder / "all.csv", *(rows := patients(SIZES)))
    schema = read_round(bundle, "training").schema
    sites = open_clients(table, schema, settings=data_settings(tasks.spec(spec)))
    held = set.union(*people_in(split_within_sites(sites, schema.person)[1], schema.person).values())
    return (
        bundle,
        table,
        rows,
        np.array([each.encode() in held for each in rows[1]]),
        compared(bundle, table, folder),
    )


def test_pooled_and_alone_are_scikit_learns(study):
    *_, (sites, _, x, y), is_out, run = study
    found = run.baselines
    for group, model in [(found.overall, "pooled"), *((each, "alone") for each in found.sites[2:])]:
        own = sites == group.site if group.site else np.ones(len(y), bool)
        risks = (
            LogisticRegression().fit(x[own & ~is_out], y[own & ~is_out]).predict_proba(x[own & is_out])[:, 1]
        )
        result = group.models[model]
        assert result.score.value == pytest.approx(roc_auc_score(y[own & is_out], risks), abs=0.01)
        assert result.predicted_rate.value == pytest.approx(risks.mean(), abs=0.005)


def test_the_private_figures_are_the_checkpoints_and_a_shift_mends_its_rate(study):
    *_, (sites, ids, x, y), is_out, run = study
    kernel, bias = read_weights(run.checkpoint).values()
    risks, site = scipy.special.expit(x @ kernel + bias).ravel(), run.baselines.sites[-1]
    held, kept = (sites == "e") & is_out, (sites == "e") & ~is_out
    assert site.size == len(set(ids[held])) and site.true_rate.value == pytest.approx(y[held].mean())
    assert site.models["private"].score.value == pytest.approx(roc_auc_score(y[held], risks[held]), abs=1e-4)
    at_home = task_builder.Recalibration.fit(risks[kept], y[kept])
    assert site.shift == pytest.approx(at_home.shift, abs=1e-4)
    shifted = site.models["shifted"].predicted_rate.value
    assert shifted == pytest.approx(at_home.apply(risks[held]).mean(), abs=1e-5)
    assert abs(shifted - y[kept].mean()) < abs(risks[held].mean() - y[kept].mean()) / 2


def test_the_page_says_who_loses_and_the_file_has_the_figures(study):
    run = study[-1]
    page, (no_case, _, _, contrary, _) = (run.path / "report.html").read_text(), run.baselines.sites
    assert no_case.cases == 0 and no_case.models["alone"].score is None
    assert contrary.models["alone"].minus_private.low > 0 < contrary.models["last_layer"].minus_private.low
    assert "Better off alone than with the private model: d." in page
    assert "no held-out case" in page and "About 20% of each site" in page
    assert "d: Loses by joining." in render_sections([baselines.summary(run.baselines)])
    stored = json.loads((run.path / "baselines.json").read_text())
    assert stored["sites"][3]["models"]["alone"]["score"]["value"] == contrary.models["alone"].score.value
    value, error = (run.metrics[f"site/c/eval/loss{end}"][-1][1] for end in ("", "_standard_error"))
    assert f"{value:.4g} ± {error:.2g}" in page and "site/c" not in page


def test_a_run_with_baselines_is_not_resumed_without_them(study):
    bundle, table, *_, run = study
    with pytest.raises(task_builder.InputError, match="started with --baselines"):
        task_builder.simulate(bundle, table, task_builder.SimulationOptions(seed=1, run_dir=run.path))


def outcomes(logits, labels, owners):
    return {"logit": logits, "label": labels, "owner": owners, "weight": np.ones(len(labels))}


def test_auc_is_the_share_of_pairs_in_order():
    random = np.random.default_rng(0)
    scores, labels, weights = (
        random.integers(0, 6, 40),
        random.integers(0, 2, 40),
        random.integers(0, 4, (3, 40)),
    )
    wins = (np.sign(scores[:, None] - scores) + 1) / 2
    pairs = [np.outer(each * labels, each * (1 - labels)) for each in weights]
    expected = [(each * wins).sum() / each.sum() for each in pairs]
    np.testing.assert_allclose(judging.auc(scores, labels, weights), expected)


def test_intervals_resample_people_and_differences_are_paired():
    random = np.random.default_rng(0)
    labels = random.integers(0, 2, 400)
    logits = labels + random.normal(size=400)

    def group(copies):
        rows = [np.repeat(each, copies) for each in (logits, labels, np.arange(400))]
        return judging.judge(
            None, "auc", {"private": outcomes(*rows), "alone": outcomes(rows[0] + 1, *rows[1:])}
        )

    once, often = group(1), group(9)
    score = once.models["private"].score
    assert vars(often.models["private"].score) == pytest.approx(vars(score))
    wins = logits[labels == 1, None] > logits[labels == 0]
    error = np.sqrt(sum(wins.mean(axis).var() / wins.shape[1 - axis] for axis in (0, 1)))  # DeLong's.
    assert score.high - score.low == pytest.approx(2 * 1.96 * error, rel=0.12)
    assert once.models["alone"].minus_private == baselines.Estimate(0, 0, 0)


def test_without_noise_is_the_task_with_its_noise_off(tmp_path):
    sites, _, x, _ = patients({"<b>x</b>": 30, "=1+1": 30, "z": 30})
    table = write(tmp_path / "all.csv", sites, None, x, np.digitize(x[:, 0], [-0.5, 0.5]))
    regression = 'model { loss: "mean_squared_error" from_logits: false }'
    noisy, quiet = (
        compared(
            tasks.build(tmp_path / name, regression, more, model=sequential(layers.Dense(1))),
            table,
            tmp_path / name,
        )
        for name, more in (("noisy", ""), ("quiet", tasks.NOISE_OFF))
    )
    assert (noisy.baselines.metric, noisy.baselines.unit) == ("loss", "records")
    loud, silenced = (noisy.baselines.overall.models[name].score.value for name in ("private", "no_noise"))
    assert silenced == pytest.approx(quiet.baselines.overall.models["private"].score.value, rel=2e-3)
    assert loud != pytest.approx(silenced, rel=2e-2)
    page = (noisy.path / "report.html").read_text()
    assert "&lt;b&gt;x&lt;/b&gt;" in page and "<b>x" not in page


def test_whole_sites_with_a_deep_model_and_held_out_data(tmp_path):
    spec = builds.make_spec(more='mode: TRAINING_ONLY model { from_logits: false } targets: ["tff"]')
    spec.federated_learning.ClearField("evaluation")
    model = sequential(layers.Dense(8, "tanh"), layers.Dropout(0.1), layers.Dense(3, "softmax"))
    bundle = builds.build(tmp_path / "bundle", spec, model)

    def table(name, sizes, seed, *, named=True):
        sites, _, x, _ = patients(sizes, seed)
        return write(tmp_path / name, sites if named else None, None, x, np.digitize(x[:, 0], [-0.5, 0.5]))

    data = table("all.csv", dict.fromkeys("xyz", 60), 0)
    found = compared(
        bundle, data, tmp_path / "1", eval_data=table("out.csv", {"x": 60, "z": 60}, 1)
    ).baselines
    assert found.metric == "accuracy" and [each.size > 0 for each in found.sites] == [True, False, True]
    assert min(found.overall.models[name].score.value for name in ("pooled", "alone")) > 0.9
    found = compared(
        bundle, data, tmp_path / "2", eval_data=table("one.csv", {"x": 60}, 1, named=False)
    ).baselines
    assert not found.sites and list(found.overall.models) == ["private", "no_noise", "pooled"]
    with pytest.raises(task_builder.InputError, match="up to 50 sites, and the data has 60"):
        compared(bundle, data, tmp_path / "3", split=60)


def _unscaled(x, y):
    rows = {"x": (x * [15, 0.3, 60, 1, 5] + [60, 1, 250, 0, 30]).astype(np.float32), "y": y}
    return sequential(layers.Dense(1, "sigmoid", kernel_initializer="zeros")), "binary_crossentropy", rows


def _two_outputs(x, y):
    given = tf.keras.Input([5], name="x")
    model = tf.keras.Model(given, [layers.Dense(1, name="size")(given), layers.Dense(2, name="ill")(given)])
    model.compile(loss={"size": "mse", "ill": tf.keras.losses.SparseCategoricalCrossentropy(True)})
    return model, None, {"x": x, "ill": y, "size": x[:, 0]}


def _own_loss(x, y):
    model = sequential(layers.Dense(2))
    model.compile(loss=lambda label, out: tf.nn.softmax_cross_entropy_with_logits(label, out))
    return model, None, {"x": x, "y": np.eye(2)[y]}


@pytest.mark.parametrize("make", [_unscaled, _two_outputs, _own_loss])
def test_other_forms_of_a_logistic_model_reach_scikit_learns_auc(make, tmp_path):
    sites, _, x, y = patients({"x": 1500, "y": 1500})
    model, loss, rows = make(x.astype(np.float32), y)
    spec = tasks.spec("federated_learning { learning_process { runtime_config { report_goal: 2 } } }")
    spec.model.Clear()
    if loss:
        spec.model.loss = loss
    bundle = builds.build(tmp_path / "bundle", spec, model)
    schema, is_out = read_round(bundle, "training").schema, np.arange(len(y)) % 2 == 1
    for folder, side in (("in", ~is_out), ("out", is_out)):
        for site in "xy":
            own = {name: each[side & (sites == site)] for name, each in rows.items()}
            write_records(tmp_path / folder / f"{site}.tfrecord", encode_examples(schema, own))
    found = compared(bundle, tmp_path / "in", tmp_path, eval_data=tmp_path / "out").baselines
    risks = LogisticRegression().fit(x[~is_out], y[~is_out]).predict_proba(x[is_out])[:, 1]
    pooled = found.overall.models["pooled"]
    assert pooled.score.value == pytest.approx(roc_auc_score(y[is_out], risks), abs=0.005)
    assert pooled.predicted_rate.value == pytest.approx(risks.mean(), abs=0.003)


def test_padding_is_not_judged_and_a_bad_row_is_named(tmp_path):
    model = tf.keras.Sequential(
        [
            tf.keras.Input([4], dtype="int32", name="x"),
            layers.Embedding(4, 3, mask_zero=True),
            layers.Dense(4),
        ]
    )
    bundle, random = tasks.build(tmp_path, model=model), np.random.default_rng(0)
    schema = read_round(bundle, "training").schema
    for site in "xyz":
        x = random.integers(0, 4, (60, 4))
        y = np.where(x > 0, x, random.integers(0, 4, x.shape))
        write_records(tmp_path / f"in/{site}.tfrecord", encode_examples(schema, {"x": x, "y": y}))
    found = compared(bundle, tmp_path / "in", tmp_path / "1").baselines
    assert found.overall.models["pooled"].score.value == 1
    write_records(tmp_path / "out/x.tfrecord", encode_examples(schema, {"x": x, "y": y + 7}))
    with pytest.raises(task_builder.InputError, match=r"cannot take some of the rows: .*label value"):
        compared(bundle, tmp_path / "in", tmp_path / "2", eval_data=tmp_path / "out")


def test_a_pytorch_network_is_fitted_and_its_last_layer_found(tmp_path):
    bundle, x = tasks.build(tmp_path, model=FILES / "mlp.pt2"), np.random.default_rng(0).normal(size=(150, 5))
    table = write(tmp_path / "all.csv", np.resize(list("xyz"), 150), None, x, x[:, :3].argmax(1))
    assert compared(bundle, table, tmp_path).baselines.overall.models["pooled"].score.value > 0.8
    schema = read_round(bundle, "training").schema
    rows = Rows(features_of(open_clients(table, schema).examples(0), schema), np.arange(50))
    model = PlainModel(bundle, read_config(bundle), schema, rows)
    last = sum(each.size for each in list(initial_weights(bundle).values())[-2:])
    assert np.flatnonzero(model.is_last_layer).tolist() == list(range(model.start.size))[-last:]


def test_a_shift_finds_a_known_bias_and_is_finite_without_cases():
    random = np.random.default_rng(0)
    logits = random.normal(-3, 1, 200_000)
    cases, risks = random.random(len(logits)) < scipy.special.expit(logits), scipy.special.expit(logits - 1)
    assert task_builder.Recalibration.fit(risks, cases).shift == pytest.approx(1, abs=0.03)
    assert task_builder.Recalibration.fit([0.2] * 9, [0] * 9).apply(0.2) == pytest.approx(0.05)


@pytest.mark.parametrize(
    ("risks", "cases", "message"),
    [([-2.0], [0], "not from 0 to 1"), ([0.1], [2], "neither 0 nor 1"), ([0.1, 0.9], [1], "2 risks and 1")],
)
def test_a_shift_refuses_what_are_not_risks_and_outcomes(risks, cases, message):
    with pytest.raises(task_builder.InputError, match=message):
        task_builder.Recalibration.fit(risks, cases)
