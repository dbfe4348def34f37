"""Two runs with the same polls that differ in one device invite the same devices, and differ by its update alone."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from task_builder.runtime.device.joining import EdgeDevice
from task_builder.runtime.edge.messages import Notice, Report
from task_builder.runtime.edge.root import Timeouts, _Attempt
from task_builder.runtime.server.rules import EvaluationRules
from tests import builds
from tests.runtime.edge.tree import ANY_TASK, Tree, bundle, clock, token, until
from tests.targets.nvflare.jobs import ledger_counts

pytestmark = pytest.mark.slow
__all__ = ["clock"]
NAMES, ODD_ONE, ROUNDS = "abcdefghijkl", "b", 4
LIMITS = """policies { min_separation_policy { minimum_separation: 2 }
    data_availability_policy { min_example_count: 4 } }
    federated_learning { evaluation { checkpoint_selector: "every_2_round" } }"""
_, (X, Y), _ = builds.make_clients()
HOLDINGS = {
    "no examples": {"x": X[:0], "y": Y[:0]},
    "too few": {"x": X[:3], "y": Y[:3]},
    "a bad label": {"x": X, "y": Y + 7},
    "not examples at all": None,
}
USUAL = {"x": X, "y": Y}


def run(folder, clock, examples=USUAL, conduct="", *, batched=False):
    """Returns who was invited, each round's sum, and what the app was told."""
    task = bundle(ROUNDS, LIMITS, process="runtime_config { over_selection_rate: 0.4 }")
    sums, problems = [], []
    folder.mkdir()
    with Tree(task, folder, pumped=False) as tree:
        devices = {
            name: EdgeDevice(
                tree.urls[index % 2],
                "test",
                examples if name == ODD_ONE else USUAL,
                token=token(name),
                limits=ANY_TASK,
                state_dir=folder / name,
                on_problem=lambda *told: problems.append(told),
            )
            for index, name in enumerate(NAMES)
        }

        def play(number, phase):
            tree.at_round(number, phase)
            attempt = tree.leaves[0].notice.attempt
            for name, device in devices.items():  # Each offers, hears whether it is invited, and works.
                if not tree.leaves[0].notice.wanted:
                    break
                if batched or (name == ODD_ONE and conduct):
                    tree.invite(name)
                else:
                    device.poll()
            # Results come after every offer.
            for name in tree.leaves[0].notice.invitations if batched else ():
                if not (name == ODD_ONE and conduct):
                    devices[name].poll()
            tree.pump()
            if (
                conduct
                and tree.leaves[0].notice.attempt == attempt
                and ODD_ONE in tree.leaves[0].notice.invitations
            ):
                clock[0] += 601
            until(lambda: tree.pump() or tree.leaves[0].notice.attempt != attempt)

        for number in range(1, ROUNDS + 1):
            play(number, "training")
            if number % 2 == 0:
                play(number, "evaluation")
        until(lambda: tree.pump() or tree.is_done())
        sums = np.array([tree.total_applied(number) for number in range(1, ROUNDS + 1)])
        evaluated = [
            each["round"] for each in tree.records() if each["phase"] == "evaluation" and "metrics" in each
        ]
    return (
        (tree.cohorts(), ledger_counts(tree.home), ledger_counts(tree.home, "evaluation"), evaluated),
        sums,
        problems,
    )


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("difference", [*HOLDINGS, "never answers"])
def test_one_device_changes_nothing_but_its_own_update(tmp_path, clock, difference, batched):
    invited, sums, problems = run(tmp_path / "usual", clock)
    odd = {"examples": HOLDINGS[difference]} if difference in HOLDINGS else {"conduct": difference}
    other_invited, other_sums, other_problems = run(tmp_path / "odd", clock, **odd, batched=batched)
    assert invited == other_invited and invited[-1] == [2, 4]
    assert [ODD_ONE in cohort for cohort in invited[0]] == [True, False, True, False]
    assert not problems and bool(other_problems) == (difference in HOLDINGS)
    # All four who are invited hold the same examples, so the first round loses a quarter of its sum.
    np.testing.assert_allclose(other_sums[0], 0.75 * sums[0], atol=1e-5)
    assert 0.1 * builds.CLIP < np.linalg.norm(sums[0] - other_sums[0]) <= builds.CLIP


EVENTS = st.lists(
    st.tuples(
        st.floats(0, 5), st.lists(st.sampled_from(NAMES), unique=True), st.sets(st.sampled_from(NAMES))
    ),
    max_size=12,
)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(events=EVENTS, goal=st.integers(1, 6), more=st.integers(0, 4), silent=st.sampled_from(NAMES))
def test_a_result_never_changes_who_is_invited_or_who_else_counts(events, goal, more, silent):
    """An event is a report: the time since the last, the devices that offer, and those whose results it holds."""

    def play(absent):
        rules = EvaluationRules(goal, None, None, goal + more)
        attempt, now, sent = _Attempt(Notice("a"), len(NAMES), rules, Timeouts(9, 9, 4), list), 0.0, {absent}
        for wait, offers, results in events:
            if attempt.is_over(now := now + wait):
                break
            sending = (results & attempt.invited.keys()) - sent
            sent |= sending
            total = np.array([name in sending for name in NAMES], "<f4").tobytes()
            tickets = [attempt.invited[name][0] for name in sending]
            attempt.exchange(Report("a", offers, {}, tickets, total), now)
        return list(attempt.invited), np.delete(attempt.total, NAMES.index(silent)).tolist()

    assert play(None) == play(silent)
