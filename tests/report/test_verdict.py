import pytest

from task_builder.report.verdict import Tone, judge
from tests.report.samples import checked


@pytest.mark.parametrize(
    ("kind", "tone", "words"),
    [
        ("private", Tone.PASS, "Differentially private"),
        ("weak", Tone.CAUTION, "ε = 50 is a weak guarantee"),
        ("sampled_on_odp", Tone.CAUTION, "does not hold on ODP"),
        ("sampled_on_tff", Tone.CAUTION, "only if the server samples"),
        ("sampled_on_nvflare", Tone.PASS, "Differentially private"),
        ("capped_on_odp", Tone.CAUTION, "only if you enforce max_participations"),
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
    assert "may join 4 rounds, but this ε counts on at most 3" in judge(checked("capped_on_odp")[0]).caution
    report, _ = checked(more="differential_privacy { max_participations: 4 }")
    assert (judge(report).tone, judge(report).caution) == (Tone.PASS, "")


def test_a_large_delta_is_no_pass():
    report, _ = checked(more="policies { model_release_policy { dp_delta: 0.2 } }")
    assert judge(report).headline == "Within budget, but δ = 0.2 is a weak guarantee"


def test_the_epsilon_that_holds_on_odp_comes_first_and_is_rounded_up():
    report, _ = checked("sampled_on_odp")
    report.privacy.epsilon_without_sampling = 10851.01
    verdict = judge(report)
    first = verdict.figures[0]
    assert (first.label, first.value, first.alarming) == ("ε without sampling", "10,852", True)
    assert "only ε = 10,852" in verdict.caution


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
