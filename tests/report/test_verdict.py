import json

import pytest

import task_builder
from task_builder.privacy.figures import at_most
from task_builder.report.render.page import render_page
from task_builder.report.render.terminal import render_summary
from task_builder.report.statement.assembling import to_json
from task_builder.report.statement.verdict import Tone, judge
from tests import builds
from tests.report.samples import checked


@pytest.mark.parametrize(
    ("kind", "tone", "words"),
    [
        ("private", Tone.PASS, "Differentially private"),
        ("weak", Tone.CAUTION, "ε = 50 is a weak guarantee"),
        ("sampled_on_odp", Tone.CAUTION, "does not hold on ODP"),
        ("sampled_on_tff", Tone.PASS, "Differentially private"),
        ("exact", Tone.CAUTION, "does not cover the exact metrics"),
        ("sampled_on_nvflare", Tone.PASS, "Differentially private"),
        ("capped_on_odp", Tone.CAUTION, "does not hold on ODP"),
        ("capped_on_nvflare", Tone.PASS, "Differentially private"),
        ("over_budget", Tone.FAIL, "against a budget of 8"),
        ("unprotected", Tone.NONE, "No privacy guarantee"),
    ],
)
def test_only_a_guarantee_that_holds_as_served_passes(kind, tone, words):
    verdict = judge(checked(kind)[0])
    assert verdict.tone is tone
    assert words in verdict.headline


def test_a_cap_is_a_caution_only_where_it_binds():
    assert "joining at most 3 of the 40 rounds" in judge(checked("capped_on_odp")[0]).caution
    report, _ = checked("capped_on_odp", "differential_privacy { max_participations: 40 }")
    assert (judge(report).tone, judge(report).caution) == (Tone.PASS, "")


def test_a_large_delta_is_no_pass():
    report, _ = checked(more="policies { model_release_policy { dp_delta: 0.2 } }")
    assert judge(report).headline == "CONDITIONAL: δ = 0.2 is a weak guarantee"
    privacy = report.privacy
    assert (privacy.verdict, privacy.unconditional_delta) == (privacy.CONDITIONAL, 1e-5)
    assert privacy.unconditional_epsilon > privacy.epsilon


def test_the_epsilon_that_holds_on_odp_comes_first_and_is_rounded_up():
    report, _ = checked("sampled_on_odp")
    report.privacy.unconditional_epsilon = 10851.01
    verdict = judge(report)
    first = verdict.figures[0]
    assert (first.label, first.value, first.alarming) == ("ε without the condition", "10,852", True)
    assert "the guarantee is ε = 10,852" in verdict.caution


def test_being_over_budget_does_not_hide_the_sampling():
    report, _ = checked("sampled_on_odp")
    report.privacy.verdict = report.privacy.OVER_BUDGET
    verdict = judge(report)
    assert verdict.tone is Tone.FAIL
    assert "ODP's server does not sample" in verdict.caution


@pytest.mark.parametrize("number", [0, 99])
def test_an_unknown_verdict_claims_nothing(number):
    report, _ = checked()
    report.privacy.verdict = number
    assert (judge(report).tone, judge(report).figures) == (Tone.NONE, ())


_LARGE = "federated_learning { learning_process { runtime_config { report_goal: 100 } }"
_LARGE += " evaluation { report_goal: 5000 } }"
CONDITIONS = {
    "differential_privacy.sampling": ("sampling: POISSON population_size: 100000", ""),
    "policies.min_separation_policy.minimum_separation": (
        "",
        "policies { min_separation_policy { minimum_separation: 4 } }",
    ),
    "differential_privacy.max_participations": ("max_participations: 1", ""),
    "federated_learning.evaluation.max_participations": (
        "",
        "federated_learning { evaluation { max_participations: 1 } }",
    ),
}


@pytest.mark.parametrize("field", CONDITIONS)
def test_a_condition_that_odp_lacks_is_the_same_everywhere_and_fails_strict(field):
    privacy, more = CONDITIONS[field]
    spec = builds.make_spec(privacy=f"noise_multiplier: 0 metrics_share: 0.2 {privacy}", more=_LARGE + more)
    spec.targets.append("odp")
    report = task_builder.check(spec)
    stated = json.loads(to_json(report))["privacy"]
    assert stated["verdict"] == "CONDITIONAL" and [each["field"] for each in stated["conditions"]] == [field]
    assert stated["unconditional_epsilon"] == stated["epsilon_without_sampling"] > 1.3 * stated["epsilon"]
    for text in (render_summary(report), render_page(report, spec, {})):
        assert "CONDITIONAL" in text and at_most(stated["unconditional_epsilon"]) in text
    with pytest.raises(task_builder.InputError, match="the guarantee is conditional"):
        task_builder.check(spec, task_builder.Options(strict=True))
    enforced = task_builder.check(spec, task_builder.Options(targets=["tff", "nvflare"], strict=True)).privacy
    assert enforced.verdict == enforced.GUARANTEED and not enforced.HasField("unconditional_epsilon")


@pytest.mark.parametrize("mechanism", builds.MECHANISMS)
def test_the_epsilon_without_a_cap_is_that_of_the_same_noise_with_none(mechanism):
    def stated(more):
        privacy = f"noise_multiplier: 7 {more}"
        spec = builds.make_spec(mechanism, privacy=privacy, more=_LARGE)
        return task_builder.check(spec, task_builder.Options(targets=["odp"])).privacy

    assert stated("max_participations: 1").unconditional_epsilon >= stated("").epsilon
    if mechanism != "BLT":  # Its buffers are fitted to the cap.
        assert stated("max_participations: 1").unconditional_epsilon == stated("").epsilon
