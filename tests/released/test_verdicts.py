"""A stored bundle is judged by today's rules, and its files stay as they are."""

import dataclasses
import json

import pytest

import task_builder
from task_builder import InputError, UploadOptions, cli
from task_builder.api.spending import objections
from task_builder.bundle.reading import read_plan
from task_builder.models.privacy_record import IN_ZIP, attach_record
from task_builder.report.statement.restating import current_report
from task_builder.report.statement.verdict import judge
from tests import builds


@pytest.mark.parametrize(
    ("name", "stored", "fields"),
    [
        ("smallest", "CONDITIONAL", ["sampling", "exact_metrics"]),
        ("blt_odp", "GUARANTEED", ["minimum_separation"]),
        ("exact", "GUARANTEED", ["exact_metrics", "targets", "targets"]),
        ("records", "GUARANTEED", []),
    ],
)
def test_inspect_gives_the_conditions_that_it_has(second_release, capfd, name, stored, fields):
    assert (
        json.loads((second_release / f"bundles/{name}/report.json").read_text())["privacy"]["verdict"]
        == stored
    )
    assert cli.run(["inspect", f"bundles/{name}", "--format=json"]) == 0
    shown = json.loads(capfd.readouterr().out)["privacy"]
    assert [each["field"].rpartition(".")[2] for each in shown["conditions"]] == fields
    assert shown["verdict"] == ("CONDITIONAL" if fields else "GUARANTEED")


@pytest.mark.parametrize(
    ("name", "target", "flags"),
    [
        ("smallest", "odp", ["allow_no_guarantee", "allow_over_budget"]),
        ("blt_odp", "odp", ["allow_over_budget"]),
        ("exact", "edge", ["allow_no_guarantee"]),
        ("assumed", "nvflare", ["allow_no_guarantee", "allow_over_budget"]),
        ("eval_only", "odp", ["allow_no_guarantee"]),
        ("records", "nvflare", []),
    ],
)
def test_upload_judges_what_holds_on_the_server(second_release, name, target, flags):
    assert [each.flag for each in objections(task_builder.load_bundle(f"bundles/{name}"), target)] == flags


def test_a_job_that_replaces_dropouts_is_uploaded_only_with_its_flag(second_release, monkeypatch):
    bundle = task_builder.load_bundle("bundles/exact")
    plan = read_plan(bundle)
    silent = dataclasses.replace(plan, request=dataclasses.replace(plan.request, exact_metrics=False))
    monkeypatch.setattr("task_builder.api.spending.read_plan", lambda _: silent)
    bundle.report.privacy.tasks[-1].releases_exact_values = False
    (found,) = objections(bundle, "edge")
    assert found.flag == "allow_no_guarantee" and "replaces a device that sends nothing" in found.message


def test_a_bundle_of_format_1_is_uploaded_only_with_its_flag(released):
    settings = {"task_management_server": "http://127.0.0.1:9", "dry_run": True, "allow_over_budget": True}
    with pytest.raises(InputError, match=r"noise has a weakness(?s:.*)--allow_no_guarantee"):
        task_builder.upload("bundles/blt", UploadOptions(**settings))


@pytest.mark.parametrize("entry", ["bundles/blt_odp", "bundles/blt_odp/report.json"])
def test_a_total_inherits_the_condition_that_its_report_left_out(second_release, entry):
    budget = "policies { model_release_policy { dp_total_epsilon: 20 } }"
    spec = builds.make_spec(
        privacy=f'noise_multiplier: 0 metrics_share: 0.1 earlier_tasks: "{entry}"', more=budget
    )
    privacy = task_builder.check(spec).privacy
    assert (
        privacy.verdict == privacy.CONDITIONAL and privacy.unconditional_total_epsilon > privacy.total_epsilon
    )


def test_a_record_that_does_not_show_its_targets_is_a_condition_until_its_bundle_is_listed(second_release):
    model = second_release / "old.keras"
    builds.linear_model().save(model)
    attach_record(model, task_builder.load_bundle("bundles/blt_odp").report.privacy.tasks, IN_ZIP)
    budget = "policies { model_release_policy { dp_total_epsilon: 20 } }"
    spec = builds.make_spec(privacy="noise_multiplier: 0 metrics_share: 0.1", more=budget)
    (alone,) = task_builder.check(spec, model=model).privacy.conditions
    assert alone.unbounded and "lists its bundle" in alone.description
    spec.differential_privacy.earlier_tasks.append("bundles/blt_odp")
    privacy = task_builder.check(spec, model=model).privacy
    assert len(privacy.tasks) == 2 and [each.unbounded for each in privacy.conditions] == [False]


def test_what_an_earlier_release_left_uncovered_is_no_pass(second_release):
    bundle = task_builder.load_bundle("bundles/records")
    bundle.report.privacy.tasks[-1].releases_exact_values = True  # As for a model that adapt() had filled.
    assert "does not cover what adapt() left" in judge(current_report(bundle)).headline


def test_the_weak_noise_of_format_1_heads_its_verdict(released):
    assert (
        "the noise has a weakness" in judge(current_report(task_builder.load_bundle("bundles/blt"))).headline
    )


def test_a_resolved_spec_that_now_overspends_is_told_the_step_and_that_step_works(second_release):
    path = second_release / "old.textproto"
    lines = (second_release / "bundles/smallest/spec.textproto").read_text().splitlines()
    path.write_text("\n".join(lines))
    with pytest.raises(InputError, match=r"noise_multiplier gives ε(?s:.*)help: remove it"):
        task_builder.check(path)
    path.write_text("\n".join(line for line in lines if "noise_multiplier" not in line))
    privacy = task_builder.check(path).privacy
    assert privacy.verdict == privacy.GUARANTEED
