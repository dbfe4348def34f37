"""The first screen: its odds against independent figures, and its words for each kind of task."""

import math
import pathlib

import dp_accounting
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import task_builder
from task_builder.bundle.manifest import FileHash, bundle_hash
from task_builder.privacy.figures import at_most
from task_builder.privacy.odds import odds_of
from task_builder.report.render.page import render_page
from task_builder.report.sections.answers import answers
from task_builder.report.statement.assembling import to_json
from task_builder.report.statement.nouns import nouns_of
from task_builder.runtime.accounting.cost import Cost, Sampled
from task_builder.spec.text.reading import read_spec
from tests.report.samples import KINDS, built, checked
from tests.report.test_page import FILES, text_of

HOSPITALS = pathlib.Path(__file__).parents[2] / "plans/hospitals/spec.textproto"


def said(report):
    return [" ".join([each.text, *each.points]) for each in answers(report)]


def test_the_odds_are_those_of_the_best_test_on_real_draws():
    odds, draws = odds_of(Cost(1.5)), np.random.default_rng(0).normal(size=(2, 1_000_000))
    absent, present = draws[0], draws[1] + 1.5
    assert odds.best_guess == pytest.approx((np.mean(absent < 0.75) + np.mean(present > 0.75)) / 2, abs=0.002)
    assert odds.most_found == pytest.approx(np.mean(present > np.quantile(absent, 0.99)), abs=0.004)


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.floats(0.7, 5), st.floats(0.01, 0.5), st.integers(1, 200), st.sampled_from([0, 0.3]))
def test_sampled_odds_are_at_most_two_points_over_dp_accountings(noise, probability, times, mu):
    def distribution(pessimistic):
        make = dp_accounting.pld.privacy_loss_distribution.from_gaussian_mechanism
        options = {"pessimistic_estimate": pessimistic, "use_connect_dots": pessimistic}
        options["value_discretization_interval"] = 1e-3
        sampled = make(noise, sampling_prob=probability, **options).self_compose(times)
        return sampled.compose(make(1 / mu, **options)) if mu else sampled

    odds, epsilons = odds_of(Cost(mu, (Sampled(noise, probability, times),))), np.linspace(0, 5, 101)
    low, high = (np.array(distribution(each).get_delta_for_epsilon(epsilons)) for each in (False, True))
    assert (1 + low[0]) / 2 <= odds.best_guess <= (1 + high[0]) / 2 + 0.02
    least, most = (min(np.exp(epsilons) * 0.01 + each) for each in (low, high))
    assert least - 1e-4 <= odds.most_found <= most + 0.02


@pytest.mark.parametrize("kind", sorted(KINDS.keys() - {"unprotected"}))
def test_the_odds_count_on_no_condition(kind):
    report, _ = checked(kind)
    privacy = report.privacy
    epsilon = privacy.unconditional_epsilon if privacy.conditions else privacy.epsilon
    assert privacy.odds.best_guess <= 1 / (1 + math.exp(-epsilon)) + privacy.delta
    assert f"is ε = {at_most(epsilon)}" in said(report)[2]
    if kind == "sampled_on_odp":
        assert privacy.odds.best_guess > 0.99 > 0.9 > checked("sampled_on_nvflare")[0].privacy.odds.best_guess
        assert "too weak" in said(report)[2] and "without the condition" in said(report)[2]
    is_drawn = kind in ("sampled_on_nvflare", "sampled_on_tff")
    assert ("data was available" in said(report)[2]) == ("at random" in said(report)[4]) == is_drawn


def test_an_earlier_task_raises_the_odds(tmp_path):
    first, config = checked()
    (tmp_path / "report.json").write_text(to_json(first))
    config.population_name, config.policies.model_release_policy.dp_total_epsilon = "second", 20
    config.differential_privacy.earlier_tasks.append(str(tmp_path / "report.json"))
    second = task_builder.check(config)
    mu = math.sqrt(2) * first.privacy.tasks[-1].cost.mu
    assert second.privacy.odds.best_guess == pytest.approx((1 + math.erf(mu / math.sqrt(8))) / 2, abs=1e-4)
    assert "with the earlier tasks" in said(second)[2]
    key = task_builder.Keyholder.init(tmp_path / "keys").public_keys
    config.targets[:], config.differential_privacy.secure_aggregation.keyholder_key = ["edge"], str(key)
    assert "used secure aggregation too" in said(task_builder.check(config))[4]


def test_a_task_that_finds_words_says_that_they_leave():
    report = task_builder.check(HOSPITALS.parents[1] / "keyboard/vocabulary.textproto")
    assert "which words" in said(report)[3]


def test_a_hospital_task_speaks_of_its_own_patients_columns_and_sites():
    report = task_builder.check(HOSPITALS)
    page = render_page(report, read_spec(HOSPITALS).config, FILES)
    first, _, rest = text_of(page).partition("For the expert")
    for words in ("Each patient at Hillside, Lakeview", "creatinine", "to predict readmitted", "ε = 2"):
        assert words in first
    assert first.count("ε") == 1 and not {"δ", "multiplier", "adjacency"} & set(first.lower().split())
    assert "device" not in first + rest and "It does not apply" in rest


@pytest.mark.parametrize(
    ("column", "noun"),
    [("PatientID", "patient"), ("PATIENT_NO", "patient"), ("mrn", "person"), ("", "person")],
)
def test_a_column_names_the_person(column, noun):
    report = task_builder.check(HOSPITALS)
    report.task.person_column = column
    assert nouns_of(report).protected == noun


def test_who_is_kept_out_follows_the_task(tmp_path):
    assert "Not protected from the server's operator" in said(checked()[0])[1]
    assert "get no noise" in said(checked("exact")[0])[3] and "do not cover" in said(checked("exact")[0])[2]
    assert said(checked("exact")[0])[1].endswith("the accuracy figures, which are exact.")
    assert said(checked("capped_on_nvflare")[0])[0].startswith("Each site,")
    key = task_builder.Keyholder.init(tmp_path / "keys").public_keys
    more = f'targets: "edge" differential_privacy {{ secure_aggregation {{ keyholder_key: "{key}" }} }}'
    _, whom, _, leaves, assumed = said(checked(more=more)[0])
    assert whom.startswith("Protected from the server's operator") and "scrambled" in leaves
    assert "never sees an upload" in assumed


def test_the_page_to_sign_has_the_hash_of_every_other_file():
    page = text_of(render_page(*built(), FILES))
    assert "Signature" in page and bundle_hash(FILES | {"report.html": FileHash(1, "0")}) in page
    assert bundle_hash(FILES | {"report.json": FileHash(1, "0")}) not in page
    assert "Signature" not in render_page(*built("unprotected"), FILES)
