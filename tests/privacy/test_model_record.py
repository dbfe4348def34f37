"""The privacy record goes from a bundle into an exported model, and from there into the next build."""

import json
import zipfile

import numpy as np
import pytest
import tensorflow as tf

import task_builder
from task_builder.bundle.contents import initial_weights
from task_builder.local.runs.options import SimulationOptions
from task_builder.models import privacy_record
from task_builder.runtime.round.checkpoints import Origin, encode_checkpoint
from tests import builds
from tests.released.conftest import released
from tests.support.emulator import emulator, storage
from tests.targets.nvflare.jobs import write_data

__all__ = ["emulator", "released", "storage"]
OPTIONS = task_builder.Options(targets=["tff"])


def spec(model=None, *earlier, total=10):
    config = builds.make_spec(
        privacy="noise_multiplier: 0",
        more="mode: TRAINING_ONLY policies { model_release_policy { dp_target_epsilon: 3 dp_delta: 5e-6 } }",
    )
    if total:
        config.policies.model_release_policy.dp_total_epsilon = total
    config.model.path = str(model or "")
    config.differential_privacy.earlier_tasks.extend(map(str, earlier))
    return config


def write_checkpoint(bundle):
    weights = {name: weight + 1 for name, weight in initial_weights(bundle).items()}
    origin = Origin([privacy_record.record_fields(bundle.report.privacy.tasks)])
    bundle.path.with_name("server.ckp").write_bytes(encode_checkpoint(weights | origin.tensors()))


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A bundle, and a server's checkpoint beside it."""
    folder = tmp_path_factory.mktemp("first")
    bundle = builds.build(folder / "bundle", spec(), targets=["tff"])
    write_checkpoint(bundle)
    return bundle


def exported(bundle, output):
    task_builder.export(bundle, bundle.path.with_name("server.ckp"), output)
    return output


@pytest.mark.parametrize("name", ["model.keras", "model.h5", "model"])
def test_keras_ignores_the_record_and_a_spec_counts_it_once(first, name, tmp_path):
    assert first.report.privacy.initial_weights.startswith("Not known")
    model = exported(first, exported(first, tmp_path / name))  # It replaces its own output.
    np.testing.assert_allclose(
        tf.keras.models.load_model(model).get_weights()[0], builds.linear_model().get_weights()[0] + 1
    )
    for earlier in ([], [first.path], [first.path / "report.json"]):
        privacy = task_builder.check(spec(model, *earlier), OPTIONS).privacy
        assert len(privacy.tasks) == 2 and privacy.total_epsilon == pytest.approx(4.45, abs=0.005)
        assert privacy.initial_weights.startswith('From the task "test"')
    assert len(task_builder.check(spec(), OPTIONS, model=model).privacy.tasks) == 2


def test_a_build_counts_a_model_from_a_bucket_and_passes_both_records_on(first, storage, tmp_path):
    model = exported(first, tmp_path / "model.keras")
    storage.put("model.keras", model.read_bytes())
    second = task_builder.build(spec("gs://tasks/model.keras"), OPTIONS, output_dir=tmp_path / "bundle")
    assert second.report.privacy.total_epsilon == pytest.approx(4.45, abs=0.005)
    assert "The total over tasks" in (second.path / "report.html").read_text()
    write_checkpoint(second)
    tasks = privacy_record.read_record(exported(second, tmp_path / "second.keras"))
    assert [task.id for task in tasks] == [b.report.privacy.tasks[-1].id for b in (first, second)]


def test_a_simulated_model_has_no_guarantee(first, tmp_path):
    write_data(tmp_path / "data")
    options = SimulationOptions(rounds=1, run_dir=tmp_path / "run")
    run = task_builder.simulate(first, tmp_path / "data/all.csv", options)
    task_builder.export(first, run.checkpoint, tmp_path / "model.keras")
    privacy = task_builder.check(spec(tmp_path / "model.keras", first.path), OPTIONS).privacy
    assert "simulation" in privacy.initial_weights and not privacy.HasField("total_epsilon")


def test_a_bundle_of_format_1_has_no_guarantee(released):
    for entry in ("bundles/blt", "bundles/blt/report.json"):
        privacy = task_builder.check(spec(None, entry, total=None), OPTIONS).privacy
        assert "format 1" in privacy.why_no_total


def test_a_bundle_from_before_records_is_counted(first, tmp_path):
    from task_builder.report.statement.restating import bundle_records

    older = task_builder.load_bundle(first.path)
    del older.report.privacy.tasks[:]
    assert bundle_records(older)[0].cost == first.report.privacy.tasks[0].cost


@pytest.mark.parametrize(
    ("content", "fault"),
    [("{", "damaged"), ("{}", "damaged"), (b"\xff", "damaged"), (json.dumps({"format_version": 9}), "newer")],
)
def test_a_record_that_cannot_be_counted_stops_the_build(content, fault, tmp_path):
    with zipfile.ZipFile(tmp_path / "model.keras", "w") as archive:
        archive.writestr(privacy_record.NAME, content)
    with pytest.raises(task_builder.InputError, match=fault):
        task_builder.check(spec(tmp_path / "model.keras"), OPTIONS)
