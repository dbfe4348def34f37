"""A gateway that asks for too much gets no more than the terms and the app's limits allow."""

import itertools
import math
import threading

import numpy as np
import pytest

from task_builder.runtime.accounting import gaussian
from task_builder.runtime.device import limits
from task_builder.runtime.device.terms import Bound, PhaseTerms
from tests.runtime.edge.tree import until

pytestmark = pytest.mark.slow


def drain(gateway):
    """A tab holds the lock until its round is over, so the next poll shows that it is."""
    until(lambda: not gateway.invitations)
    polls = gateway.requests.count("task")
    until(lambda: gateway.requests.count("task") > polls)


def test_three_tabs_and_reloads_keep_the_separation_the_cap_and_the_clip(gateway, new_tab, program):
    gateway.offer(program, separation=3, most=3, norm=0.01, rounds=20)
    tabs = [new_tab().start() for _ in range(3)]
    tabs[0].agree()
    for tab in tabs:
        tab.until("joined")
    gateway.invite(0, 21, 1, 2, 3, 4, 1, 5)
    drain(gateway)
    assert gateway.rounds() == [1, 4] and sum(len(tab.events("declined")) for tab in tabs) == 6
    for tab in tabs:
        tab.page.reload()
        tab.start()
    gateway.invite(4, shift=1)
    gateway.invite(4, 6, 7, 10, 13)
    drain(gateway)
    assert gateway.rounds() == [1, 4, 4, 7] and gateway.results[1] == gateway.results[2]
    assert sum(len(tab.events("working")) for tab in tabs) == 1
    assert all(0.00999 < np.linalg.norm(each.astype(float)) <= 0.01 for each in gateway.uploads())
    task = {
        "populationName": "test",
        "epsilon": 4.9,
        "delta": 1e-6,
        "roundsJoined": 3,
        "evaluationsJoined": 0,
    }
    assert tabs[2].call("spending")["tasks"] == [task]


def test_a_renamed_task_counts_again_and_erasing_resets_nothing(gateway, new_tab, program):
    tab = new_tab().start().agree()
    for number in range(1, 4):
        gateway.offer(program, task_id=f"name {number}")
        gateway.invite(1)
        tab.until("result", number)
    gateway.offer(program, task_id="name 4")
    gateway.invite(1)
    assert "over its total of 10" in tab.until("refused")[0]["reason"]
    spent = tab.call("spending")
    assert spent["epsilon"] == pytest.approx(gaussian.epsilon(3**0.5, 1e-6)) and len(spent["tasks"]) == 3
    assert tab.stored("uploads") == 1
    tab.call("erase")
    assert [tab.stored(name) for name in ("uploads", "examples", "consent")] == [0, 0, 0]
    tab.page.reload()
    tab.start(populationName="another").agree().until("refused")
    assert tab.call("spending") == spent and len(gateway.results) == 3


def test_another_clip_is_another_task_and_examples_are_checked_once(gateway, new_tab, program):
    tab = new_tab().start().agree([{"x": [1], "y": 0}])
    for number, norm in enumerate([1, 2], 1):
        gateway.offer(program, norm=norm)
        gateway.invite(1)
        tab.until("result", number)
    assert len(tab.call("spending")["tasks"]) == len(tab.events("joined")) == 2
    assert len(tab.events("problem")) == 1 + 2  # On first joining, and in each round.


def test_closing_a_tab_in_mid_round_counts_the_round_once(gateway, new_tab, program):
    gateway.offer(program)
    tab, gone, counted = new_tab().start().agree(), threading.Event(), []
    tab.until("joined")
    for route in ("blobs", "result"):  # Before the record is written, and after.
        gone.clear()
        gateway.answers[route].append(lambda: gone.wait(60) and None)
        gateway.invite(1)
        until(lambda route=route: not gateway.answers[route])
        tab.page.close()
        gone.set()
        tab = new_tab().start()
        tab.until("joined")
        counted.append([each["roundsJoined"] for each in tab.call("spending")["tasks"]])
    gateway.invite(1)
    tab.until("result")
    assert counted == [[], [1]] and tab.call("spending")["tasks"][0]["roundsJoined"] == 1
    assert gateway.results[0] == gateway.results[1] and not tab.events("working")


def test_it_stays_out_of_a_task_whose_terms_are_absent_or_unsound(gateway, new_tab, program):
    tab = new_tab()
    other = {"training": {"manifest_sha256": "0", "max_participations": 1, "separation": 1, "bounds": []}}
    unsound = [{"mu": 0}, {"mu": "1"}, {"delta": 1}, {"epsilon": -1}, {"rounds": 0.5}, {"task_id": 1}]
    unsound += [{"separation": 0}, {"most": 2**31}, {"norm": 0}, {"norm": None}, {"phases": None}]
    unsound += [{"norm": 1e-14}, {"norm": 1e61}, {"mu": 1e-61}, {"secure_aggregation": 0}]
    for terms, message in [
        ({"guarantee": False}, "states no privacy guarantee"),
        ({"mu": 2}, "over its total"),
        ({"mu": None, "delta": 1e-5}, "total δ of 1e-6"),
        ({"format_version": 2}, "upgrade it"),
        ({"phases": other}, "terms do not name"),
        *((each, "terms.json is damaged") for each in unsound),
    ]:
        gateway.offer(program, **terms)
        ending = tab.run("joinTask({ ...defaults, examples: {} }).catch(String)")
        assert ending.startswith("DeviceError") and message in ending
    assert "task" not in gateway.requests and tab.stored("tasks") == 0


def test_a_sampled_task_counts_on_joining_and_there_are_at_most_100(gateway, new_tab, program):
    gateway.offer(program, mu=None, epsilon=3, delta=1e-7)
    tab = new_tab().start().agree()
    tab.until("joined")
    assert tab.call("spending")["epsilon"] == 3
    admitted = tab.run("""async () => {
      const { PrivacyRecord } = await import("/task_builder/limits.js");
      const { Database } = await import("/task_builder/database.js");
      const record = new PrivacyRecord(new Database(), "test");
      for (let n = 0; n < 200; n++) {
        const terms = { task_id: `${n}`, rounds: 1, epsilon: 0, delta: 1e-30, mu: null, phases: {} };
        if (await record.admit(terms).catch(String)) return n;
      }
    }""")
    assert admitted == 99


def test_without_storage_it_sends_nothing(gateway, new_tab, program):
    gateway.offer(program)
    tab = new_tab().start().agree()
    tab.until("joined")
    tab.run("() => { IDBObjectStore.prototype.put = () => { throw new DOMException('full'); }; }")
    gateway.invite(1)
    assert "storage" in tab.until("failed")[0]["reason"] and not gateway.results


def test_epsilon_is_that_of_python(new_tab):
    tab = new_tab()
    pairs = list(
        itertools.product(np.geomspace(1e-9, 1e6, 61).tolist(), [1e-300, 1e-12, 1e-6, 1e-2, 0.5, 0.99])
    )
    found = tab.run(
        """async (pairs) => {
          const { gaussianEpsilon } = await import("/task_builder/gaussian.js");
          return pairs.map((pair) => gaussianEpsilon(...pair));
        }""",
        pairs,
    )
    expected = np.array([gaussian.epsilon(*pair) for pair in pairs])
    assert (found >= expected).all()
    np.testing.assert_allclose(found, expected, rtol=1e-10, atol=1e-11)
    for costs in [[], [(1, 1e-6, 0.3), (2, 5e-7, None), (1, 1e-6, 0.4)], [(2, 1e-6, None)] * 2]:
        named = [dict(zip(("epsilon", "delta", "mu"), each, strict=True)) for each in costs]
        total = tab.run(
            "async (costs) => (await import('/task_builder/limits.js')).totalEpsilon(costs, 1e-6)", named
        )
        assert total == pytest.approx(limits.total_epsilon(costs, 1e-6), rel=1e-9)


def test_an_upload_is_bounded_as_in_python(new_tab):
    upload = [3, 4, 0.1, 0.2, math.nan, 1, 3e38, 3e38, 7, 5, 6, 6]
    bounds = [Bound(0, 2, 1), Bound(2, 2, 1), Bound(4, 2, 1), Bound(6, 2, None, 0), Bound(9, 1, None, 1)]
    bounds += [Bound(10, 1, None, 2), Bound(11, 5, 2)]
    broadcast = [0.5, math.inf, -1]
    found = new_tab().run(
        """async ([upload, bounds, broadcast]) => {
          const { bounded } = await import("/task_builder/uploads.js");
          return [...bounded(Float32Array.from(upload), bounds, Float32Array.from(broadcast))];
        }""",
        [upload, [vars(each) for each in bounds], broadcast],
    )
    assert (
        found
        == PhaseTerms("", 1, 1, tuple(bounds)).bounded(np.float32(upload), np.float32(broadcast)).tolist()
    )
