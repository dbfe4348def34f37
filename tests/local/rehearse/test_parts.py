"""The parts of a rehearsal that need no NVFlare."""

import collections
import contextlib
import json
import threading

import numpy as np
import pytest
import requests

from task_builder.local.rehearse.device_page import DevicePage, SimulatedDevice
from task_builder.local.rehearse.fleet import Fleet
from task_builder.local.rehearse.server_folder import ServerFolder, have_reached
from task_builder.local.rehearse.simulated_clients import Device
from task_builder.runtime.server.rules import EvaluationRules, Rules, TrainingRules


def test_a_fleet_steps_each_device_until_it_is_done_and_keeps_a_failure():
    steps, finished = collections.Counter(), threading.Semaphore(0)

    def step(name):
        steps[name] += 1
        if steps[name] < 3:
            return 0.01
        finished.release()
        if name == 7:
            raise ValueError("the seventh")
        return None

    fleet = Fleet([lambda name=name: step(name) for name in range(20)])
    fleet.start()
    try:
        assert all(finished.acquire(timeout=30) for _ in range(20))
    finally:
        fleet.stop()
    assert steps == dict.fromkeys(range(20), 3)
    with pytest.raises(ValueError, match="the seventh"):
        fleet.raise_failure()


def test_a_round_is_reached_with_its_evaluation_and_a_torn_line_is_passed_over(tmp_path):
    rules = Rules("task", TrainingRules(9, 3, 1, 9, None, False, 1), EvaluationRules(3, 2), 1, None, 0, "id")
    (file := tmp_path / "task/id/metrics.jsonl").parent.mkdir(parents=True)
    lines = [{"round": n, "phase": "training", "metrics": {"client_work/train/loss": n / 2}} for n in (1, 2)]
    evaluation = json.dumps({"round": 2, "phase": "evaluation", "error": "too few"})
    file.write_text("\n".join([*map(json.dumps, lines), evaluation[:20]]))
    ledger = ServerFolder(tmp_path, rules)
    assert [record.metrics for record in ledger.records()] == [{"train/loss": 0.5}, {"train/loss": 1.0}]
    assert [have_reached(ledger.records(), rules, number) for number in (1, 2)] == [True, False]
    ledger.checkpoint(2).touch()
    assert [ledger.owes_evaluation(number) for number in (1, 2)] == [False, True]
    file.write_text(file.read_text() + evaluation[20:])
    assert not ledger.owes_evaluation(2)
    assert [have_reached(ledger.records(), rules, number) for number in (2, 3)] == [True, False]


def test_each_tab_gets_a_device_of_its_own_and_only_by_the_secret_address():
    clients = collections.namedtuple("Clients", "ids")(["ann", "bob"])
    seats = [
        SimulatedDevice(
            Device(f"client-{n}", clients, n, ("training",)), "leaf", f"token-{n}", {"x": np.array([[n]])}
        )
        for n in range(2)
    ]
    with contextlib.closing(DevicePage("<i>task</i>", seats, lambda _: None)) as page:
        taken = []
        for _ in seats:
            opened = requests.get(page.address, timeout=30)
            assert "<h1>&lt;i&gt;task&lt;/i&gt;</h1>" in opened.text
            taken.append(requests.post(f"{opened.url}take", timeout=30).json())
        assert [(each["client"], each["token"], each["examples"]) for each in taken] == [
            ("ann", "token-0", {"x": [[0]]}),
            ("bob", "token-1", {"x": [[1]]}),
        ]
        page.wait_for_tabs()
        for address in (
            f"{page.origin}/",
            f"{page.origin}/other/1/",
            f"{page.address}3/",
            f"{page.address}0/",
        ):
            assert requests.get(address, timeout=30).status_code == 404
