import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from task_builder import InputError
from task_builder.local.runs.scenario import Participation
from task_builder.local.simulate.cohorts import Selector
from task_builder.runtime.round.participation import Attendance


def schedule(selector, rounds):
    attendance, random = Attendance.empty(selector.clients), np.random.default_rng(0)
    joined = np.zeros((rounds, selector.clients), bool)
    for number in range(1, rounds + 1):
        cohort = selector.choose(attendance, number, random)
        attendance = attendance.after(number, cohort)
        joined[number - 1, cohort] = True
    return joined


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    cohort=st.integers(1, 5),
    gap=st.integers(1, 6),
    most_rounds=st.none() | st.integers(1, 5),
    rounds=st.integers(1, 25),
    spare=st.integers(0, 3),
    more=st.integers(0, 3),
)
def test_the_fewest_clients_that_pass_fill_every_round_within_the_rules(
    cohort, gap, most_rounds, rounds, spare, more
):
    rules = Participation(cohort=cohort, gap=gap, most_rounds=most_rounds, over_selected=more)
    fewest = rules.clients_needed(rounds)
    assert more or fewest == max(cohort * min(gap, rounds), -(-cohort * rounds // (most_rounds or rounds)))

    def selector(clients):
        return Selector(rules, clients, lambda index: 1)

    with pytest.raises(
        InputError, match=f"need {fewest} clients, and the data has {fewest - 1}|none of the data's 0"
    ):
        selector(fewest - 1).require_enough(rounds)
    selector(fewest + spare).require_enough(rounds)
    joined = schedule(selector(fewest + spare), rounds)
    assert cohort <= joined.sum(axis=1).min() and joined.sum(axis=1).max() <= cohort + more
    assert joined.sum(axis=0).max() <= (most_rounds or rounds)
    assert all((np.diff(np.flatnonzero(client)) >= gap).all() for client in joined.T)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    cohort=st.integers(1, 5),
    gap=st.integers(1, 30),
    most_rounds=st.none() | st.integers(1, 5),
    rounds=st.integers(1, 25),
    spare=st.integers(0, 25),
)
def test_a_stand_in_fills_every_round_and_gives_way_only_as_far_as_it_must(
    cohort, gap, most_rounds, rounds, spare
):
    clients = cohort + spare
    rules = Participation(cohort=cohort, gap=gap, most_rounds=most_rounds, stand_in=True)

    def played(rounds):
        selector = Selector(Selector(rules, clients, lambda _: 1).fitted(rounds), clients, lambda _: 1)
        selector.require_enough(rounds)
        return schedule(selector, rounds)

    joined = played(rounds)
    assert (joined.sum(axis=1) == cohort).all()
    assert all((np.diff(np.flatnonzero(client)) >= min(gap, clients // cohort)).all() for client in joined.T)
    assert joined.sum(axis=0).max() <= max(most_rounds or rounds, -(-cohort * rounds // clients))
    # A run that is continued has the cohorts of one that never stopped, and so has one that needed no scaling.
    assert (played(rounds + 20)[:rounds] == joined).all()
    if clients >= rules.fewest_participants(cohort, rounds):
        assert (schedule(Selector(rules, clients, lambda _: 1), rounds) == joined).all()


def test_poisson_sampling_is_a_coin_toss_for_each_client():
    joined = schedule(Selector(Participation(cohort=10, poisson=True), 50, lambda _: 1), 2000)
    assert joined.sum(axis=1).mean() == pytest.approx(10, abs=0.25)
    assert joined.sum(axis=1).var() == pytest.approx(50 * 0.2 * 0.8, rel=0.12)
    assert joined.mean(axis=0) == pytest.approx(0.2, abs=0.04)


@pytest.mark.parametrize(("groups", "kept"), [(3, 3), (50, 6)])
def test_groups_take_turns_and_are_no_more_than_the_clients_can_fill(groups, kept):
    joined = schedule(Selector(Participation(cohort=10, poisson=True, groups=groups), 60, lambda _: 1), 1800)
    rates = joined.reshape(-1, kept, 60).mean(axis=0)
    assert (np.count_nonzero(rates, axis=0) == 1).all()
    assert rates.sum(axis=0) == pytest.approx(10 * kept / 60, abs=0.08)


def test_it_counts_the_examples_of_no_more_clients_than_it_needs():
    asked = []
    selector = Selector(Participation(cohort=5, gap=2), 10_000, lambda index: asked.append(index) or 1)
    selector.require_enough(3)
    schedule(selector, 3)
    assert len(asked) == 1


def test_those_who_drop_out_or_have_too_few_examples_are_not_replaced():
    rules, random = Participation(cohort=10, min_examples=2, dropouts=0.3), np.random.default_rng(0)
    sent = Selector(rules, 8000, lambda index: 1 + index % 2).contributing(range(8000), random)
    assert all(index % 2 for index in sent) and len(sent) / 4000 == pytest.approx(0.7, abs=0.03)
    with pytest.raises(InputError, match="none of the data's 50 clients has 2 or more examples"):
        Selector(rules, 50, lambda _: 1).require_enough(1)


@pytest.mark.parametrize(
    ("rules", "way_out", "rules_after", "rounds_after"),
    [
        (Participation(cohort=100, gap=7), "--cohort 4 ", Participation(cohort=4, gap=7), 100),
        (Participation(cohort=1, gap=50), "--cohort 1 --rounds 30;", Participation(cohort=1, gap=50), 30),
        (
            Participation(cohort=100, gap=50),
            "--cohort 10 ",
            Participation(cohort=10, gap=50, stand_in=True),
            100,
        ),
        (
            Participation(cohort=31, gap=50, stand_in=True),
            "--cohort 30 ",
            Participation(cohort=30, gap=50, stand_in=True),
            100,
        ),
        (
            Participation(cohort=9, most_rounds=10),
            "--cohort 3 ",
            Participation(cohort=3, most_rounds=10),
            100,
        ),
        (
            Participation(cohort=1, most_rounds=2),
            "--cohort 1 --rounds 60;",
            Participation(cohort=1, most_rounds=2),
            60,
        ),
    ],
)
def test_the_way_out_works(rules, way_out, rules_after, rounds_after):
    with pytest.raises(InputError, match=way_out):
        Selector(rules, 30, lambda _: 1).require_enough(100)
    Selector(rules_after, 30, lambda _: 1).require_enough(rounds_after)


@pytest.mark.parametrize(("examples", "offered"), [(9, False), (10, True)])
def test_a_split_is_offered_only_if_the_examples_go_round(examples, offered):
    with pytest.raises(InputError) as caught:
        Selector(Participation(cohort=10, min_examples=3), 3, lambda _: examples).require_enough(1)
    assert ("--split 10" in str(caught.value)) == offered
