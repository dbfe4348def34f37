"""The rules that the report says the edge server enforces."""

import collections
import dataclasses
import itertools
import logging
import random

import numpy as np
import pytest

import task_builder
from task_builder.runtime.edge.messages import Notice, Report
from task_builder.runtime.edge.root import Timeouts
from tests import builds
from tests.runtime.edge.tree import Tree, bundle, clock, until
from tests.targets.nvflare.jobs import ledger_counts

pytestmark = pytest.mark.slow
__all__ = ["clock"]
TRAINING = "mode: TRAINING_ONLY"
ROOMY = "runtime_config { over_selection_rate: 0.7 }"  # Five places for a goal of three.
STEP = 0.01


def deliver(tree, tickets, leaf=0, phase="training", **parts):
    for device, ticket in tickets.items():
        assert tree.accept(device, ticket, tree.upload(STEP, phase, **parts), leaf)


def test_it_over_selects_and_applies_what_came_by_the_deadline(tmp_path, clock):
    with Tree(bundle(more=TRAINING, process=ROOMY), tmp_path, pumped=False) as tree:
        tree.at_round(1)
        tickets = tree.invite(*"abcdefg")
        assert list(tickets) == list("abcde") and not tree.invite("h", leaf=1)
        deliver(tree, {name: tickets[name] for name in "ab"})
        clock[0] += 599
        assert not tree.invite(*"hij", leaf=1) and tree.leaves[0].notice.round == 1
        clock[0] += 1
        tree.at_round(2)
        assert not tree.accept("c", tickets["c"], tree.upload(1))  # Too late.
        assert tree.cohorts() == [list("abcde")] and ledger_counts(tree.home) == dict.fromkeys("abcde", 1)
        np.testing.assert_allclose(tree.total_applied(1), 2 * STEP, atol=1e-6)


def test_inviting_ends_a_fixed_time_after_the_goal_however_soon_results_come(tmp_path, clock):
    task = bundle(more=TRAINING, process=ROOMY)
    with Tree(task, tmp_path, pumped=False, timeouts=Timeouts(60, 60, 10)) as tree:
        tree.at_round(1)
        deliver(tree, tree.invite(*"ab"))
        clock[0] += 1e6  # A round waits for its goal for ever.
        deliver(tree, tree.invite("c"))
        clock[0] += 9
        late = tree.invite("d")
        clock[0] += 1
        assert late and not tree.invite("e")
        deliver(tree, late)
        tree.at_round(2)
        np.testing.assert_allclose(tree.total_applied(1), 4 * STEP, atol=1e-6)


def test_a_device_counts_once_however_it_comes(tmp_path):
    with Tree(bundle(more=TRAINING, process=ROOMY), tmp_path, pumped=False) as tree:
        tree.at_round(1)
        tickets = tree.invite("a")
        assert tree.invite("a", leaf=1) == tickets
        outcomes = [leaf.accept("a", tickets["a"], tree.upload(STEP)) for leaf in tree.leaves * 2]
        assert sorted(each.result(60) for each in outcomes[:2]) == [False, True]
        assert not tree.invite("a") and not tree.accept("a", tickets["a"], tree.upload(1), leaf=1)
        tree.pump()
        report = Report(tree.relay.notice.attempt, tickets=[tickets["a"]], total=tree.upload(1))
        forged = dataclasses.replace(report, tickets=["made up"])
        for each in (report, forged, dataclasses.replace(report, attempt="another")):
            tree.root.exchange(each)
        deliver(tree, tree.invite("b", "c"))
        tree.at_round(2)
        np.testing.assert_allclose(tree.total_applied(1), 3 * STEP, atol=1e-6)


def test_separation_and_the_cap_hold_when_the_root_restarts_in_every_round(tmp_path):
    more = TRAINING + " policies { min_separation_policy { minimum_separation: 2 } }"
    task, devices, chance = (
        bundle(7, more, privacy="max_participations: 2"),
        list("abcdefghijkl"),
        random.Random(0),
    )
    for number in range(1, 8):
        for results in (2, 3):  # The first try stops one short, and must leave no trace.
            with Tree(task, tmp_path, pumped=False) as tree:
                tree.at_round(number)
                tickets = tree.invite(*chance.sample(devices, len(devices)))
                deliver(tree, dict(list(tickets.items())[:results]))
                tree.pump()
                until(lambda tree=tree, done=number - (results < 3): tree.rounds_done() == done)
    cohorts = tree.cohorts()
    assert [len(each) for each in cohorts] == [3] * 7
    assert not any(set(one) & set(other) for one, other in itertools.pairwise(cohorts))
    assert max(collections.Counter(device for each in cohorts for device in each).values()) == 2
    for number in range(1, 8):
        np.testing.assert_allclose(tree.total_applied(number), 3 * STEP, atol=1e-6)
    with Tree(task, tmp_path) as spent:
        assert "privacy budget is spent" in str(until(lambda: spent.failure))


def test_nobody_is_invited_against_the_rules_even_if_the_round_must_wait(tmp_path):
    more = TRAINING + " policies { min_separation_policy { minimum_separation: 2 } }"
    with Tree(bundle(7, more, privacy="max_participations: 2"), tmp_path, pumped=False) as tree:
        for number, devices in enumerate(["abc", "def", "abc", "def"], 1):
            tree.at_round(number)
            assert number == 1 or not tree.invite(*tree.cohorts()[-1])
            deliver(tree, tree.invite(*devices))
        tree.at_round(5)
        assert not tree.invite(*"abcdef")


def test_an_evaluation_keeps_its_cap_and_is_left_out_at_its_deadline(tmp_path, clock):
    with Tree(
        bundle(more="federated_learning { evaluation { max_participations: 1 } }"), tmp_path, pumped=False
    ) as tree:
        for number in (1, 2):
            tree.at_round(number)
            deliver(tree, tree.invite(*"abc"))
            tree.at_round(number, "evaluation")
            tickets = tree.invite(*"abc")
            assert len(tickets) == (3 if number == 1 else 0)
            deliver(tree, tickets, phase="evaluation", loss=6, num_examples=2)
        clock[0] += 601
        tree.at_round(3)
        first, second = (each for each in tree.records() if each["phase"] == "evaluation")
    assert first["metrics"]["eval/loss"] == 3 and "0 could be invited by its deadline" in second["error"]


def test_a_draw_is_at_the_stated_rate_and_new_in_each_attempt():
    devices = [str(number) for number in range(20_000)]
    one, other = (
        np.array([Notice(draw_key=key, odds=(3, 10)).draws(d) for d in devices]) for key in (b"1", b"2")
    )
    assert (one.mean(), other.mean(), (one & other).mean()) == pytest.approx((0.3, 0.3, 0.09), abs=0.012)


def test_with_groups_a_device_is_drawn_in_one_round_of_each_cycle():
    notices = [
        Notice(round=number, draw_key=bytes([number]), odds=(3, 5), groups=4, group_key="task")
        for number in range(1, 9)
    ]
    drawn = np.array([[notice.draws(str(device)) for device in range(8000)] for notice in notices])
    assert np.count_nonzero(drawn[:4] | drawn[4:], axis=0).max() == 1
    assert drawn.mean(axis=1) == pytest.approx(0.6 / 4, abs=0.015)
    assert (drawn[:4] & drawn[4:]).sum() / 8000 == pytest.approx(0.36, abs=0.02)


@pytest.mark.parametrize("devices", [1, 200])
def test_a_sampled_round_takes_whoever_was_drawn_by_its_deadline_and_tells_nobody(
    tmp_path, clock, caplog, devices
):
    task = bundle(more=TRAINING, privacy="sampling: POISSON population_size: 12")
    assert any("no training metrics" in each.message for each in task.report.diagnostics)
    with (
        caplog.at_level(logging.INFO),
        Tree(task, tmp_path, pumped=False, timeouts=Timeouts(600, 60, 10)) as tree,
    ):
        tree.at_round(1)
        clock[0] += 1000  # Nobody has come, so the round has not begun.
        names = [f"device-{number}" for number in range(1000)]
        # One device that is not drawn starts the clock all the same.
        names = [name for name in names if devices > 1 or not tree.leaves[0].notice.draws(name)][:devices]
        drawn = [name for name in names if tree.leaves[0].notice.draws(name)]
        tickets = tree.invite(*names)
        assert list(tickets) == drawn and (devices == 1 or 20 < len(drawn) < 85)
        assert not tree.root.exchange(Report(tree.relay.notice.attempt, names)).invitations.keys() - drawn
        deliver(tree, tickets, loss=1, num_examples=1)
        tree.pump()
        assert tree.rounds_done() == 0
        clock[0] += 61
        tree.at_round(2)
        np.testing.assert_allclose(tree.total_applied(1), len(drawn) * STEP, atol=1e-5)
        metrics = tree.records()[0]["metrics"]
    assert not any("train/" in name for name in metrics) and metrics["aggregator/zeroed_updates"] == 0
    assert "device-" not in caplog.text + "".join(p.read_text("latin-1") for p in tree.home.iterdir())


def test_the_report_says_what_is_enforced_and_who_is_trusted():
    more = "policies { min_separation_policy { minimum_separation: 2 } }"
    spec = builds.make_spec(
        "BLT", privacy="noise_multiplier: 0 max_participations: 2 metrics_share: 0.1", more=more
    )
    report = task_builder.check(spec, task_builder.Options(targets=["edge"]))
    privacy = report.privacy
    assert list(report.task.targets) == ["litert", "edge"] and privacy.verdict == privacy.GUARANTEED
    assert len(privacy.enforced) == 5 and not any("separation" in line for line in privacy.assumptions)
    assert "No invited device is replaced" in " ".join(privacy.enforced) and "timing" in " ".join(
        privacy.assumptions
    )
    assert "sign-in service" in privacy.trust and "Devices are trusted" not in privacy.trust
