"""What a spec with secure aggregation is told, and what its report says."""

import pytest
from google.protobuf import text_format

import task_builder
from task_builder import InputError
from tests.secure import parties
from tests.secure.parties import check, spec

CALIBRATED = "noise_multiplier: 0"


def test_the_report_gives_epsilon_against_the_server_and_both_noises():
    secure, plain = (check(spec(privacy=CALIBRATED, secure=each)).privacy for each in (parties.SECURE, ""))
    assert (
        secure.epsilon_against_server == secure.epsilon == plain.epsilon
        and secure.verdict == secure.GUARANTEED
    )
    assert not plain.HasField("epsilon_against_server") and "its operator sees each update" in plain.trust
    assert "must not collude" in secure.trust and "No outside audit" in " ".join(secure.assumptions)
    assert all("Clearing a browser's storage" in " ".join(each.assumptions) for each in (secure, plain))
    for figure in (
        lambda privacy: privacy.noise.mean_update_stddev,
        lambda privacy: privacy.noise.model_stddev,
        lambda privacy: privacy.metrics.evaluation_noise_multiplier,
    ):
        assert figure(secure) == pytest.approx(2**0.5 * figure(plain))


@pytest.mark.parametrize("mechanism", ["FIXED_GAUSSIAN", "BANDED"])
def test_it_counts_on_no_sampling(mechanism):
    more = "policies { min_separation_policy { minimum_separation: 3 } }"
    privacy = f"{CALIBRATED} population_size: 100000"
    stated, silent = (check(spec(mechanism, 9, privacy + each, more)) for each in (" sampling: POISSON", ""))
    assert stated.privacy.participation.sampling == silent.privacy.participation.sampling == "NONE"
    assert stated.privacy.noise_multiplier == silent.privacy.noise_multiplier
    assert any("would know who was drawn" in each.message for each in stated.diagnostics)


@pytest.mark.parametrize(
    ("settings", "options", "words"),
    [
        ({"mechanism": "ADAPTIVE_GAUSSIAN"}, {}, "the server would then choose"),
        ({"privacy": "unit: RECORD records_per_site: 100"}, {"targets": ["nvflare"]}, "is for devices"),
        ({}, {"targets": ["edge", "odp"]}, "any other server sees each update"),
        ({}, {"targets": ["litert"]}, "needs edge"),
        ({}, {"skip_dp_aggregator": True}, "needs noise"),
        ({"secure": "secure_aggregation {}"}, {}, "keyholder_key"),
        ({"secure": 'secure_aggregation { keyholder_key: "missing.pub" }'}, {}, "cannot be read"),
        (
            {"secure": f'secure_aggregation {{ keyholder_key: "{parties.HOME}/root.pem" }}'},
            {},
            "has a private key",
        ),
        (
            {"secure": f'secure_aggregation {{ keyholder_key: "{parties.HOME}/keys/operator.crt" }}'},
            {},
            "X25519",
        ),
    ],
)
def test_what_it_cannot_protect_is_refused(settings, options, words):
    with pytest.raises(InputError, match=words):
        check(spec(**{"privacy": CALIBRATED} | settings), **options)


def test_exact_metrics_are_refused():
    (config := spec(privacy=CALIBRATED)).differential_privacy.MergeFrom(
        text_format.Parse("exact_metrics: true", type(config.differential_privacy)())
    )
    with pytest.raises(InputError, match="nothing leaves a device without noise"):
        check(config)


def test_plan_shows_what_it_costs_and_keeps_the_separation_at_the_bands(tmp_path):
    (tmp_path / "keyholder.pub").write_text(parties.PUBLIC)
    own = 'secure_aggregation { keyholder_key: "keyholder.pub" }'
    config = spec(rounds=200, privacy=f"{CALIBRATED} population_size: 60", secure=own)
    (tmp_path / "spec.textproto").write_text(text_format.MessageToString(config))
    planning = task_builder.plan(tmp_path / "spec.textproto")
    assert all(not each.is_sampled and each.separation >= (each.bands or 0) for each in planning.choices)
    (without,) = (each.best for each in planning.variations if each.label == "No secure aggregation")
    assert planning.choices[0].noise.stddev == pytest.approx(2**0.5 * without.noise.stddev, rel=1e-6)
    assert any("√2" in note for note in planning.notes)
