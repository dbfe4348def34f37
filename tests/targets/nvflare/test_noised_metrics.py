"""With metrics_share, the server lets nothing exact out, and keeps the evaluation's limit."""

import logging

import numpy as np
import pytest
from nvflare.apis.dxo import DataKind, MetaKey, from_shareable

from task_builder.runtime.server import sites as server
from task_builder.runtime.server.errors import JobError
from task_builder.targets.nvflare.job import messages
from tests import builds
from tests.targets.nvflare.jobs import RETURNS, SITES, Job, difference, training_script

pytestmark = pytest.mark.slow
PARTICIPANTS, LOSS = "client_work/train/participants", "client_work/train/loss"


def sending(vector, **update):
    return lambda task: difference(
        **update, **{messages.UPLOADS: {"upload/statistics": np.array(vector, np.float32)}}
    )


def test_compiled_sites_send_the_vector_and_no_count(bundles, tmp_path):
    job = Job(bundles("noised"), tmp_path, evaluates=True).run()
    for reply in job.replies:
        meta = reply["DXO"]["meta"]
        assert list(meta[messages.UPLOADS]) == ["upload/statistics"] and "NUM_STEPS_CURRENT_ROUND" not in meta
    training, evaluation = (record["metrics"] for record in job.records()[:2])
    assert training[PARTICIPANTS] == evaluation["eval/participants"] == pytest.approx(3)
    assert "eval/loss_standard_error" in evaluation and "aggregator/zeroed_updates" not in training


def test_the_server_clips_the_vector_again_and_logs_no_zeroed_update(bundles, tmp_path, caplog):
    sites = dict(
        zip(SITES, [sending([1e9, 0, 0]), sending([np.nan, 1, 1]), sending([0, 0, 0], w=np.nan)], strict=True)
    )
    with caplog.at_level(logging.WARNING):
        job = Job(bundles("noised"), tmp_path, sites).run()
    assert job.records()[0]["metrics"][PARTICIPANTS] == pytest.approx(np.sqrt(3) * (1 - 2**-15), rel=1e-5)
    assert not caplog.records


SCRIPT = training_script(
    "return FLModel(params=trained(model), metrics={'a': 0.5}, meta={'NUM_STEPS_CURRENT_ROUND': 3})",
    "@evaluate\ndef score(model):\n    return 0.123456789",
)


def test_a_script_sends_no_metrics_and_no_steps_and_the_task_finishes(bundles, tmp_path, caplog):
    job = Job(bundles("noised"), tmp_path, dict.fromkeys(SITES, SCRIPT), evaluates=True).run()
    sent = [from_shareable(reply) for reply in job.replies]
    assert {key for dxo in sent for key in dxo.meta} == {MetaKey.FILTER_HISTORY}
    assert [dxo.data for dxo in sent if dxo.data_kind == DataKind.METRICS] == [{}] * 9
    assert [each["metrics"] for each in job.records() if each["phase"] == "evaluation"] == [{}] * 3
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_script_s_site_counts_as_zeros_and_nobody_is_asked_in_its_place(bundles, tmp_path):
    # The second script has no @evaluate.
    sites = {"site-1": SCRIPT, "site-2": training_script(RETURNS["weights"]), "site-3": None, "site-4": None}
    job = Job(bundles("noised"), tmp_path, sites, evaluates=True, rounds=1).run()
    assert job.asked == [list(SITES)] * 2
    x, y = builds.make_clients()[2]
    logits = x @ job.weights()["trainable/0"] + job.weights()["trainable/1"]
    metrics = job.records()[1]["metrics"]
    assert metrics["eval/participants"] == pytest.approx(1, abs=1e-5)
    accuracy = np.mean(logits.argmax(1) == y[:, 0])
    assert metrics["eval/sparse_categorical_accuracy"] == pytest.approx(accuracy, abs=1e-4)


@pytest.mark.parametrize("drawn", [0, 2])
def test_with_sampling_the_metrics_are_the_drawn_sites(bundles, drawn, tmp_path, monkeypatch):
    monkeypatch.setattr(server, "poisson_sample", lambda names, odds: list(names)[:drawn])
    sites = {f"site-{number}": sending([1, 0.5, 0.5]) for number in range(6)}
    metrics = Job(bundles("noised_sampled"), tmp_path, sites).run().records()[0]["metrics"]
    assert metrics[PARTICIPANTS] == pytest.approx(drawn, abs=1e-5) and LOSS in metrics


def test_the_evaluation_s_cap_holds_across_restarts(tmp_path):
    spec = builds.make_spec(more="federated_learning { evaluation { max_participations: 2 report_goal: 2 } }")
    bundle, outcomes = builds.build(tmp_path / "bundle", spec, targets=["nvflare"]), []
    for done in range(1, 5):
        job = Job(bundle, tmp_path / str(done), evaluates=True)
        (job.folder / "server").symlink_to(tmp_path)
        outcomes.append(job.run(until=done).records()[-1])
    assert ["metrics" in each for each in outcomes] == [True, True, True, False]
    assert "max_participations keeps 3 out" in outcomes[-1]["error"]


def test_a_task_cannot_go_on_with_other_evaluations(tmp_path):
    def job(name, period, rounds):
        more = f'federated_learning {{ evaluation {{ checkpoint_selector: "every_{period}_round" }} }}'
        spec = builds.make_spec(privacy="metrics_share: 0.1", more=more)
        made = Job(
            builds.build(tmp_path / f"{name}_bundle", spec, targets=["nvflare"]),
            tmp_path / name,
            rounds=rounds,
        )
        (made.folder / "server").symlink_to(tmp_path)
        return made

    job("first", 8, 1).run()
    with pytest.raises(JobError, match=r"metrics_share: 0.1 \} and 1 evaluations"):
        job("second", 1, 2).run()
