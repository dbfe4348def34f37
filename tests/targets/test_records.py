"""A new target is one record and one emitter, and the report follows the record."""

import pytest

import task_builder
from task_builder.compiler.phases import Emitted
from task_builder.privacy.plan import Condition
from task_builder.report.statement.verdict import Tone, judge
from task_builder.targets import TARGETS
from task_builder.targets.target import Target
from tests import builds

NOISE = "noise_multiplier: 20"
RESTS_ON = {
    Condition.SAMPLING: {"privacy": f"{NOISE} sampling: POISSON population_size: 1000"},
    Condition.PARTICIPATION_CAP: {"privacy": f"{NOISE} max_participations: 2"},
    Condition.SEPARATION: {
        "privacy": NOISE,
        "more": "policies { min_separation_policy { minimum_separation: 4 } }",
    },
}


def emit(compiled, folder):
    folder.mkdir()
    (folder / "phases.txt").write_text(" ".join(compiled.phases))
    return Emitted()


@pytest.fixture
def add_target(monkeypatch):
    def add(**fields):
        record = Target(name="toy", title="Toy", server="the Toy server", emit=emit, **fields)
        monkeypatch.setitem(TARGETS, "toy", record)

    return add


def test_it_is_built_and_described_by_its_record(add_target, tmp_path):
    add_target(unit="site", enforces=frozenset(Condition), clips_again=True)
    bundle = builds.build(tmp_path, builds.make_spec(privacy=NOISE), targets=["toy"])
    assert (bundle.path / "toy/phases.txt").read_text() == "training evaluation"
    privacy = bundle.report.privacy
    assert "each site" in privacy.summary and "The Toy server clips each site's update again" in privacy.trust
    assert privacy.enforced and all(
        text.endswith("The Toy server enforces this.") for text in privacy.enforced
    )


@pytest.mark.parametrize("condition", RESTS_ON)
def test_the_verdict_follows_the_record(add_target, condition):
    def verdict(enforces):
        add_target(enforces=enforces)
        spec = builds.make_spec(**RESTS_ON[condition])
        spec.differential_privacy.exact_metrics = False
        return judge(task_builder.check(spec, task_builder.Options(targets=["toy"])))

    assert verdict(frozenset(Condition)).tone is Tone.PASS
    lacking = verdict(frozenset(Condition) - {condition})
    assert lacking.tone is Tone.CAUTION and "Toy" in lacking.headline


def test_check_applies_its_limits(add_target):
    add_target(
        limits=lambda task: [task_builder.support.diagnostics.warning(f"{task.rounds} rounds are too many")]
    )
    report = task_builder.check(builds.make_spec(privacy=NOISE), task_builder.Options(targets=["toy"]))
    assert report.diagnostics[-1].message == "8 rounds are too many"
