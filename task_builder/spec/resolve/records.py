"""Resolves `unit: RECORD` and `unit: PERSON`, and refuses whatever would void their guarantee."""

import dataclasses
import re

from task_builder.privacy.plan import RecordSteps, Unit
from task_builder.proto import spec_pb2
from task_builder.spec.resolve.section import Section
from task_builder.support.diagnostics import quoted

DEFAULT_MOST_ROWS = 10
SIZE_FIELDS = {Unit.RECORD: "records_per_site", Unit.PERSON: "persons_per_site"}
_PERSON_FIELDS = ["persons_per_site", "max_examples_per_person", "sites_per_person"]
FIELDS = ("unit", "records_per_site", "sites", *_PERSON_FIELDS)
_PROCESS = "federated_learning.learning_process"


def stated_unit(root: Section) -> Unit:
    stated = root["differential_privacy"].message.unit
    return next(
        (unit for unit in Unit if spec_pb2.PrivacyUnit.Enum.Value(unit.name) == stated), Unit.PARTICIPANT
    )


def site_name(client: str) -> str:
    """A table's name for a site, in the characters that NVFlare allows."""
    return re.sub(r"[^A-Za-z0-9_-]+", "-", client)


def _stated(root: Section) -> str:
    return f"unit: {stated_unit(root).name}"


def require_noised_metrics(root: Section) -> None:
    """Call this before the training is resolved. A spec that asks for no metric sends none."""
    privacy, mode = root["differential_privacy"], root.message.mode
    if mode == spec_pb2.TaskMode.EVAL_ONLY:
        message = f"is EVAL_ONLY, which protects whole participants and cannot have {_stated(root)}"
        root.error("mode", message, "evaluate in the training task, with mode: TRAINING_AND_EVAL")
    if privacy.has("exact_metrics"):
        message = (
            f"is true, and exact metrics would give {stated_unit(root).plural} away despite {_stated(root)}"
        )
        privacy.error("exact_metrics", message, "remove it, and each site noises its metrics")
    is_asked = privacy.has("metrics_share") or root[_PROCESS].has("metrics")
    if mode == spec_pb2.TaskMode.TRAINING_ONLY and not is_asked and privacy.is_sound("metrics_share"):
        privacy.message.release_only_noised_values = True


def refuse_minimum_count(root: Section) -> None:
    if (availability := root["policies.data_availability_policy"]).has("min_example_count"):
        message = f"cannot be used with {_stated(root)}: whether a site takes part would depend on its data"
        availability.error("min_example_count", message, "remove it")


def ignore_other_units(root: Section) -> None:
    privacy, unit = root["differential_privacy"], stated_unit(root)
    if not privacy.is_sound("unit"):
        return
    if not unit.within_a_site:
        help = "remove it, or set unit: RECORD"
        privacy.ignore(["records_per_site", "sites"], "a whole participant is protected", help)
    if unit is Unit.PERSON:
        privacy.ignore(["records_per_site"], "each person is protected", "give persons_per_site in its place")
        return
    reason = f"each {unit.value} is protected, and not each person"
    # To train on with a weaker unit than its author meant would be a leak.
    if unit is Unit.RECORD and root["data"].has("person_column"):
        root["data"].error(
            "person_column", f"is set, but {reason}", "set unit: PERSON, or move it to ignore_columns"
        )
    privacy.ignore(_PERSON_FIELDS, reason, "remove it, or set unit: PERSON")


def resolve_sizes(root: Section, needed_by: str) -> RecordSteps:
    """As one step that draws everyone. With no `needed_by` there need be no size, and it is then 0."""
    privacy, unit = root["differential_privacy"], stated_unit(root)
    field, sizes = SIZE_FIELDS[unit], {}
    public = "a public figure, and not one taken from the data"
    for site in privacy.items("sites"):
        name = site.require("name", "give the site's name in NVFlare")
        if name in sizes:
            site.error("name", f"is {quoted(name)} a second time", "list each site once")
        elif name != site_name(name) or name == "server":
            help = "use ASCII letters, digits, - and _, and not server. A table's other characters count as -"
            site.error("name", f"is {quoted(name)}, which NVFlare takes for no site", help)
        sizes[name] = site.require("size", f"give about how many {unit.plural} it has: {public}")
    if sizes and privacy.has(field):
        privacy.error(field, "is set, and so are sites", "remove one of them")
    elif needed_by and not sizes:
        privacy.require(
            field, f"give about how many {unit.plural} a site has: {public}; or list the sites", needed_by
        )
    for cohort in (root[_PROCESS]["runtime_config"], root["federated_learning.evaluation"]):
        if 0 < len(sizes) < cohort.message.report_goal:
            message = f"is {cohort.message.report_goal}, but only {len(sizes)} sites are listed"
            cohort.error("report_goal", message, "no round could finish: lower it, or list them all")
    most_rows = 1
    if unit is Unit.PERSON:
        root["data"].require(
            "person_column", "name the column that says which person a row is of", _stated(root)
        )
        help = "give the most sites that may hold rows of one person: ε is for a person at that many"
        privacy.require("sites_per_person", help, _stated(root))
        most_rows = privacy.get("max_examples_per_person", DEFAULT_MOST_ROWS)
    largest = max(sizes.values(), default=getattr(privacy.message, field))
    return RecordSteps(largest, largest, 1, most_rows, tuple(sizes.items()))


def size_in_words(root: Section) -> str:
    return (
        "the largest site's size"
        if root["differential_privacy"].has("sites")
        else SIZE_FIELDS[stated_unit(root)]
    )


def resolve_steps(root: Section, kind: str) -> RecordSteps | None:
    """None if a whole participant is protected. `kind` is the mechanism's name."""
    privacy, process, dataset = root["differential_privacy"], root[_PROCESS], root["policies.dataset_policy"]
    ignore_other_units(root)
    if not (unit := stated_unit(root)).within_a_site:
        return None
    if kind != "FIXED_GAUSSIAN":
        message = (
            f"is {kind}, but with {_stated(root)} each step gets independent noise and a fixed clip norm"
        )
        privacy.error("type", message, "remove it, or use FIXED_GAUSSIAN")
    if privacy.message.sampling == spec_pb2.Sampling.NONE:
        privacy.warn(
            "sampling",
            f"is ignored: with {_stated(root)}, sites always sample their {unit.plural}",
            "remove it",
        )
    privacy.message.ClearField("sampling")
    refuse_minimum_count(root)
    if process.message.type == spec_pb2.LearningAlgo.FED_SGD:
        help = "use FED_AVG; with max_training_batches_per_client: 1 it takes one step in a round"
        process.error("type", f"is FED_SGD, but with {_stated(root)} a site takes steps of its own", help)
    if process.message.client_epochs > 1:
        message = f"is {process.message.client_epochs}, but with {_stated(root)} a site makes no passes"
        process.error("client_epochs", message, "remove it, and raise max_training_batches_per_client")

    sizes = resolve_sizes(root, _stated(root))
    batch_size = dataset.require(
        "batch_size", f"give the number of {unit.plural} in an average step", _stated(root)
    )
    steps = dataset.require("max_training_batches_per_client", "give the steps in a round", _stated(root))
    if steps < 0:
        message = f"is -1, but with {_stated(root)} the number of steps must not depend on the data"
        dataset.error("max_training_batches_per_client", message, "give the steps in a round")
    if 0 < sizes.records_per_site < batch_size:
        message = f"is {batch_size:,}, but {size_in_words(root)} is only {sizes.records_per_site:,}"
        dataset.error(
            "batch_size", message, f"lower it; when the two are equal, every step takes every {unit.value}"
        )
    if root["data"].has("weight_column"):
        message = (
            f"has no effect on a {unit.value} whose gradient is clipped, since weights have no public bound"
        )
        root["data"].warn(
            "weight_column", message, "use model.class_weights if you can, or a clip_norm that seldom binds"
        )
    return dataclasses.replace(sizes, batch_size=batch_size, steps=steps)
