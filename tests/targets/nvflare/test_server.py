"""The server's mathematics, and what a faulty site can do to it."""

import numpy as np
import pytest
from nvflare.apis.dxo import DXO, DataKind
from nvflare.apis.shareable import Shareable, make_reply

import task_builder
from task_builder.api.simulate import simulate
from task_builder.local.runs.options import SimulationOptions
from task_builder.runtime.round import graphs
from tests import builds
from tests.targets.nvflare.jobs import SITES, Job, difference, flat, read_weights, training_script

pytestmark = pytest.mark.slow
ONE_SITES_MOST = builds.SERVER_RATE * builds.CLIPPED / builds.GOAL


def idle(task):
    return difference()


def with_one(bundle, folder, reply, rounds=1, **more_sites):
    sites = {"site-1": lambda task: reply, "site-2": idle, "site-3": idle, **more_sites}
    return Job(bundle, folder, sites, rounds=rounds)


def moved(job):
    return np.linalg.norm(flat(job.weights()) - flat(job.initial))


@pytest.mark.parametrize("name", ["fed_avg", "fed_sgd", "adaptive", "frozen"])
def test_compiled_sites_agree_with_the_simulation(bundles, tmp_path, name):
    job = Job(bundles(name), tmp_path, evaluates=True).run()
    run = simulate(bundles(name), tmp_path / "data/all.csv", SimulationOptions(run_dir=tmp_path / "run"))
    expected = read_weights(run.checkpoint)
    assert moved(job) > 0.1
    assert job.weights().keys() == expected.keys()
    for key, weight in job.weights().items():
        np.testing.assert_allclose(weight, expected[key], atol=1e-5, rtol=0)
    for phase, key in (("training", "client_work/train/loss"), ("evaluation", "eval/loss")):
        losses = [record["metrics"][key] for record in job.records() if record["phase"] == phase]
        curve = run.metrics[key.removeprefix("client_work/")]
        np.testing.assert_allclose(losses, [value for _, value in curve], atol=1e-5)


def test_blt_adds_fresh_noise_of_the_stated_size(bundles, tmp_path):
    sites = dict.fromkeys(SITES, idle)
    jobs = [Job(bundles("blt"), tmp_path / str(run), sites).run() for run in range(6)]
    steps = np.array([flat(job.weights(1)) - flat(job.initial) for job in jobs])
    assert len({step.tobytes() for step in steps}) == len(jobs)
    assert 0.6 < steps.std() / ONE_SITES_MOST < 1.5  # 108 draws: each bound is over 5 standard errors away.


def test_export_reads_a_checkpoint(bundles, tmp_path):
    job = Job(bundles("blt"), tmp_path).run()
    task_builder.export(bundles("blt").path, job.home / "round_000003.ckp", tmp_path / "model.npz")
    with np.load(tmp_path / "model.npz") as exported:
        np.testing.assert_array_equal(
            np.concatenate([w.ravel() for w in exported.values()]), flat(job.weights())
        )


@pytest.mark.parametrize("kind", [DataKind.WEIGHT_DIFF, DataKind.WEIGHTS])
def test_a_huge_update_is_clipped(bundles, tmp_path, kind):
    job = with_one(bundles("fed_avg"), tmp_path, DXO(kind, difference(1e9).data)).run()
    assert moved(job) == pytest.approx(ONE_SITES_MOST, rel=1e-5)
    assert np.all(job.weights()["trainable/0"] > job.initial["trainable/0"])


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30, 1e300])
def test_an_update_that_is_not_finite_counts_as_zeros_and_is_not_replaced(bundles, tmp_path, caplog, value):
    reply = difference(0.01)
    reply.data["trainable/1"] = np.full(builds.CLASSES, value)
    job = with_one(bundles("fed_avg"), tmp_path, reply, spare=idle)
    job.run()
    assert moved(job) < 1e-7
    assert job.asked == [list(SITES)]
    assert job.records()[0]["metrics"]["aggregator/zeroed_updates"] == 1
    assert "site-1's update is not finite" in caplog.text


def _changed(**data):
    return DXO(
        DataKind.WEIGHT_DIFF, {**difference(1).data, **{n.replace("_", "/"): v for n, v in data.items()}}
    )


BAD_REPLIES = {
    "did not answer in time": None,
    "failed with 'EXECUTION_EXCEPTION'": make_reply("EXECUTION_EXCEPTION"),
    "not a DXO": Shareable({"weights": 1}),
    "sent 'METRICS', not WEIGHT_DIFF or WEIGHTS": DXO(DataKind.METRICS, {"loss": 1.0}),
    "processed by 'CKKS'": difference(1, PROCESSED_ALGORITHM="CKKS"),
    "sent no trainable/1": DXO(DataKind.WEIGHT_DIFF, {"trainable/0": np.ones((5, 3))}),
    "'evil\\n', which is not a weight": _changed(**{"evil\n": np.ones(1)}),
    "shape (3, 5), not (5, 3)": _changed(trainable_0=np.ones((3, 5))),
    "shape (1,), not (3,)": _changed(trainable_1=np.ones(1)),
    "trainable/1 as something other than": _changed(trainable_1=np.array(["1", "2", "3"])),
    "trainable/0 as something other than": _changed(trainable_0=[[1], [2, 3]]),
}


@pytest.mark.parametrize("fault", BAD_REPLIES)
def test_a_bad_reply_counts_as_zeros_and_nobody_replaces_its_site(bundles, tmp_path, caplog, fault):
    job = with_one(bundles("fed_avg"), tmp_path, BAD_REPLIES[fault], spare=lambda task: difference(1)).run()
    assert fault in caplog.text
    assert job.asked == [list(SITES)]
    assert moved(job) < 1e-7


def test_non_trainable_weights_never_change(bundles, tmp_path):
    reply = difference(0.01)
    reply.data["non_trainable/1"] = np.ones(builds.FEATURES)
    job = with_one(bundles("frozen"), tmp_path, reply).run()
    assert moved(job) > 0
    for name in ("non_trainable/0", "non_trainable/1"):
        np.testing.assert_array_equal(job.weights()[name], job.initial[name])


@pytest.mark.parametrize(("claim", "counted"), [(-0.5, -0.5), (0.5, 0.5), (-1e6, 0), (np.nan, 0), (0.4, 0)])
def test_a_sites_clipped_count_is_taken_only_if_it_is_a_half(bundles, tmp_path, claim, counted):
    reply = difference(uploads={"upload/quantile_estimator_state": np.array(claim, np.float32)})
    job = with_one(bundles("adaptive"), tmp_path, reply, rounds=2).run()
    clips = [record["metrics"]["aggregator/mean/dp_query_metrics/clip"] for record in job.records()]
    unclipped = counted / 3 + 0.5  # The other sites' updates are zero too.
    assert clips[1] / clips[0] == pytest.approx(np.exp(-0.2 * (unclipped - 0.5)), rel=1e-4)


def _statistics(bundle, **changes):
    ports = graphs.load_round(bundle.path / "rounds/training").client.outputs
    values = {p.name: np.ones(p.shape, np.float32) for p in ports if p.role is graphs.Role.STATISTIC}
    return values | {f"upload/metrics/{name}": np.array(value) for name, value in changes.items()}


@pytest.mark.parametrize(
    ("statistics", "metrics"),
    [
        ({"loss": np.nan}, {}),
        ({"loss": 1e38}, {}),
        ({"loss": [1.0, 2.0]}, {}),
        ({"num_examples": -5.0}, {}),
        ({"non_finite_devices": 7.0}, {}),
        ({}, {"accuracy": float("nan")}),
        ({}, {"accuracy": "high"}),
        ({}, {"\x1b[2J": 1.0}),
        ({}, {f"m{index}": 1.0 for index in range(101)}),
        ({}, [1.0]),
    ],
)
def test_bad_metrics_are_dropped_and_the_update_is_kept(bundles, tmp_path, caplog, statistics, metrics):
    reply = difference(0.01, uploads=_statistics(bundles("fed_avg"), **statistics), initial_metrics=metrics)
    job = with_one(bundles("fed_avg"), tmp_path, reply).run()
    assert moved(job) > 0
    assert job.records()[0]["metrics"].keys() == {"aggregator/zeroed_updates", "finalizer/learning_rate"}
    assert "its update counts, and its metrics do not" in caplog.text
    assert "\x1b" not in caplog.text


def test_the_server_keeps_nothing_unnoised_when_asked_not_to(bundles, tmp_path, caplog):
    reply = difference(np.nan, uploads=_statistics(bundles("fed_avg")), initial_metrics={"accuracy": 0.5})
    job = with_one(bundles("quiet"), tmp_path, reply).run()
    assert job.records()[0]["metrics"].keys() == {"finalizer/learning_rate"}
    assert "site-1" not in caplog.text
    assert moved(job) < 1e-7


def test_training_goes_on_when_an_evaluation_falls_short(bundles, tmp_path, caplog):
    sites = {**dict.fromkeys(SITES), "site-1": training_script("return model")}  # It has no @evaluate.
    job = Job(bundles("fed_avg"), tmp_path, sites, evaluates=True).run()
    assert len(job.checkpoints()) == 3
    assert ["error" in record for record in job.records()] == [False, True] * 3
    assert "the evaluation after round 3 is left out" in caplog.text
