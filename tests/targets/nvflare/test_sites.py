"""Compiled sites, and sites with their own code."""

import dataclasses
import stat
import threading

import numpy as np
import pytest
from nvflare.apis.dxo import DataKind, MetaKey, from_shareable

from task_builder.runtime.server.errors import JobError
from task_builder.runtime.server.replies import Request
from task_builder.targets.nvflare.job import decorators, messages, settings
from tests.targets.nvflare.jobs import RETURNS, SITES, Job, flat, training_script

SCORE = "@evaluate\ndef score(model):\n    {}"
IDLE = "return model"


def ask(job, task_name="train", index=0, timeout=60):
    return job.answer(
        "site-1", task_name, messages.task_message(Request("", index, 3, job.initial, {}), timeout)
    )


def poll(job):
    return job.poll(["site-1"])["site-1"].phases


def is_zeros(reply):
    return not flat(from_shareable(reply).data).any()


def one_site(bundle, folder, script):
    return Job(bundle, folder, {"site-1": script})


@pytest.mark.parametrize("style", RETURNS)
def test_a_numpy_site_trains_as_a_compiled_one_does(bundles, tmp_path, style):
    compiled = Job(bundles("fed_avg"), tmp_path / "compiled").run()
    job = Job(bundles("fed_avg"), tmp_path, dict.fromkeys(SITES, training_script(RETURNS[style]))).run()
    assert np.linalg.norm(flat(job.weights()) - flat(job.initial)) > 0.1
    np.testing.assert_allclose(flat(job.weights()), flat(compiled.weights()), atol=1e-6, rtol=0)
    assert {from_shareable(reply).data_kind for reply in job.replies} == {DataKind.WEIGHT_DIFF}


def test_compiled_sites_state_the_kind_and_their_steps(bundles, tmp_path):
    job = Job(bundles("fed_avg"), tmp_path, evaluates=True, rounds=1).run()
    sent = [from_shareable(reply) for reply in job.replies]
    assert [dxo.data_kind for dxo in sent] == [DataKind.WEIGHT_DIFF] * 3 + [DataKind.METRICS] * 3
    assert [dxo.meta[MetaKey.NUM_STEPS_CURRENT_ROUND] for dxo in sent[:3]] == [1, 3, 5]


def test_metrics_travel_with_their_own_round_only(bundles, tmp_path):
    script = training_script(
        "model.meta['NUM_STEPS_CURRENT_ROUND'] = np.int64(7); model.meta['note'] = 1; return model",
        SCORE.format("return [{'first': np.float32(0.5)}, 2.0, {}][model.current_round]"),
    )
    job = one_site(bundles("fed_avg"), tmp_path, script)
    metas = [from_shareable(ask(job, index=index)).meta for index in range(3)]
    assert [meta.get(MetaKey.INITIAL_METRICS) for meta in metas] == [{"first": 0.5}, {"metric": 2.0}, None]
    assert metas[0][MetaKey.NUM_STEPS_CURRENT_ROUND] == 7
    assert "note" not in metas[0]
    alone = from_shareable(ask(job, "validate", index=1))
    assert (alone.data_kind, alone.data) == (DataKind.METRICS, {"metric": 2.0})


def test_the_server_averages_scripts_metrics(bundles, tmp_path):
    script = training_script(IDLE, SCORE.format("return {'number': float(model.meta['site_name'][-1])}"))
    job = Job(bundles("fed_avg"), tmp_path, dict.fromkeys(SITES, script), evaluates=True, rounds=1).run()
    assert job.records()[0]["metrics"]["sites/number"] == 2
    assert job.records()[1]["metrics"] == {"sites/number": 2}


def test_evaluating_cannot_alter_the_model_that_is_trained(bundles, tmp_path):
    script = training_script(IDLE, SCORE.format("model.params['trainable/0'] += 1; return 0.0"))
    assert not flat(from_shareable(ask(one_site(bundles("fed_avg"), tmp_path, script))).data).any()


def test_a_script_sends_no_non_trainable_weight(bundles, tmp_path):
    reply = ask(one_site(bundles("frozen"), tmp_path, training_script(IDLE)))
    assert list(from_shareable(reply).data) == ["trainable/0", "trainable/1"]


def test_sites_send_only_the_update_when_only_noised_values_are_released(bundles, tmp_path):
    body = "return FLModel(params=trained(model), metrics={'a': 1.0}, meta={'NUM_STEPS_CURRENT_ROUND': 3})"
    sites = {**dict.fromkeys(SITES), "site-1": training_script(body, SCORE.format("return 1.0"))}
    job = Job(bundles("quiet"), tmp_path, sites, rounds=1).run()
    assert [from_shareable(reply).meta for reply in job.replies] == [
        {MetaKey.FILTER_HISTORY: ["ConvertKeptWeights"]},
        {messages.UPLOADS: {}},
        {messages.UPLOADS: {}},
    ]


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (training_script("pass"), "the @train function returned nothing"),
        (training_script("return model.params"), "returned a value of type dict; return the FLModel"),
        (training_script("return FLModel(metrics={})"), "has nothing as params"),
        (training_script("return FLModel(params={'kernel': 1})"), "'kernel', which is not one of"),
        (training_script("del model.params['trainable/1']; return model"), "returned no trainable/1"),
        (training_script("model.params['trainable/1'] = 0.0; return model"), "numbers of shape (3,)"),
        (training_script(IDLE, SCORE.format("pass")), "the @evaluate function gave nothing"),
        (training_script(IDLE, SCORE.format("return {'a': [1, 2]}")), "a value of type list for 'a'"),
        (training_script(IDLE, "@train\ndef again(model): pass"), "2 functions marked @train"),
        (training_script(IDLE, "@evaluate\ndef score(): pass"), "global model as its first argument"),
        ("import numpy", "no function marked @train"),
    ],
    ids=range(11),
)
def test_a_scripts_mistake_is_named(bundles, tmp_path, caplog, script, message):
    job = one_site(bundles("fed_avg"), tmp_path, script)
    assert not poll(job) or is_zeros(ask(job))
    assert message in caplog.text


def test_a_marked_function_can_still_be_called():
    @decorators.train
    def fit(model, rate=2):
        return model * rate

    assert fit(3) == 6


@pytest.mark.parametrize(
    "script",
    [
        None,
        training_script("raise ValueError('Jane' + ' Doe')"),
        training_script("raise SystemExit('Jane Doe')"),
    ],
    ids=["data", "exception", "exit"],
)
def test_what_may_quote_data_is_neither_sent_nor_in_nvflares_log(bundles, tmp_path, caplog, script):
    job = one_site(bundles("fed_avg"), tmp_path, script)
    (tmp_path / "data/site-1.csv").write_text("x0,x1,Jane Doe,x3,x4,z\n1,2,3,4,5,0\n")
    reply = ask(job)
    log = tmp_path / "task_builder_errors.txt"
    assert is_zeros(reply)
    assert "Jane" not in repr(reply) + caplog.text
    assert str(log) in caplog.text
    assert "Jane Doe" in log.read_text()
    assert stat.S_IMODE(log.stat().st_mode) == 0o600


@pytest.mark.parametrize("keeps_good_rows", [True, False])
def test_bad_rows_leave_a_sites_reply_and_log_as_they_were(bundles, tmp_path, caplog, keeps_good_rows):
    clean, spoilt = (
        Job(bundles("fed_avg"), tmp_path / name, evaluates=True, rounds=1) for name in ("clean", "spoilt")
    )
    header, *rows = (clean.folder / "data/site-3.csv").read_text().splitlines()
    rows = rows if keeps_good_rows else []
    (clean.folder / "data/site-3.csv").write_text("\n".join([header, *rows]))
    bad = ["1,2,Jane Doe,4,5,0", '"1,2,3,4,5,0', "1,2,3,4,5,77"]
    (spoilt.folder / "data/site-3.csv").write_text("\n".join([header, *bad, *rows]))
    assert repr(spoilt.run().replies) == repr(clean.run().replies) and not caplog.text
    np.testing.assert_array_equal(flat(spoilt.weights()), flat(clean.weights()))
    log = (spoilt.folder / "task_builder_errors.txt").read_text()
    assert "Jane Doe" in log and "the model cannot take 1 of" in log


def test_a_site_that_hangs_gives_up_and_later_recovers(bundles, tmp_path, caplog, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(threading, "release_site", release, raising=False)
    script = training_script(
        "import threading; threading.release_site.wait(); return FLModel(params=trained(model))"
    )
    job = one_site(bundles("fed_avg"), tmp_path, script)
    assert poll(job) and all(is_zeros(ask(job, timeout=1)) for _ in range(2))
    assert "stopped waiting" in caplog.text
    assert "still busy" in caplog.text
    release.set()
    job._executors["site-1"]._worker._last.result()
    assert not is_zeros(ask(job))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", f"set {settings.SITE_DATA}"),
        ("data.csv", "give an absolute path"),
        ("/no/data.csv", "nothing at"),
    ],
)
def test_a_site_with_a_wrong_setting_stops_the_job_before_it_spends_anything(
    bundles, tmp_path, caplog, data, message
):
    job = Job(bundles("fed_avg"), tmp_path)
    job.data = data
    with pytest.raises(JobError, match=r"needs 3 sites and has 0 \(site-1 cannot take part in training"):
        job.run()
    assert message in caplog.text and not job.asked


def test_min_example_count_counts_the_rows_that_were_read_in_every_round(bundles, tmp_path):
    job = Job(bundles("fed_avg"), tmp_path, {"site-1": None}, report_goal=1)
    (tmp_path / "data/site-1.csv").write_text("x0,x1,x2,x3,x4,y\n1,2,3,4,5,0\n1,2,3,4,5,77\n")
    dataclasses.replace(job.rules, min_example_count=2).save(job.assets)
    assert [is_zeros(reply) for reply in job.run().replies] == [False] * 3


def test_only_known_placeholders_are_filled(monkeypatch, tmp_path):
    monkeypatch.setenv(settings.SITE_DATA, "/a b/{old}/{site}{.csv")
    assert (
        str(settings.filled_path(settings.Settings.load(tmp_path).site_data, site="{old}é"))
        == "/a b/{old}/{old}é{.csv"
    )


@pytest.mark.parametrize("text", ["0", "-1", "1.5", "10m", "1" * 30])
def test_a_bad_timeout_is_refused(monkeypatch, text, tmp_path):
    monkeypatch.setenv(settings.TIMEOUT, text)
    with pytest.raises(JobError, match="whole number of seconds"):
        settings.Settings.load(tmp_path)
