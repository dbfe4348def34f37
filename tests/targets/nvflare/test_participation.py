"""What the report says that the server enforces, across restarts too."""

import collections
import logging
import random
import stat

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from task_builder.runtime.round import participation, runner
from task_builder.runtime.round.noise import NoiseStream
from task_builder.runtime.round.participation import Attendance
from task_builder.runtime.server import ledger
from task_builder.runtime.server.errors import JobError
from task_builder.runtime.server.ledger import Ledger, open_ledger
from task_builder.runtime.server.ledger_file import LedgerFile
from task_builder.runtime.server.rules import Rules, TrainingRules
from tests import builds
from tests.targets.nvflare.jobs import SITES, Job, difference, flat

pytestmark = pytest.mark.slow
SIX = [f"site-{number}" for number in range(1, 7)]
STEP = 0.1


class Crash(Exception):
    pass


@pytest.fixture
def home(tmp_path):
    return tmp_path / "population" / "task"


def open_book(folder):
    return open_ledger(folder.parent.parent, Rules(folder.parent.name, None, None, 1, None, 0, folder.name))


def marking_sites():
    """Each moves a coordinate of its own, so that the model shows who was in each round."""

    def site(index):
        reply = difference()
        reply.data["trainable/0"].flat[index] = STEP
        return lambda task: reply

    return {name: site(index) for index, name in enumerate(SIX)}


def joined(job):
    """[round, site]: how many times the site's update was applied, given that sums are divided by the goal."""
    models = np.array([flat(job.weights(done))[:6] for done in range(len(job.checkpoints()) + 1)])
    counts = np.diff(models, axis=0) / (builds.SERVER_RATE * STEP / builds.GOAL)
    np.testing.assert_allclose(counts, counts.round(), atol=1e-3)
    return counts.round().astype(int)


def run_a_round_at_a_time(job):
    """Stops the server after every round, and starts it again."""
    ask = job.ask
    for _ in range(job.rules.training.rounds):
        calls = iter([ask])
        job.ask = lambda *arguments, calls=calls: next(calls, _crash)(*arguments)
        try:
            return job.run()
        except Crash:
            continue
    raise AssertionError("the job never finished")


def _crash(*arguments, **options):
    raise Crash


def test_separation_holds_across_restarts(bundles, tmp_path):
    job = run_a_round_at_a_time(Job(bundles("fed_avg"), tmp_path, marking_sites(), gap=2, rounds=4))
    assert joined(job).tolist() == [[1, 1, 1, 0, 0, 0], [0, 0, 0, 1, 1, 1]] * 2


@pytest.mark.parametrize(("limit", "rounds"), [({"gap": 3}, 2), ({"max_participations": 2}, 4)])
def test_the_job_stops_rather_than_break_a_limit(bundles, tmp_path, limit, rounds):
    job = Job(bundles("fed_avg"), tmp_path, marking_sites(), rounds=8, **{"max_participations": 8, **limit})
    for _ in range(2):
        with pytest.raises(JobError, match=f"round {rounds + 1} was not applied.*keeps 6 out"):
            job.run()
    assert joined(job).sum(axis=0).tolist() == [rounds // 2] * 6


def test_a_finished_task_does_not_run_again(bundles, tmp_path):
    job = Job(bundles("fed_avg"), tmp_path, marking_sites()).run()
    with pytest.raises(JobError, match=r"privacy budget is spent.*round_000003\.ckp"):
        job.run()
    assert len(job.asked) == 3
    assert {stat.S_IMODE(path.stat().st_mode) for path in job.home.iterdir()} == {0o600}


def test_a_restart_keeps_the_memory_of_correlated_noise(bundles, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "NoiseStream", lambda seed: NoiseStream((1,)))
    first = Job(bundles("blt"), tmp_path / "first", marking_sites()).run(until=1)
    whole, stopped = (Job(bundles("blt"), tmp_path / name, marking_sites()) for name in ("whole", "stopped"))
    for job in (whole, stopped):
        job.home.mkdir(parents=True)
        for path in first.home.iterdir():
            (job.home / path.name).write_bytes(path.read_bytes())
    np.testing.assert_array_equal(flat(whole.run().weights()), flat(run_a_round_at_a_time(stopped).weights()))


@pytest.mark.parametrize(
    ("owner", "step", "done"),
    [(ledger, "write_private", 0), (LedgerFile, "commit", 0), (Ledger, "checkpoint", 1)],
)
def test_no_checkpoint_appears_before_its_round_is_recorded(home, monkeypatch, owner, step, done):
    with monkeypatch.context() as patch, pytest.raises(Crash), open_book(home) as book:
        patch.setattr(owner, step, _crash)
        book.commit({"w": np.ones(2)}, ["a"], {})
    assert not list(home.glob("*.ckp"))
    with open_book(home) as book:
        assert (book.rounds_done, book.attendance(["a"]).joined[0], len(list(home.glob("*.ckp")))) == (
            done,
            done,
            done,
        )
        assert (book.latest_state(["w"]) is not None) == bool(done)
    assert not (home / ".pending").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda home: [path.unlink() for path in home.glob("ledger.*")], "missing or older"),
        (lambda home: (home / "ledger.sqlite").unlink(), "ledger.sqlite is missing"),
        (lambda home: (home / "ledger.sqlite").write_bytes(b""), "no such table"),
        (lambda home: (home / "ledger.sqlite").write_bytes(b"x" * 5000), "is damaged"),
        (lambda home: (home.parent / "population.json").write_text("{}"), "is damaged"),
        (lambda home: (home / "ledger.json").write_text("[]"), "is damaged"),
        (lambda home: (home / "ledger.json").write_text('{"rounds_done'), "is damaged"),
        (lambda home: (home / "round_000002.ckp").unlink(), "missing or has changed"),
        (lambda home: (home / "round_000001.ckp").replace(home / "round_000002.ckp"), "or has changed"),
    ],
)
def test_the_server_never_goes_back(home, damage, message):
    with open_book(home) as book:
        for value in (1.0, 2.0):
            book.commit({"server/global_model_weights/trainable/0": np.array([value])}, SITES, {})
    damage(home)
    with pytest.raises(JobError, match=message), open_book(home) as book:
        book.latest_state(["w"])


def test_two_jobs_cannot_share_a_ledger(home):
    with open_book(home), pytest.raises(JobError, match="another job"), open_book(home):
        pass


@settings(derandomize=True, deadline=None)
@given(goal=st.integers(1, 5), rounds=st.integers(1, 12), gap=st.integers(1, 5), cap=st.integers(1, 6))
def test_sites_to_finish_is_exactly_enough(goal, rounds, gap, cap):
    rules = TrainingRules(rounds, goal, gap, cap, None, False, 1)

    def finishes(sites):
        attendance, joins = Attendance.empty(sites), collections.defaultdict(list)
        for number in range(1, rounds + 1):
            cohort = attendance.in_turn(rules.limits.free(attendance, number))[:goal].tolist()
            if len(cohort) < goal:
                return False
            attendance = attendance.after(number, cohort)
            for site in cohort:
                joins[site].append(number)
        assert all(len(own) <= cap and all(np.diff(own) >= gap) for own in joins.values())
        return True

    assert finishes(rules.sites_to_finish)
    assert not finishes(rules.sites_to_finish - 1)


@pytest.fixture
def seeded_draws(monkeypatch):
    monkeypatch.setattr(participation.secrets, "randbelow", random.Random(0).randrange)


def test_poisson_rounds_are_applied_whatever_their_size(bundles, tmp_path, seeded_draws):
    assert bundles("sampled").report.privacy.participation.sampling_probability == 0.5
    job = Job(bundles("sampled"), tmp_path, marking_sites(), rounds=300, max_participations=300).run()
    counts = joined(job)
    assert set(counts.flat) == {0, 1}
    assert set(counts.sum(axis=1)) == set(range(7))
    np.testing.assert_allclose(counts.mean(axis=0), 0.5, atol=0.1)
    assert counts.sum(axis=1).var() == pytest.approx(6 * 0.5 * 0.5, rel=0.25)


def test_with_bands_a_site_is_drawn_only_in_its_group_s_rounds_across_restarts(
    bundles, tmp_path, seeded_draws
):
    job = Job(bundles("banded"), tmp_path, marking_sites(), rounds=40, max_participations=40, report_goal=1)
    run_a_round_at_a_time(job)
    by_group = joined(job).reshape(20, 2, 6).sum(axis=0)
    assert (np.count_nonzero(by_group, axis=0) == 1).all()
    assert by_group.sum() / (20 * 6) == pytest.approx(0.5, abs=0.15)


def test_nothing_but_the_model_depends_on_the_draw(bundles, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, logger="task_builder")
    seen = []
    for draw in (0, 5):  # Everybody, then nobody.
        monkeypatch.setattr(participation.secrets, "randbelow", lambda population, draw=draw: draw)
        caplog.clear()
        sites = {**marking_sites(), "site-1": None, "site-2": lambda task: difference(np.nan)}
        job = Job(bundles("sampled"), tmp_path / str(draw), sites, rounds=1, max_participations=1).run()
        log = [line.replace(str(job.folder), "") for line in caplog.messages]
        seen.append((job.asked, job.records(), log, job.listed()))
    assert seen[0] == seen[1]
    assert not joined(job).any()


def test_sampled_sites_keep_their_separation_and_cap(bundles, tmp_path, seeded_draws):
    job = Job(bundles("sampled"), tmp_path, marking_sites(), rounds=30, gap=3, max_participations=4).run()
    for site in joined(job).T:
        assert site.sum() == 4
        assert np.diff(np.flatnonzero(site)).min() >= 3


def test_a_sampled_job_needs_a_quorum_to_start_and_none_for_a_round(bundles, tmp_path):
    job = Job(bundles("sampled"), tmp_path, dict(list(marking_sites().items())[1:]))
    with pytest.raises(JobError, match="needs 6 sites and has 5"):
        job.run()
    assert not job.checkpoints()
    job.members = dict.fromkeys(SIX, lambda task: None)
    assert not joined(job.run()).any() and len(job.checkpoints()) == 3
