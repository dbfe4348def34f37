"""plans/tumours."""

import pathlib
import runpy

import numpy as np
import pytest
from nvflare.apis.dxo import from_shareable

import task_builder
from task_builder.spec.text.reading import read_spec
from tests.targets.nvflare.jobs import Job, flat
from tools.measure_tumours import Hospitals

pytestmark = pytest.mark.slow
PLAN = pathlib.Path(__file__).parents[3] / "plans" / "tumours"


def test_each_record_is_protected_at_epsilon_1_and_the_model_learns(tmp_path):
    hospitals = Hospitals(tmp_path)
    bundle = hospitals.build("spec")
    privacy = bundle.report.privacy
    assert privacy.HasField("records") and privacy.epsilon <= 1 and privacy.delta == 1e-5
    assert not bundle.report.diagnostics
    assert np.mean(hospitals.simulated(bundle, range(5), "evaluation")) >= 90


def test_the_example_builds_and_its_script_trains_as_a_compiled_site_does(tmp_path):
    runpy.run_path(str(PLAN / "make_inputs.py"))["write_inputs"](tmp_path)
    assert not task_builder.check(PLAN / "site_level.textproto").diagnostics
    spec = read_spec(PLAN / "site_level.textproto").config
    spec.differential_privacy.release_only_noised_values, spec.differential_privacy.exact_metrics = (
        False,
        True,
    )
    bundle = task_builder.build(spec, model=tmp_path / "model.keras", output_dir=tmp_path / "bundle")
    sites = {f"site-{number}": None for number in range(1, 7)}
    sites["site-2"] = (PLAN / "numpy_site.py").read_text()
    job = Job(bundle, tmp_path / "job", sites, evaluates=False)
    job.data = str(tmp_path / "data/site-1/{phase}.csv")
    job.run()
    compiled, scripted = (flat(from_shareable(reply).data) for reply in job.replies[:2])
    clipped = scripted * min(1, bundle.report.privacy.mechanism.clip_norm / np.linalg.norm(scripted))
    np.testing.assert_allclose(clipped, compiled, atol=1e-5)
    assert "sites/accuracy" in job.records()[-1]["metrics"]
