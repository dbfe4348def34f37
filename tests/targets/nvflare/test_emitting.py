import argparse
import ast
import json
import shutil
import subprocess
import sys

import pytest
from google.protobuf import text_format
from nvflare.tool.job.job_cli import prepare_job_config

import task_builder
from task_builder.api.check import run_front_end
from task_builder.runtime.server.errors import JobError
from task_builder.runtime.server.rules import Rules
from task_builder.targets.nvflare import emitter, limits
from tests import builds
from tests.runtime.edge import tree
from tests.targets.nvflare.jobs import Job

pytestmark = pytest.mark.slow


def job_files(bundle):
    return {name: record for name, record in bundle.manifest.files.items() if name.startswith("nvflare/")}


def identity(bundle):
    return Rules.load(bundle.path / "nvflare/app/task").identity


def warnings_for(spec):
    resolution = run_front_end(spec, task_builder.Options(skip_dp_check=True), None).resolution
    of_population = [each for each in resolution.warnings if each.field.endswith("population_size")]
    return [warning.message for warning in (*of_population, *limits.check(resolution.task))]


def test_the_job_is_the_same_every_time_so_it_holds_no_seed(bundles, tmp_path):
    again = task_builder.build(
        bundles("blt").path / "spec.textproto",
        task_builder.Options(targets=("nvflare",), skip_dp_check=True),
        model=builds.linear_model(),
        output_dir=tmp_path / "again",
    )
    assert job_files(again) == job_files(bundles("blt"))
    assert len({identity(bundles(name)) for name in ("blt", "fed_avg", "fed_sgd", "frozen", "sampled")}) == 5


def test_the_copied_code_imports_only_what_a_site_has(bundles):
    imported = set()
    for path in (bundles("fed_avg").path / "nvflare").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.split(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.split(".")[0])
    with_tensorflow = {"tensorflow", "numpy", "h5py", "charset_normalizer"}
    optional = {"openpyxl", "pyarrow", "scipy"}
    assert imported - sys.stdlib_module_names == {
        "federated_job",
        "nvflare",
        "cryptography",  # NVFlare needs it.
        *optional,
        *with_tensorflow,
    }


def test_an_edge_job_carries_only_what_it_runs():
    package = tree.bundle().path / "edge/app/custom/federated_job"
    assert {path.name for path in (package / "runtime").glob("*/")} == {
        "accounting",
        "device",
        "edge",
        "round",
        "secure",
        "server",
    }
    modules = [
        ".".join(p.relative_to(package.parent).with_suffix("").parts) for p in package.rglob("[a-z]*.py")
    ]
    assert not {"executor", "controller", "sites", "joining"} & {name.rpartition(".")[2] for name in modules}
    code = f"import sys; sys.modules['task_builder'] = None; import {', '.join(modules)}"
    subprocess.run([sys.executable, "-Bc", code], check=True, cwd=package.parent)


def test_a_site_needs_pyarrow_only_for_parquet(bundles, tmp_path):
    (tmp_path / "data.csv").write_text("x,y\n1,0")
    code = (
        "import sys; sys.modules.update(task_builder=None, pyarrow=None)\n"
        "from federated_job.runtime import data, schema\n"
        "x, y = (schema.Feature(name, 'int32', ()) for name in 'xy')\n"
        "assert len(data.read_examples(sys.argv[1], schema.ExampleSchema((x,), y), at_site=True)) == 1"
    )
    folder = bundles("fed_avg").path / "nvflare/app/custom"
    subprocess.run([sys.executable, "-Bc", code, tmp_path / "data.csv"], check=True, cwd=folder)


def test_a_script_can_import_the_documented_names(bundles):
    code = (
        "import sys; sys.modules.update(task_builder=None, tensorflow=None)\n"
        "from federated_job import evaluate, train\n"
        "from federated_job.targets.nvflare.job.filters import ConvertKeptWeights, KeepBaseWeights"
    )
    subprocess.run(
        [sys.executable, "-Bc", code], check=True, cwd=bundles("fed_avg").path / "nvflare/app/custom"
    )


def test_submitting_does_not_mangle_the_job(bundles, tmp_path):
    job, submitted = bundles("fed_avg").path / "nvflare", tmp_path / "job"
    shutil.copytree(job, submitted)
    flags = argparse.Namespace(job_folder=str(job), config_file=None, script=None, script_dir=None)
    prepare_job_config(flags, ["app"], str(submitted))
    for path in job.rglob("*.json"):
        assert json.loads((submitted / path.relative_to(job)).read_text()) == json.loads(path.read_text())


def test_building_does_not_need_nvflare():
    code = f"import sys; sys.modules['nvflare'] = None; import {emitter.__name__}"
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_an_ordinary_spec_draws_no_warning():
    assert warnings_for(builds.make_spec(privacy="population_size: 3")) == []


def test_what_nvflare_cannot_honour_draws_a_warning():
    hourly = 'federated_learning { evaluation { checkpoint_selector: "every_2_hour" } }'
    (found,) = warnings_for(builds.make_spec(privacy="population_size: 5", more=hourly))
    assert "by the hour" in found


def test_an_evaluation_only_job_evaluates_the_given_model(tmp_path):
    spec = text_format.Merge("mode: EVAL_ONLY", builds.make_spec())
    bundle = builds.build(tmp_path / "bundle", spec, targets=("nvflare",))
    assert any("evaluates the given model" in entry.message for entry in bundle.report.diagnostics)
    job = Job(bundle, tmp_path, evaluates=True).run()
    (record,) = job.records()
    assert record["metrics"]["eval/num_examples"] == 30
    del job.members["site-1"]
    with pytest.raises(JobError, match="needs 3 sites and has 2"):
        job.run()
