"""`approve`: what a steward is shown, and what the check in the site's kit lets through."""

import argparse
import hashlib
import io
import json
import os
import pathlib
import shutil
import subprocess
import sys
import types
import zipfile

import pytest
import tensorflow as tf
from google.protobuf import text_format
from nvflare.apis.fl_context import FLContextManager
from nvflare.apis.workspace import Workspace
from nvflare.app_common.job_launcher.client_process_launcher import ClientProcessJobLauncher
from nvflare.fuel.utils.zip_utils import zip_directory_to_bytes
from nvflare.private.event import fire_event
from nvflare.private.fed.utils.fed_utils import get_job_launcher
from nvflare.tool.job.job_cli import prepare_job_config

import task_builder
from task_builder import ApproveOptions, InputError, cli
from task_builder.local.rehearse.cluster import ADMIN, COMPLETED, SERVER
from task_builder.runtime.server.rules import Rules
from task_builder.runtime.site.ledger import Budget, SiteLedger
from task_builder.targets.nvflare.approval import gate
from task_builder.targets.nvflare.deployment.kits import provision
from tests import builds
from tests.namespace import run_isolated
from tests.records import tasks

pytestmark = pytest.mark.slow
EXECUTOR = "custom/federated_job/targets/nvflare/job/executor.py"
HEADER = "patient,age,sex,y\n"
ONE_SITE = """
    federated_learning { learning_process { runtime_config { report_goal: 1 } } }
    policies { dataset_policy { batch_size: 4 } }
    differential_privacy { max_examples_per_person: 2 }
    data { columns { name: "age" min: 0 max: 100 }  columns { name: "sex" categories: ["f", "m"] } }
"""


def build(folder, *more):
    model = tf.keras.Sequential([tf.keras.Input([6]), tf.keras.layers.Dense(builds.CLASSES)])
    return tasks.build(folder, tasks.by_person(ONE_SITE, *more, sites={"north": 8}), model=model).path


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return build(tmp_path_factory.mktemp("first"))


@pytest.fixture(scope="module")
def second(tmp_path_factory):
    return build(tmp_path_factory.mktemp("second"), 'population_name: "second"')


@pytest.fixture(scope="module")
def kits(tmp_path_factory):
    return provision(tmp_path_factory.mktemp("kits"), SERVER, 8002, ["north", "south"], [ADMIN])


@pytest.fixture
def table(tmp_path):
    (path := tmp_path / "visits.csv").write_text(
        HEADER + "".join(f"p{i % 8},{20 + i},f,{i % 3}\n" for i in range(12))
    )
    return path


@pytest.fixture
def kit(kits, table, tmp_path, monkeypatch):
    monkeypatch.setenv("TASK_BUILDER_SITE_DATA", str(table))
    monkeypatch.setenv("TASK_BUILDER_SITE_DIR", str(tmp_path / "ledger"))
    monkeypatch.setenv("TASK_BUILDER_SITE_BUDGET", "2.1 1e-5")
    return shutil.copytree(kits / "north", tmp_path / "kit")


def approve(bundle, kit, **options):
    return task_builder.approve(bundle, options=ApproveOptions(nvflare=kit, **options), agree=lambda _: True)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def rewritten(bundle, folder, name, old, new):
    """A copy with one of the app's files changed, and a manifest to match."""
    copy = shutil.copytree(bundle, folder / "rewritten")
    before = (path := copy / "nvflare/app" / name).read_bytes()
    assert old in before
    path.write_bytes(after := before.replace(old, new))
    assert len(after) == len(before)
    manifest = json.loads((copy / "manifest.json").read_text())
    manifest["files"][f"nvflare/app/{name}"]["sha256"] = hashlib.sha256(after).hexdigest()
    (copy / "manifest.json").write_text(json.dumps(manifest))
    return copy


def test_on_a_real_site_only_an_approved_job_within_the_budget_runs(bundle, second, table, tmp_path):
    command = [sys.executable, "-m", "tests.targets.nvflare.approving", bundle, second, table]
    environment = {**os.environ, "PYTHONPATH": str(pathlib.Path(__file__).parents[3])}
    status = run_isolated(command, tmp_path / "output.txt", 400, cwd=tmp_path, env=environment)
    assert status == 0, (tmp_path / "output.txt").read_text()[-4000:]
    found, log = (
        json.loads((tmp_path / "outcome.json").read_text()),
        (tmp_path / "logs/north.log").read_text(),
    )
    assert found["changed"] == {"status": "FINISHED:FAILED_TO_RUN", "reached_the_site": False}
    assert log.count("steward has not approved") == 1
    assert found["approved"] == {"status": COMPLETED, "reached_the_site": True}
    assert found["past the budget"]["status"] == "FINISHED:EXECUTION_EXCEPTION"
    assert "over its TASK_BUILDER_SITE_BUDGET of 2.1" in log
    (task,) = json.loads((tmp_path / "ledger/site_ledger.json").read_text())["tasks"].values()
    assert (task["name"], task["charged"]) == ("records", {"training": 3})


def test_the_review_has_every_faulty_cell_and_each_doubtful_id(bundle, kit, table, tmp_path):
    rows = [
        "a1,30,f,0",
        "a1,130,m,1",
        "a1,31,x\x1b,1",
        "A 1,40,f,0",
        "unknown,1,f,0",
        "unknown,2,f,0",
        "NA,3,m,2",
    ]
    rows += [",50,f,0", "b,old,z,maybe", *["c,?!,f,0"] * 30]
    table.write_text(HEADER + "\n".join(rows) + "\n")
    review = task_builder.approve(bundle, table, ApproveOptions(nvflare=kit, cells=tmp_path / "cells.txt"))
    (found,) = review.data
    places = [cell.partition(" (")[0] for cell in found.cells]
    expected = [
        (3, 2),
        (4, 3),
        (8, 1),
        (9, 1),
        (10, 2),
        (10, 4),
        (10, 3),
        *((row, 2) for row in range(11, 41)),
    ]
    assert places == [f"row {row}, column {column}" for row, column in expected]
    assert "130 is outside 0 to 100" in found.cells[0]
    assert (found.rows, found.rows_left_out, found.stated_size) == (8, 31, 8)
    people = found.people
    assert (people.count, people.by_rows, people.above_most_rows) == (3, {1: 1, 2: 1, 3: 1}, 1)
    assert (people.rows_without, people.similar_ids) == (2, (("a1", "A 1"),))
    assert people.placeholder_ids == {"unknown": 2}
    assert "states a size of 8 for this site, and the file has 3" in review.summary
    assert "\x1b" not in review.summary
    assert [(each.times, each.update) for each in review.uploads] == [(3, 7 * builds.CLASSES)]
    assert (tmp_path / "cells.txt").stat().st_mode & 0o777 == 0o600
    assert (tmp_path / "cells.txt").read_text().count("\n") == 1 + len(expected)
    assert not review.approved
    assert not list(kit.rglob("*task_builder*"))
    (kit / "rows.csv").write_text(table.read_text())
    exposed = task_builder.approve(bundle, kit / "rows.csv", ApproveOptions(nvflare=kit)).warnings
    assert "rows.csv is inside the site's kit" in exposed[-1]
    for cells, message in ((table, "is no list of cells"), (kit / "cells.txt", "inside the site's kit")):
        with pytest.raises(InputError, match=message):
            approve(bundle, kit, cells=cells)


def test_a_task_past_the_budget_or_for_other_sites_is_refused(
    bundle, second, kit, kits, tmp_path, monkeypatch
):
    spending = approve(bundle, kit).spending
    assert (spending.spent, spending.with_task) == (0, pytest.approx(2, rel=0.01))
    rules = Rules.load(bundle / "nvflare/app/task")
    SiteLedger(tmp_path / "ledger", Budget(2.1, 1e-5)).answer("records", rules.records, "training", "", dict)
    assert approve(bundle, kit).spending.spent == spending.with_task
    with pytest.raises(InputError, match=r"over its TASK_BUILDER_SITE_BUDGET of 2\.1"):
        approve(second, kit)
    with pytest.raises(InputError, match="south is not among the task's sites"):
        approve(bundle, kits / "south")
    monkeypatch.delenv("TASK_BUILDER_SITE_BUDGET")
    with pytest.raises(InputError, match="must set TASK_BUILDER_SITE_BUDGET"):
        approve(bundle, kit)
    assert len(task_builder.list_approvals(kit)) == 1


def test_each_phase_is_reviewed_with_its_own_file(kit, tmp_path):
    by_record = tasks.build(tmp_path, tasks.METRICS)
    for phase, count in (("training", 8), ("evaluation", 3)):
        (tmp_path / f"north-{phase}.csv").write_text("x0,x1,x2,x3,x4,y\n" + "1,2,3,4,5,1\n" * count)
    review = task_builder.approve(by_record, tmp_path / "{site}-{phase}.csv", ApproveOptions(nvflare=kit))
    found = [(each.phases, each.rows, each.stated_size, each.people) for each in review.data]
    assert found == [(("training",), 8, 8, None), (("evaluation",), 3, None, None)]
    assert [(each.phase, each.update > 0) for each in review.uploads] == [
        ("training", True),
        ("evaluation", False),
    ]
    assert "for training the job will read" in review.warnings[0]
    with pytest.raises(InputError, match=r"absent\.csv"):
        task_builder.approve(by_record, tmp_path / "absent.csv", ApproveOptions(nvflare=kit))


def test_statistics_are_reviewed_too(kit, tmp_path):
    spec = """
        population_name: "survey"  mode: STATISTICS  targets: ["nvflare"]
        policies { model_release_policy { dp_target_epsilon: 1  dp_delta: 1e-7 } }
        data { person_column: "patient"  columns { name: "age" min: 0 max: 30 } }
        federated_learning { learning_process { runtime_config { report_goal: 2 } } }
        differential_privacy { unit: PERSON  sites_per_person: 1 }
    """
    survey = task_builder.build(
        text_format.Parse(spec, task_builder.TaskConfig()), output_dir=tmp_path / "survey"
    )
    (found,) = (review := approve(survey, kit)).data
    assert (review.approved, found.people.count, found.stated_size, len(found.cells)) == (True, 8, None, 1)


def test_a_task_without_noise_at_the_site_needs_its_trust(kit, table, tmp_path, monkeypatch):
    whole = builds.build(
        tmp_path / "whole", tasks.spec("differential_privacy { unit: PARTICIPANT  records_per_site: 0 }")
    )
    table.write_text("x0,x1,x2,x3,x4,y\n1,a,3,b,5,0\n1,2,3,4,5,1\n")
    monkeypatch.delenv("TASK_BUILDER_SITE_BUDGET")
    with pytest.raises(InputError, match="TASK_BUILDER_SITE_TRUSTS_SERVER=true"):
        approve(whole, kit)
    monkeypatch.setenv("TASK_BUILDER_SITE_TRUSTS_SERVER", "true")
    review = approve(whole, kit)
    assert "WITHOUT noise" in review.summary
    assert [cell.partition(" (")[0] for cell in review.data[0].cells] == [
        "row 2, column 2",
        "row 2, column 4",
    ]


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [(EXECUTOR, b"site's end", b"site's End"), ("config/config_fed_client.json", b"KeepBase", b"KeepBass")],
)
def test_other_code_is_refused_unless_allowed(bundle, kit, tmp_path, name, old, new):
    other = rewritten(bundle, tmp_path, name, old, new)
    with pytest.raises(InputError, match=f"not this task_builder's own: {name}\n"):
        approve(other, kit)
    assert "NOT this task_builder's own" in approve(other, kit, allow_other_code=True).summary


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("task/rules.json", b'"epsilon": 1.9', b'"epsilon": 0.9', "its own noise and steps give"),
        ("task/training/round.json", b'"count": 2', b'"count": 9', "takes 27 steps"),
    ],
)
def test_a_job_that_understates_its_cost_is_refused(bundle, kit, tmp_path, name, old, new, message):
    with pytest.raises(InputError, match=message):
        approve(rewritten(bundle, tmp_path, name, old, new), kit)


def test_the_command_approves_lists_and_withdraws(bundle, kit, table, capfd, monkeypatch):
    def run(*arguments):
        return cli.run(["approve", *map(str, arguments), f"--nvflare={kit}"]), *capfd.readouterr()

    def typing(answer):
        monkeypatch.setattr(sys, "stdin", types.SimpleNamespace(isatty=lambda: True, readline=lambda: answer))

    before = contents(kit)
    assert run(bundle, "--data", table)[0] == 2
    assert run(bundle, "--dry_run", "--yes")[0] == 0
    typing("no\n")
    assert run(bundle)[0] == 2
    assert "does not check approvals" in run("--list")[2]
    assert contents(kit) == before
    typing("yes\n")
    status, out, err = run(bundle)
    assert (status, "People: 8; the task states 8" in out, "restart" in err) == (0, True, True)
    assert before.items() < contents(kit).items()
    done = json.loads(run(bundle, "--yes", "--format=json")[1])
    assert (done["approved"], done["needs_restart"]) == (True, False)
    assert [job["job_hash"] for job in json.loads(run("--list", "--format=json")[1])] == [done["job_hash"]]
    assert run("--withdraw", "")[0] == 2
    assert run("--withdraw", done["job_hash"][:8])[0] == 0
    assert "No job is approved" in run("--list")[1]


def test_a_kit_that_cannot_take_the_check_is_refused(bundle, kit, tmp_path):
    with pytest.raises(InputError, match="not a site's kit"):
        approve(bundle, tmp_path)
    (kit / "local" / gate.APPROVALS).write_text('{"format_version": 2}')
    with pytest.raises(InputError, match="has format version 2"):
        approve(bundle, kit)
    (kit / "local/own__resources.json").write_text('{"components": [{"id": "app_deployer"}]}')
    with pytest.raises(InputError, match="app_deployer of its own"):
        approve(bundle, kit)


class Site:
    """The check beside NVFlare's launcher, with NVFlare's own choice between them."""

    def __init__(self, kit):
        self.kit, self.gate = kit, gate.ApprovalGate()
        self.new_context = FLContextManager(engine=self).new_context

    def fire_event(self, event, context):
        fire_event(event, self.order([ClientProcessJobLauncher(), self.gate]), context)

    def deploy(self, app, extra=None, **meta):
        data = io.BytesIO(zip_directory_to_bytes(str(app), ""))
        with zipfile.ZipFile(data, "a") as archive:
            if extra:
                archive.writestr(extra, b"")
        workspace = Workspace(str(self.kit), "north")
        return self.gate.deploy(workspace, "job", {"job_id": "job", **meta}, "app", data.getvalue(), None)

    def launches(self, order=list, **meta):
        self.order = order
        try:
            return bool(get_job_launcher({"job_id": "job", **meta}, self.new_context()))
        except RuntimeError:
            return False


@pytest.fixture
def site(bundle, kit, monkeypatch):
    monkeypatch.setattr(gate.AppDeployer, "deploy", lambda *_: "")  # It needs a running site's services.
    approve(bundle, kit)
    return Site(kit)


def test_any_changed_or_added_file_is_refused(site, bundle, tmp_path):
    app = shutil.copytree(bundle / "nvflare/app", tmp_path / "app")
    assert site.deploy(app) == site.deploy(app, "custom/.__nvfl_sig.json") == ""
    for path, content in contents(app).items():
        path.write_bytes(content + b" ")
        assert site.deploy(app), path
        path.write_bytes(content)
    for extra in (
        "custom/sitecustomize.py",
        "custom/scipy/",
        "custom/scipy/.__nvfl_sig.json",
        "custom/.__nvfl_.py",
    ):
        assert "has not approved" in site.deploy(app, extra)
    with pytest.warns(UserWarning, match="Duplicate"):
        assert "two files of one name" in site.deploy(app, EXECUTOR)
    assert "sets launcher_spec" in site.deploy(app, launcher_spec={"default": {"docker": {"image": "other"}}})
    assert "names another job" in site.deploy(app, job_id="other")


@pytest.mark.parametrize(
    "stored", [None, "", "[]", '{"format_version": 1}', '{"format_version": 2, "jobs": {}}']
)
def test_without_readable_approvals_nothing_runs(site, bundle, kit, stored):
    path = kit / "local" / gate.APPROVALS
    path.unlink() if stored is None else path.write_text(stored)
    assert gate.APPROVALS in site.deploy(bundle / "nvflare/app")


@pytest.mark.parametrize("order", [list, lambda handlers: handlers[::-1]])
def test_only_what_was_checked_and_is_still_approved_is_launched(site, bundle, kit, order):
    app = bundle / "nvflare/app"
    assert not site.launches(order)
    site.deploy(app)
    assert not site.launches(order, custom_props={"a": 1})
    assert site.launches(order)
    site.deploy(app)
    task_builder.withdraw_approval(task_builder.list_approvals(kit)[0].job_hash, kit)
    assert not site.launches(order)


def test_the_job_passes_as_nvflares_own_command_rewrites_it(site, bundle, tmp_path):
    copy = shutil.copytree(bundle / "nvflare", tmp_path / "job")
    flags = argparse.Namespace(job_folder=str(bundle / "nvflare"), config_file=None, script=None)
    (copy / "app/config/config_fed_client.json").unlink()  # So that it must be written anew.
    prepare_job_config(flags, ["app"], str(copy))
    assert site.deploy(copy / "app") == ""


def test_the_installed_check_needs_nothing_of_ours(site, kit):
    code = (
        "import sys; sys.modules['task_builder'] = sys.modules['tensorflow'] = None; import task_builder_gate"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=kit / "local/custom", timeout=120).returncode == 0
