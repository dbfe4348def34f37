"""plans/hospitals."""

import pathlib
import runpy

import numpy as np
from nvflare.apis.dxo import from_shareable

import task_builder
from tests.targets.nvflare.jobs import Job, flat
from tools.measure_hospitals import Hospitals

PLAN = pathlib.Path(__file__).parents[3] / "plans" / "hospitals"


def test_each_record_is_protected_at_epsilon_1_and_the_model_learns(tmp_path):
    hospitals = Hospitals(tmp_path)
    bundle = hospitals.build("spec")
    privacy = bundle.report.privacy
    assert privacy.HasField("records") and privacy.epsilon <= 1 and privacy.delta == 1e-5
    assert not bundle.report.diagnostics
    assert np.mean(hospitals.simulated(bundle, range(5), "evaluation")) >= 90


def test_the_example_builds_and_its_script_trains_as_a_compiled_site_does(tmp_path):
    runpy.run_path(str(PLAN / "make_inputs.py"))["write_inputs"](tmp_path)
    options = task_builder.Options(targets=("nvflare",))
    bundle = task_builder.build(
        PLAN / "site_level.textproto", options, model=tmp_path / "model.keras", output_dir=tmp_path / "bundle"
    )
    # Six sites are too few for exact metrics, which a site's own script needs.
    assert [each.field.rpartition(".")[2] for each in bundle.report.diagnostics] == ["report_goal"] * 2
    sites = {f"site-{number}": None for number in range(1, 7)}
    sites["site-2"] = (PLAN / "numpy_site.py").read_text()
    job = Job(bundle, tmp_path / "job", sites, evaluates=True)
    job.data = str(tmp_path / "data/site-1/{phase}.csv")
    job.run()
    compiled, scripted = (flat(from_shareable(reply).data) for reply in job.replies[:2])
    clipped = scripted * min(1, bundle.report.privacy.mechanism.clip_norm / np.linalg.norm(scripted))
    np.testing.assert_allclose(clipped, compiled, atol=1e-5)
    assert {"eval/binary_accuracy", "sites/accuracy"} <= job.records()[-1]["metrics"].keys()
