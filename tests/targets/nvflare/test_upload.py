"""What `upload --nvflare` decides. test_admin_server.py runs it against a real server."""

import dataclasses
import json
import shutil

import pytest
from nvflare.fuel.flare_api import api_spec

import task_builder
from task_builder import InputError, TaskBuilderError, UploadOptions, cli
from task_builder.targets.nvflare.admin import submission
from task_builder.targets.nvflare.admin.job_folder import choose_job
from tests import builds


@pytest.fixture
def send(bundles, kit):
    def send(bundle=None, **options):
        return task_builder.upload(bundle or bundles("private"), UploadOptions(nvflare=kit, **options))

    return send


def test_the_command_prints_json_and_sends_only_the_manifests_files(bundles, kit, session, tmp_path, capfd):
    bundle = shutil.copytree(bundles("private").path, tmp_path / "moved")
    (bundle / "nvflare/app/custom/stray.py").touch()
    assert cli.run(["upload", str(bundle), f"--nvflare={kit}", "--format=json"]) == 0
    assert json.loads(capfd.readouterr().out)["job_id"] == "job-1"
    assert session.files == set(choose_job(bundles("private"), None).files)


def test_a_dry_run_contacts_and_records_nothing(send, session, tmp_path):
    assert "Would submit the nvflare job to project at localhost:8002" in send(dry_run=True).summary
    assert not session.connections and not (tmp_path / "state").exists()
    send()
    assert "went there as job job-1" in send(dry_run=True).summary


def test_a_task_over_budget_or_without_a_guarantee_needs_its_flag(send, bundles, session, tmp_path):
    with pytest.raises(InputError, match="--allow_over_budget"):
        send(bundles("fed_avg"))
    plain = builds.build(tmp_path / "plain", builds.make_spec(), targets=["nvflare"], skip_dp_aggregator=True)
    with pytest.raises(InputError, match="--allow_no_guarantee"):
        send(plain)
    assert not session.connections
    assert send(plain, allow_no_guarantee=True).job_id == "job-1"


def test_exact_metrics_need_their_flag_and_still_draw_a_warning(send, bundles, session):
    with pytest.raises(InputError, match=r"metrics are exact(?s:.*)--allow_no_guarantee"):
        send(bundles("blt"), allow_over_budget=True)
    (warning,) = send(bundles("blt"), dry_run=True, allow_no_guarantee=True, allow_over_budget=True).warnings
    assert "conditional" in warning.message and not session.connections
    assert send(dry_run=True).warnings == ()


@pytest.mark.parametrize("status", ["SUBMITTED", "DISPATCHED", "RUNNING"])
def test_an_active_job_is_in_the_way_whatever_the_flags(send, bundles, session, status):
    send()
    session.listed[0]["status"] = status
    with pytest.raises(InputError, match="already been uploaded there: job job-1"):
        send(allow_repeat=True)
    with pytest.raises(InputError, match="job job-1 has the same name"):
        send(bundles("blt"), allow_over_budget=True, allow_no_guarantee=True)
    assert len(session.listed) == 1


def test_a_completed_task_is_refused_on_any_machine(send, session, tmp_path):
    send()
    session.listed[0]["status"] = "FINISHED:COMPLETED"
    shutil.rmtree(tmp_path / "state")
    with pytest.raises(InputError, match="job job-1 has completed"):
        send()
    assert send(allow_repeat=True).job_id == "job-2"


def test_a_deleted_job_may_have_spent_the_budget(send, session):
    send()
    session.listed.clear()
    with pytest.raises(InputError, match="job job-1, which is gone"):
        send()
    assert send(allow_repeat=True).job_id and len(set(session.tokens)) == 2


def test_a_job_that_was_deleted_before_its_answer_came_is_not_made_again(send, session):
    for failure, message in (
        (api_spec.NoConnection("down"), "may or may not exist"),
        (api_spec.SubmitTokenJobDeleted("deleted", "job-7"), "job job-7, which is gone"),
        (None, "job job-7, which is gone"),
    ):
        session.failure = failure
        with pytest.raises(TaskBuilderError, match=message):
            send()
    assert len(session.tokens) == 2 and len(set(session.tokens)) == 1


def test_without_a_token_a_lost_request_is_repeated_only_on_demand(send, session, monkeypatch):
    monkeypatch.setattr(submission, "LARGEST_FILE_WITH_A_TOKEN", 10)
    session.failure = api_spec.NoConnection("down")
    with pytest.raises(TaskBuilderError, match="may or may not exist"):
        send()
    session.failure = None
    with pytest.raises(TaskBuilderError, match="--retry_create"):
        send()
    assert send(retry_create=True).job_id == "job-1" and session.tokens == [None, None]


def test_the_size_that_rules_out_a_token_is_nvflares():
    from nvflare.apis.utils.job_submit_token import _MAX_HASH_ZIP_MEMBER_SIZE

    assert submission.LARGEST_FILE_WITH_A_TOKEN == _MAX_HASH_ZIP_MEMBER_SIZE


def test_a_refusal_names_the_rights_and_leaves_no_unfinished_upload(send, session):
    session.failure = api_spec.AuthorizationError("no\x1b[2J")
    with pytest.raises(TaskBuilderError, match="submit_job and byoc") as refusal:
        send()
    assert "\x1b" not in str(refusal.value) and "unfinished" not in send(dry_run=True).summary


def test_the_job_must_be_named_if_there_are_two(bundles):
    bundle = bundles("private")
    files = {**bundle.manifest.files, "edge/meta.json": bundle.manifest.files["nvflare/meta.json"]}
    both = dataclasses.replace(bundle, manifest=dataclasses.replace(bundle.manifest, files=files))
    with pytest.raises(InputError, match="--target=edge or --target=nvflare"):
        choose_job(both, None)
    assert choose_job(both, "nvflare").target == "nvflare"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "edge"}, "has no edge job"),
        ({"target": "nvflar"}, "did you mean nvflare"),
        ({"storage_path": "x"}, "--storage_path would be ignored"),
        ({"build_artifact_only": True}, "give --nvflare or"),
    ],
)
def test_options_that_do_not_fit_are_refused(send, options, message):
    with pytest.raises(InputError, match=message):
        send(**options)


@pytest.mark.parametrize("text", [None, "", "[]", '{"admin": {}}'])
def test_a_folder_that_is_not_a_kit_is_refused(send, kit, text):
    (settings := kit / "startup/fed_admin.json").unlink()
    if text is not None:
        settings.write_text(text)
    with pytest.raises(InputError, match="not an admin's kit"):
        send(dry_run=True)
