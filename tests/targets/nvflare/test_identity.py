"""An unchanged task never gets a fresh ledger, and with it a second privacy budget."""

import dataclasses
import json

import numpy as np
import pytest

import task_builder
from task_builder.api.check import run_front_end
from task_builder.privacy.mechanisms import blt
from task_builder.privacy.mechanisms.blt import Blt
from task_builder.runtime.server.errors import JobError
from task_builder.runtime.server.ledger import open_ledger
from task_builder.spec.text.spec import format_spec
from task_builder.targets.nvflare.rules import identity, job_rules
from tests import builds

WEIGHTS = {"w": np.arange(3, dtype=np.float32)}


def spec(**changes):
    more = "policies { min_separation_policy { minimum_separation: 2 } } " + changes.pop("more", "")
    return builds.make_spec(
        "BLT", privacy="noise_multiplier: 0 " + changes.pop("privacy", ""), more=more, **changes
    )


def resolution(source):
    return run_front_end(source, task_builder.Options(), None).resolution


def rules(source, weights=WEIGHTS):
    task = resolution(source).task
    return dataclasses.replace(job_rules(task), identity=identity(task, weights, "huber"))


def fit_as_another_processor_does(monkeypatch):
    def nudged(*arguments, fit=blt.best_buffers):
        buffers = fit(*arguments)
        return Blt(
            buffers.blt_decays, tuple(float(np.float32(0.999 * scale)) for scale in buffers.blt_scales)
        )

    monkeypatch.setattr(blt, "best_buffers", nudged)


def test_the_identity_is_the_same_in_every_release():
    assert rules(spec()).identity == "6ad029f0188e856f"


@pytest.mark.parametrize(
    "change",
    [
        {"process": 'metrics { name: "mean" }'},
        {"more": "use_daf: true federated_learning { evaluation { report_goal: 2 } }"},
        {"process": "client_epochs: 1 server_optimizer: SGD"},
    ],
)
def test_what_leaves_the_training_alone_leaves_the_identity(change):
    assert rules(spec(**change)).identity == rules(spec()).identity


def test_another_training_has_another_identity():
    changes = [
        "client_learning_rate: 0.01",
        "server_momentum: 0.5",
        "type: FED_SGD",
        "runtime_config { report_goal: 9 }",
    ]
    found = [rules(spec()), rules(spec(), {"w": -WEIGHTS["w"]}), rules(spec(privacy="clip_norm: 2"))]
    found += [rules(spec(process=change)) for change in changes]
    assert len({each.identity for each in found}) == len(found)


def test_a_resolved_spec_gives_the_same_task_on_another_processor(tmp_path, monkeypatch):
    here = resolution(spec())
    (tmp_path / "spec.textproto").write_text(format_spec(here.config))
    fit_as_another_processor_does(monkeypatch)
    assert resolution(spec()).task != here.task
    assert resolution(tmp_path / "spec.textproto").task == here.task


def test_a_build_with_other_noise_stops_and_its_advice_works(tmp_path, monkeypatch):
    with open_ledger(tmp_path, rules(spec())) as ledger:
        ledger.commit(WEIGHTS, ["a"], {})
    fit_as_another_processor_does(monkeypatch)
    with (
        pytest.raises(JobError, match="began with other noise") as failure,
        open_ledger(tmp_path, rules(spec())),
    ):
        pass
    advice = str(failure.value).partition("differential_privacy {")[2].partition("}")[0]
    with open_ledger(tmp_path, rules(spec(privacy=advice))) as ledger:
        assert ledger.rounds_done == 1
        with pytest.raises(JobError, match="keeps another state"):
            ledger.latest_state(["w", "momentum"])


def test_a_ledger_from_a_later_release_is_refused(tmp_path):
    with open_ledger(tmp_path, rules(spec())) as ledger:
        ledger.commit(WEIGHTS, [], {})
    path = ledger.folder / "ledger.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 4}))
    with pytest.raises(JobError, match="a newer task_builder"), open_ledger(tmp_path, rules(spec())):
        pass


@pytest.mark.parametrize(
    ("buffers", "message"),
    [
        ("blt_decays: [0.5]", "has 0 entries, and blt_decays has 1"),
        ("blt_decays: [0.5, 0.9] blt_scales: [0.6, 0.6]", "adds up to more than 1"),
        ("blt_decays: [1.5] blt_scales: [0.1]", "is 1.5, which is out of range"),
    ],
)
def test_buffers_without_a_known_sensitivity_are_refused(buffers, message):
    with pytest.raises(task_builder.InputError, match=message):
        resolution(spec(privacy=buffers))
