"""Two runs that differ in one site ask the same sites, and differ by its update alone."""

import dataclasses

import numpy as np
import pytest
from nvflare.apis.dxo import from_shareable

from task_builder.targets.nvflare.job import settings
from task_builder.targets.nvflare.job.executor import PRIVATE_LOG
from tests import builds
from tests.targets.nvflare.jobs import SITES, Job, difference, flat, ledger_counts, training_script

pytestmark = pytest.mark.slow
HEADER = "x0,x1,x2,x3,x4,y\n"
FILES = {
    "no examples": HEADER,
    "an empty file": "",
    "too few": HEADER + "1,2,3,4,5,0",
    "other columns": "a,b\n1,2",
    "not a table": "\0\0\0\0",
}
MEMBERS = {
    "a script that fails": training_script("raise MemoryError"),
    "a script that returns nothing": training_script("pass"),
    "never answers": lambda task: None,
}


@pytest.fixture(autouse=True)
def real_sites(monkeypatch):
    monkeypatch.setenv(settings.SITE_TRUSTS_SERVER, "true")
    monkeypatch.setattr(Job, "simulated", False)


def run(bundle, folder, kind=None):
    spares = dict.fromkeys(("spare-1", "spare-2"), lambda task: difference(0.01))
    job = Job(bundle, folder, {**dict.fromkeys(SITES), "site-2": MEMBERS.get(kind), **spares}, evaluates=True)
    dataclasses.replace(job.rules, min_example_count=2).save(job.assets)
    if kind in FILES:
        (folder / "data/site-2.csv").write_text(FILES[kind])
    return job.run()


@pytest.fixture(scope="module")
def usual(bundles, tmp_path_factory):
    return run(bundles("noised"), tmp_path_factory.mktemp("usual"))


@pytest.mark.parametrize("kind", [*FILES, *MEMBERS])
def test_one_site_changes_nothing_but_its_own_update(bundles, usual, tmp_path, kind):
    job = run(bundles("noised"), tmp_path, kind)
    assert job.asked == usual.asked and job.listed() == usual.listed()
    assert ledger_counts(job.home, "evaluation") == ledger_counts(usual.home, "evaluation")
    assert [each["metrics"].keys() for each in job.records()] == [
        each["metrics"].keys() for each in usual.records()
    ]
    own = flat(from_shareable(usual.replies[1]).data)
    moved = (flat(usual.weights(1)) - flat(job.weights(1))) * builds.GOAL / builds.SERVER_RATE
    np.testing.assert_allclose(moved, own, atol=1e-5)
    assert 0.1 * builds.CLIP < np.linalg.norm(own) <= builds.CLIP


@pytest.mark.parametrize("kind", FILES)
def test_a_site_that_cannot_use_its_data_sends_zeros_and_tells_only_its_own_log(
    bundles, usual, tmp_path, caplog, kind
):
    job = run(bundles("noised"), tmp_path, kind)
    for index in (1, 4):  # Its first round, and its first evaluation.
        sent, full = (from_shareable(each.replies[index]) for each in (job, usual))
        for values, like in ((sent.data, full.data), (sent.meta["uploads"], full.meta["uploads"])):
            assert {n: (v.shape, v.any()) for n, v in values.items()} == {
                n: (v.shape, False) for n, v in like.items()
            }
    assert "site-2" not in caplog.text and "this site sends zeros" in (tmp_path / PRIVATE_LOG).read_text()


def test_noised_metrics_are_released_even_if_no_site_answers(bundles, usual, tmp_path):
    job = Job(bundles("noised"), tmp_path, evaluates=True)
    job.ask = lambda request, sites: {}
    assert [each["metrics"].keys() for each in job.run().records()[:2]] == [
        each["metrics"].keys() for each in usual.records()[:2]
    ]
