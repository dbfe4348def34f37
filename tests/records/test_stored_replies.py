"""A site sends its latest reply again at no cost, and no other reply goes out uncounted."""

import concurrent.futures
import dataclasses
import json
import os
import subprocess
import sys

import numpy as np
import pytest

from task_builder.runtime.server.errors import BadReply, JobError
from task_builder.runtime.server.replies import Request
from task_builder.runtime.server.rules import RecordRules
from task_builder.runtime.site import ledger as site_ledger
from task_builder.runtime.site.ledger import BUDGET_SETTING, LEDGER, SiteLedger
from task_builder.targets.nvflare.job import settings
from task_builder.targets.nvflare.job.executor import LEDGERS, PRIVATE_LOG
from tests.records import tasks
from tests.targets.nvflare.jobs import SITES, Job, flat

RULES = RecordRules("../key", 1, 1e-5, rounds=2, evaluations=1)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return tasks.build(tmp_path_factory.mktemp("private"), tasks.METRICS)


@pytest.fixture(autouse=True)
def ledgers_in_the_workspace(monkeypatch):
    monkeypatch.delenv(settings.SITE_DIR, raising=False)
    monkeypatch.delenv(BUDGET_SETTING, raising=False)


def charged(folder):
    record = json.loads((folder / LEDGER).read_text())
    assert record["format_version"] == 1
    (task,) = record["tasks"].values()
    return task["charged"]


def answer(folder, request, compute=lambda: {"upload/0": np.frombuffer(os.urandom(16), np.uint8)}):
    return SiteLedger(folder, None).answer("task", RULES, "training", request, compute)["upload/0"].tolist()


def test_a_rebuild_that_spends_more_must_fit_the_budget_and_keeps_its_count(tmp_path):
    ledger = SiteLedger(tmp_path, site_ledger.Budget(2, 1e-5))
    ledger.answer("task", RULES, "training", "first", dict)
    with pytest.raises(JobError, match="total to ε = 3"):
        ledger.answer("task", dataclasses.replace(RULES, epsilon=3), "training", "second", dict)
    ledger.answer("task", dataclasses.replace(RULES, epsilon=2), "training", "second", dict)
    assert charged(tmp_path) == {"training": 2}


class Crash(Exception):
    pass


class Crashing(Job):
    """Its server dies once in every round and evaluation, when all the sites have answered."""

    def ask(self, request, sites):
        replies = super().ask(request, sites)
        sent = {site: [*map(bytes, map(np.ravel, r.uploads.values()))] for site, r in replies.items()}
        if request.phase == "training":
            sent["updates"] = {site: bytes(flat(reply.weights)) for site, reply in replies.items()}
        first = self.seen.setdefault((request.phase, request.index), sent)
        if first is sent:
            raise Crash
        assert sent == first
        return replies


def test_restarts_of_the_server_cost_no_site_any_budget(bundle, tmp_path):
    job = Crashing(bundle, tmp_path, evaluates=True)
    job.seen = {}
    with (tmp_path / "data/site-1.csv").open("a") as file:
        file.write("\n1,2,,4,5,0")
    for _ in range(6):
        job._executors.clear()
        for phase in ("training", "evaluation"):  # As NVFlare does to each submission.
            (job.assets / phase / ".__nvfl_sig.json").write_bytes(os.urandom(8))
        with pytest.raises(Crash):
            job.run()
    assert len(job.run().checkpoints()) == 3 and ("training", 0) in job.seen
    assert not any("error" in record for record in job.records())
    for site in SITES:
        assert charged(tmp_path / LEDGERS / site) == {"training": 3, "evaluation": 3}
        assert len(list((tmp_path / LEDGERS / site).glob("reply_*"))) == 2


def test_an_empty_cell_and_a_site_with_no_usable_row_stop_nothing(bundle, tmp_path, caplog):
    job = Job(bundle, tmp_path, evaluates=True)
    with (tmp_path / "data/site-1.csv").open("a") as file:
        file.write("\n1,2,,4,5,0")
    (tmp_path / "data/site-2.csv").write_text("x0,x1,x2,x3,x4,y\n1,2,3")
    assert len(job.run().checkpoints()) == 3 and not caplog.text
    log = next(tmp_path.rglob(PRIVATE_LOG)).read_text()
    assert "1 of 4 rows cannot be used" in log and "no row can be used" in log
    for site in SITES:
        assert charged(tmp_path / LEDGERS / site) == {"training": 3, "evaluation": 3}


def test_another_round_or_broadcast_is_counted(bundle, tmp_path):
    job = Job(bundle, tmp_path)
    first = Request("training", 0, 3, job.initial, {})
    moved = dataclasses.replace(first, weights={name: each + 1 for name, each in job.initial.items()})
    later = dataclasses.replace(moved, index=1)
    for request, count in ((first, 1), (first, 1), (moved, 2), (later, 3), (later, 3)):
        assert not isinstance(job.ask(request, ["site-1"])["site-1"], BadReply)
        assert charged(tmp_path / LEDGERS / "site-1") == {"training": count}
    assert isinstance(job.ask(first, ["site-1"])["site-1"], BadReply)


def test_two_jobs_at_once_get_one_reply_that_only_its_owner_reads(tmp_path):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(lambda _: answer(tmp_path, "a"), range(8))
    assert others == [first] * 7 and charged(tmp_path) == {"training": 1}
    (stored,) = tmp_path.glob("reply_*")
    assert stored.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(("fails_at", "count"), [(LEDGER, 1), ("reply_", 2)])
def test_a_crash_lets_no_reply_out_uncounted(tmp_path, monkeypatch, fails_at, count):
    write = site_ledger.write_private

    def crash(path, data):
        if path.name.startswith(fails_at):
            raise Crash
        write(path, data)

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(site_ledger, "write_private", crash)
        answer(tmp_path, "a")
    assert not list(tmp_path.glob("reply_*"))
    answer(tmp_path, "a")
    assert charged(tmp_path) == {"training": count}


def test_a_kill_while_computing_costs_nothing_and_a_failure_is_counted(tmp_path):
    program = (
        "import os, pathlib, sys; from task_builder.runtime.site.ledger import RecordRules, SiteLedger; "
        f"SiteLedger(pathlib.Path(sys.argv[1]), None).answer('task', {RULES}, 'training', 'a', lambda: os._exit(9))"
    )
    assert subprocess.run([sys.executable, "-c", program, tmp_path], check=False).returncode == 9
    with pytest.raises(ZeroDivisionError):
        answer(tmp_path, "a", lambda: 1 / 0)
    assert charged(tmp_path) == {"training": 1}


def test_a_damaged_reply_is_not_sent(tmp_path):
    first = answer(tmp_path, "a")
    (stored,) = tmp_path.glob("reply_*")
    stored.write_bytes(stored.read_bytes()[:-30])
    assert answer(tmp_path, "a") != first
    with pytest.raises(JobError, match="all 2 training rounds"):
        answer(tmp_path, "b")
