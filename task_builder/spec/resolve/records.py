"""Resolves `unit: RECORD`, and refuses whatever would void its guarantee."""

from task_builder.privacy.plan import RecordSteps, Unit
from task_builder.proto import spec_pb2
from task_builder.spec.resolve.section import Section

_RECORD = "unit: RECORD"
_PROCESS = "federated_learning.learning_process"


def stated_unit(root: Section) -> Unit:
    stated = root["differential_privacy"].message.unit
    return next(
        (unit for unit in Unit if spec_pb2.PrivacyUnit.Enum.Value(unit.name) == stated), Unit.PARTICIPANT
    )


def require_noised_metrics(root: Section) -> None:
    """Call this before the training is resolved. A spec that asks for no metric sends none."""
    privacy, mode = root["differential_privacy"], root.message.mode
    if mode == spec_pb2.TaskMode.EVAL_ONLY:
        message = f"is EVAL_ONLY, which protects whole participants and cannot have {_RECORD}"
        root.error("mode", message, "evaluate in the training task, with mode: TRAINING_AND_EVAL")
    if privacy.has("exact_metrics"):
        message = f"is true, and exact metrics would give records away despite {_RECORD}"
        privacy.error("exact_metrics", message, "remove it, and each site noises its metrics")
    is_asked = privacy.has("metrics_share") or root[_PROCESS].has("metrics")
    if mode == spec_pb2.TaskMode.TRAINING_ONLY and not is_asked and privacy.is_sound("metrics_share"):
        privacy.message.release_only_noised_values = True


def refuse_minimum_count(root: Section) -> None:
    if (availability := root["policies.data_availability_policy"]).has("min_example_count"):
        message = (
            f"cannot be used with {_RECORD}: whether a site takes part would show whether one record is there"
        )
        availability.error("min_example_count", message, "remove it")


def resolve_steps(root: Section, kind: str) -> RecordSteps | None:
    """None without `unit: RECORD`. `kind` is the mechanism's name."""
    privacy, process, dataset = root["differential_privacy"], root[_PROCESS], root["policies.dataset_policy"]
    if not stated_unit(root).within_a_site:
        if privacy.is_sound("unit"):
            privacy.ignore(
                ["records_per_site"], "a whole participant is protected", f"remove it, or set {_RECORD}"
            )
        return None
    if kind != "FIXED_GAUSSIAN":
        message = f"is {kind}, but with {_RECORD} each step gets independent noise and a fixed clip norm"
        privacy.error("type", message, "remove it, or use FIXED_GAUSSIAN")
    if privacy.message.sampling == spec_pb2.Sampling.NONE:
        privacy.warn(
            "sampling", f"is ignored: with {_RECORD}, sites always sample their records", "remove it"
        )
    privacy.message.ClearField("sampling")
    refuse_minimum_count(root)
    if process.message.type == spec_pb2.LearningAlgo.FED_SGD:
        help = "use FED_AVG; with max_training_batches_per_client: 1 it takes one step in a round"
        process.error("type", f"is FED_SGD, but with {_RECORD} a site takes steps of its own", help)
    if process.message.client_epochs > 1:
        message = (
            f"is {process.message.client_epochs}, but with {_RECORD} a site draws batches and makes no passes"
        )
        process.error("client_epochs", message, "remove it, and raise max_training_batches_per_client")

    public = "a public figure, and not one taken from the data"
    records = privacy.require(
        "records_per_site", f"give about how many records a site has: {public}", _RECORD
    )
    batch_size = dataset.require("batch_size", "give the number of records in an average step", _RECORD)
    steps = dataset.require("max_training_batches_per_client", "give the steps in a round", _RECORD)
    if steps < 0:
        message = f"is -1, but with {_RECORD} the number of steps must not depend on the data"
        dataset.error("max_training_batches_per_client", message, "give the steps in a round")
    if 0 < records < batch_size:
        message = f"is {batch_size:,}, but records_per_site is only {records:,}"
        dataset.error(
            "batch_size", message, "lower it; when the two are equal, every step takes every record"
        )
    return RecordSteps(records, batch_size, steps)
