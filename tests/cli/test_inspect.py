import json

import pytest

from task_builder import cli
from tests.report.samples import built, taint, write_bundle

CHECKPOINT = "odp/training/checkpoint.ckp"


@pytest.fixture
def inspect(capfd, monkeypatch):
    """Runs the command, and gives its status, output and diagnostics."""
    monkeypatch.setenv("COLUMNS", "100")

    def run(*arguments):
        status = cli.run(["inspect", *map(str, arguments)])
        return status, *capfd.readouterr()

    return run


@pytest.fixture
def bundle(tmp_path):
    return write_bundle(tmp_path / "first", *built())


def words(text):
    return " ".join(text.split())


def edit_manifest(bundle, **fields):
    path = bundle / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_it_shows_the_whole_report(inspect, tmp_path):
    status, out, err = inspect(write_bundle(tmp_path, *built("weak")))
    assert (status, err) == (0, "")
    assert out.startswith("[CAUTION] Within budget")
    for shown in (
        "dp_target_epsilon is 50",
        "model_update/0 float32[500] 2 kB plain sum clipped, noised weights",
        "pixels input float_list float32[8,8]",
        "All 4 files match the manifest",
    ):
        assert shown in words(out)


def test_json_is_the_report_and_nothing_else(inspect, bundle):
    assert inspect(bundle, "--format=json") == (0, (bundle / "report.json").read_text(encoding="utf-8"), "")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:5]), "is cut short"),
        (lambda path: path.write_bytes(path.read_bytes()[::-1]), "has changed"),
        (lambda path: path.write_bytes(path.read_bytes() + b"\n"), "has changed"),
    ],
)
@pytest.mark.parametrize("format_", ["text", "json"])
def test_each_damaged_file_is_named_and_no_report_is_shown(inspect, bundle, damage, message, format_):
    for name in (CHECKPOINT, "report.json"):
        damage(bundle / name)
    status, out, err = inspect(bundle, "--format", format_)
    assert (status, out) == (2, "")
    assert f"{CHECKPOINT} {message}" in err
    assert f"report.json {message}" in err


def test_a_newer_format_asks_for_an_upgrade(inspect, bundle):
    edit_manifest(bundle, format_version=99, files="laid out another way")
    status, _, err = inspect(bundle)
    assert status == 2
    assert "format version 99" in err
    assert "upgrade task_builder" in err


def test_what_is_not_a_bundle_is_refused(inspect, bundle, tmp_path):
    (bundle / "manifest.json").write_text('{"format_version": 1, "fi')
    for path, message in (
        (bundle, "is damaged"),
        (tmp_path, "has no manifest"),
        (tmp_path / "x", "no such folder"),
    ):
        status, _, err = inspect(path)
        assert status == 2
        assert message in err


def test_the_faults_of_both_bundles_are_named(inspect, bundle, tmp_path):
    other = write_bundle(tmp_path / "second", *built())
    (bundle / CHECKPOINT).unlink()
    (other / "spec.textproto").unlink()
    status, _, err = inspect(bundle, other)
    assert status == 2
    assert f"{bundle}: error: {CHECKPOINT} is missing" in err
    assert f"{other}: error: spec.textproto is missing" in err


def test_a_file_that_no_build_wrote_draws_a_warning(inspect, bundle):
    (bundle / "notes\x1b.txt").write_text("mine")
    status, _, err = inspect(bundle)
    assert status == 0
    assert r"not verified: notes\x1b.txt" in err


def test_text_from_a_bundle_cannot_steer_the_terminal(inspect, bundle, tmp_path):
    controls = "\x1b[2J\x9b\x7f\u202e\U000e0041"
    report, config = built("weak")
    taint(report, controls)
    taint(config, controls)
    other = write_bundle(tmp_path / "second", report, config, version=controls)
    for arguments in ([other], [bundle, other]):
        for format_ in ("text", "json"):
            status, out, err = inspect(*arguments, f"--format={format_}")
            assert status == 0
            assert (out + err).replace("\n", "").isprintable()
    assert json.loads(inspect(other, "--format=json")[1])["task"]["population_name"] == f"keyboard{controls}"


def test_fresh_seeds_and_a_model_saved_again_elsewhere_are_no_difference(inspect, bundle, tmp_path):
    report, config = built()
    config.model.path = "/elsewhere/model.keras"
    other = write_bundle(tmp_path / "second", report, config, seed="2", model_hash="saved again")
    assert "No differences" in inspect(bundle, other)[1]
    assert json.loads(inspect(bundle, other, "--format=json")[1]) == {"differences": []}


def test_other_weights_are_a_difference(inspect, bundle, tmp_path):
    status, out, _ = inspect(bundle, write_bundle(tmp_path / "second", *built(), weights="others"))
    assert status == 0
    assert "Spec The same. Model model/weights.npz differs Privacy The same." in words(out)


def test_it_shows_what_differs_in_spec_privacy_and_cost(inspect, bundle, tmp_path):
    more = "policies { model_release_policy { dp_target_epsilon: 4 num_max_training_rounds: 20 } }"
    other = write_bundle(tmp_path / "second", *built(more=more, tensors=3))
    text = words(inspect(bundle, other)[1])
    for shown in (
        "dp_target_epsilon 8 → 4",
        " epsilon 8 → 4",
        "- Training stops after round 40",
        "+ Training stops after round 20",
        "bytes_down 2,000 → 3,000",
    ):
        assert shown in text
    assert "batch_size" not in text
    found = json.loads(inspect(bundle, other, "--format=json")[1])["differences"]
    assert {"topic": "cost", "name": "rounds", "first": 40, "second": 20} in found


def test_a_lost_guarantee_is_not_shown_as_an_epsilon_of_zero(inspect, bundle, tmp_path):
    text = words(inspect(bundle, write_bundle(tmp_path / "second", *built("unprotected")))[1])
    assert "verdict GUARANTEED → NO_GUARANTEE epsilon 8 → (none)" in text


def test_an_unconditional_epsilon_is_rounded_up_and_fitted_bands_are_left_out(inspect, tmp_path):
    report, config = built()
    for epsilon in (1.00001, 2.00001):
        report.privacy.unconditional_epsilon = epsilon
        config.differential_privacy.band_coefficients.append(1 / epsilon)
        write_bundle(tmp_path / str(epsilon), report, config)
    text = words(inspect(tmp_path / "1.00001", tmp_path / "2.00001")[1])
    assert "unconditional_epsilon 1.001 → 2.001" in text and "band_coefficients" not in text


def test_figures_that_round_alike_are_shown_in_full(inspect, tmp_path):
    report, config = built()
    for epsilon in (7.99991, 7.99992):
        report.privacy.epsilon = epsilon
        write_bundle(tmp_path / str(epsilon), report, config)
    assert "7.99991 → 7.99992" in inspect(tmp_path / "7.99991", tmp_path / "7.99992")[1]
