"""What a server keeps of a task: no secret for longer than it is needed, and every evaluation."""

import contextlib
import dataclasses
import shutil
import tempfile

import numpy as np
import pytest

import task_builder
from task_builder.runtime.round.checkpoints import ORIGIN, decode_checkpoint
from task_builder.runtime.round.graphs import WEIGHTS
from task_builder.runtime.server import layout
from task_builder.runtime.server.errors import JobError
from task_builder.runtime.server.ledger import Ledger, open_ledger
from task_builder.runtime.server.ledger_file import LedgerFile, read_summary
from task_builder.runtime.server.rules import Rules
from task_builder.targets.nvflare.job import progress
from tests.released.conftest import second_release
from tests.targets.nvflare.jobs import Job, difference, flat

__all__ = ["second_release"]
SIX = dict.fromkeys((f"site-{name}" for name in "abcdef"), lambda task: difference(0.01))


class Crash(Exception):
    pass


def hold_secrets(folder):
    states = (decode_checkpoint(path.read_bytes()) for path in sorted(folder.glob("*.ckp")))
    return [any(not name.startswith(WEIGHTS) and name != ORIGIN for name in state) for state in states]


def phases(job):
    return [(each["round"], each["phase"]) for each in job.records()]


def test_only_the_newest_checkpoint_has_noise_and_none_at_the_end(bundles, tmp_path):
    job = Job(bundles("blt"), tmp_path).run(until=1)
    first = flat(job.weights(1))
    assert hold_secrets(job.run(until=2).home) == [False, True]
    assert hold_secrets(job.run().home) == [False] * 3
    assert task_builder.export(bundles("blt"), job.home / "round_000001.ckp", tmp_path / "first.npz") == ()
    np.testing.assert_array_equal(flat(dict(np.load(tmp_path / "first.npz"))), first)


def test_a_crash_leaves_no_second_copy_of_the_noise_for_the_next_job(bundles, tmp_path, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(Ledger, "_keep_only_weights", lambda *_: None)
        job = Job(bundles("blt"), tmp_path).run(until=2)
    (half_written := job.home / "..pending.building-x").mkdir()
    shutil.copy(job.home / "round_000002.ckp", half_written / "new")
    assert hold_secrets(job.home) == [True, True]
    assert hold_secrets(job.run(until=2).home) == [False, True] and not half_written.exists()


def test_a_masked_round_that_a_crash_has_left_is_kept_only_while_a_round_may_run(bundles, tmp_path):
    job = Job(bundles("blt"), tmp_path)
    for until, is_kept in ((2, True), (None, False)):
        (masked := job.run(until=until).home / layout.MASKED).touch()
        with open_ledger(job.home.parents[1], Rules.load(job.assets)):
            assert masked.exists() == is_kept


def test_the_next_job_clears_away_the_state_that_a_kill_left_in_the_temporary_folder(
    bundles, tmp_path, monkeypatch
):
    job = Job(bundles("blt"), tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (left := tmp_path / "task_builder-checkpoint-x").mkdir()
    for name in ("task_builder.claim", "checkpoint"):
        (left / name).touch()
    job.run()
    assert not list(tmp_path.glob("task_builder-*"))


def test_an_earlier_releases_checkpoints_lose_their_noise_and_still_export(second_release):
    (folder,) = (second_release / "nvflare_server/exact").iterdir()
    assert hold_secrets(folder) == [True] * 3
    with open_ledger(
        second_release / "nvflare_server", Rules.load(second_release / "bundles/exact/nvflare/app/task")
    ):
        assert hold_secrets(folder) == [False, False, True]
    assert task_builder.export("bundles/exact", folder / "round_000001.ckp", "first.keras") == ()


def test_an_unreadable_checkpoint_does_not_keep_the_noise_in_older_ones(second_release):
    (folder,) = (second_release / "nvflare_server/exact").iterdir()
    (folder / "round_000002.ckp").write_bytes(b"cut short")
    with open_ledger(
        second_release / "nvflare_server", Rules.load(second_release / "bundles/exact/nvflare/app/task")
    ):
        (folder / "round_000002.ckp").unlink()
        assert hold_secrets(folder) == [False, True]


def test_status_gets_the_weights_of_a_round_that_has_just_been_overtaken(bundles, tmp_path):
    job = Job(bundles("blt"), tmp_path).run(until=1)
    digest = read_summary(job.home).checkpoint_sha256
    assert (
        progress._checkpoint(job.run(until=2).home, 1, digest) == (job.home / "round_000001.ckp").read_bytes()
    )


@pytest.mark.parametrize(
    ("name", "limits", "is_listed"),
    [
        ("banded", {"gap": 2, "max_participations": 2, "report_goal": 1}, False),
        ("banded", {"gap": 3, "max_participations": 1, "report_goal": 1}, True),
        ("sampled", {"max_participations": 2}, True),
    ],
)
def test_a_sample_is_written_down_only_while_a_limit_needs_it(
    bundles, tmp_path, monkeypatch, name, limits, is_listed
):
    monkeypatch.setattr("task_builder.runtime.server.sites.poisson_sample", lambda names, odds: list(names))
    job = Job(bundles(name), tmp_path, SIX, **limits)
    assert bool(job.run(until=2).listed()) == is_listed
    assert not job.run().listed()
    assert not any(b"site-" in path.read_bytes() for path in job.home.parent.rglob("*") if path.is_file())


@pytest.mark.parametrize("name", ["fed_avg", "noised"])
@pytest.mark.parametrize("number", [1, 3])
def test_an_evaluation_that_a_restart_interrupts_is_run_once(bundles, tmp_path, name, number):
    whole, job = (Job(bundles(name), tmp_path / each, evaluates=True) for each in ("whole", "stopped"))

    def crashing(request, sites, ask=job.ask):
        if (request.phase, request.index + 1) == ("evaluation", number):
            raise Crash
        return ask(request, sites)

    job.ask = crashing
    with pytest.raises(Crash):
        job.run()
    del job.ask
    assert phases(job.run()) == phases(whole.run())
    assert job.records()[-1]["metrics"]["eval/loss"] == pytest.approx(
        whole.records()[-1]["metrics"]["eval/loss"], abs=1e-5
    )
    with pytest.raises(JobError, match="all 3 rounds of this task have run"):
        job.run()


def test_a_rebuild_cannot_add_an_evaluation_that_no_record_covers(bundles, tmp_path):
    job = Job(bundles("noised"), tmp_path, evaluates=True).run()
    rules, path = Rules.load(job.assets), job.home / "metrics.jsonl"
    with contextlib.closing(LedgerFile(job.home)) as file:
        file.commit(dataclasses.replace(file.summary(), latest=None))
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:-1]))
    for build, owes in ((rules, True), (dataclasses.replace(rules, privacy_record={"epsilon": 1}), False)):
        with open_ledger(tmp_path / "server", build) as ledger:
            assert ledger.owes_evaluation == owes


@pytest.mark.parametrize("kept", [0, 20])
def test_metrics_that_a_crash_kept_from_their_file_are_not_measured_again(bundles, tmp_path, kept):
    job = Job(bundles("noised"), tmp_path, evaluates=True).run()
    path, asked = job.home / "metrics.jsonl", len(job.asked)
    *earlier, last = path.read_text().splitlines(keepends=True)
    path.write_text("".join(earlier) + last[:kept])
    with pytest.raises(JobError, match="have run"):
        job.run()
    assert path.read_text().splitlines(keepends=True)[-1] == last and len(job.asked) == asked
