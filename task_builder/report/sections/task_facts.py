"""The task, what it asks of a device, and the files that carry it out."""

from collections.abc import Mapping

from task_builder.bundle.manifest import FileHash
from task_builder.privacy.figures import exactly
from task_builder.privacy.history import UNKNOWN_ORIGIN, UNREAD_ORIGIN
from task_builder.proto.report_pb2 import TaskReport
from task_builder.proto.spec_pb2 import LearningAlgo, Optimizer, TaskConfig, TaskMode
from task_builder.report.render.blocks import (
    Facts,
    Folded,
    Notice,
    Paragraph,
    Section,
    Table,
    byte_size,
    counted,
    tensor_type,
)
from task_builder.report.sections.guarantee import mechanism_line
from task_builder.report.sections.model_noise import noise_line
from task_builder.report.statement.nouns import nouns_of
from task_builder.report.statement.verdict import unit_of
from task_builder.runtime.round.graphs import STATISTICS
from task_builder.targets import targets_named
from task_builder.targets.target import reported_targets

_MODES = {
    TaskMode.TRAINING_ONLY: "training",
    TaskMode.TRAINING_AND_EVAL: "training and evaluation",
    TaskMode.EVAL_ONLY: "evaluation only",
    TaskMode.STATISTICS: "statistics",
}
_HASH_DIGITS = 16


def outline(report: TaskReport) -> str:
    return f"{_MODES.get(report.task.mode, 'a task')}, for {', '.join(report.task.targets)}"


def is_silent(report: TaskReport) -> bool:
    """Whether no metric leaves any participant."""
    if report.privacy.HasField("metrics"):
        return False
    sent = [each.name for each in report.training_traffic.aggregations]
    sends_none = bool(sent) and not any(name.startswith(STATISTICS) for name in sent)
    return unit_of(report).within_a_site or (report.task.mode == TaskMode.TRAINING_ONLY and sends_none)


def task_facts(report: TaskReport, *, brief: bool = False) -> list[tuple[str, str]]:
    """What the report alone says of the task."""
    origin = report.privacy.initial_weights or UNKNOWN_ORIGIN
    is_unknown = origin in (UNKNOWN_ORIGIN, UNREAD_ORIGIN)
    unknown = ", of unknown origin" if brief and is_unknown else ""
    task, results = report.task, report.metric_results
    # A task that only evaluates may run fewer than the spec's.
    rounds = (
        f"{report.privacy.participation.rounds or task.rounds:,}, with a report goal of {task.report_goal:,}"
    )
    if task.max_aggregation_size > task.report_goal and any(
        each.over_selects for each in reported_targets(targets_named(task.targets))
    ):
        rounds += f" (up to {task.max_aggregation_size:,} with over-selection)"
    opening = [("Task", f"{task.population_name}: {outline(report)}"), ("Rounds", rounds)]
    if task.mode == TaskMode.STATISTICS:
        return [*opening, ("Mechanism", mechanism_line(report)), ("Noise", report.privacy.noise.explanation)]
    return [
        *opening,
        ("Algorithm", _algorithm(report)),
        ("Mechanism", mechanism_line(report)),
        ("Noise", noise_line(report)),
        ("Model", _model(report.model) + unknown if report.HasField("model") else ""),
        ("Initial weights", "" if brief and is_unknown else origin),
        (
            "Metrics",
            "none" if is_silent(report) else ", ".join(filter(None, ("loss", results.accepted_metrics))),
        ),
        ("Rejected metrics", results.rejected_metrics),
        *(("Shortened on ODP", f"{each.name} is {each.odp_name}") for each in results.shortened),
    ]


def _places(report: TaskReport) -> tuple[str, str]:
    """Of the client's optimizer, and of the server's."""
    senders = nouns_of(report).senders
    return f"{'on' if senders.startswith('devices') else 'at'} {senders}", "on the server"


def _algorithm(report: TaskReport) -> str:
    if not (applied := report.applied_algorithms).learning_algo:
        return ""
    places = zip((applied.client_optimizer, applied.server_optimizer), _places(report), strict=True)
    optimizers = " and ".join(f"{Optimizer.Enum.Name(which)} {place}" for which, place in places if which)
    return f"{LearningAlgo.Enum.Name(applied.learning_algo)}, with {optimizers}"


def _model(model: TaskReport.ModelSummary) -> str:
    fixed = f" and {model.non_trainable_parameters:,} others" if model.non_trainable_parameters else ""
    return f"{model.kind}, {counted(model.trainable_parameters, 'trainable parameter')}{fixed}"


def task(report: TaskReport, config: TaskConfig) -> Section:
    process, policies = config.federated_learning.learning_process, config.policies
    evaluation = config.federated_learning.evaluation
    rates = zip((process.client_learning_rate, process.server_learning_rate), _places(report), strict=True)
    trains = report.task.mode != TaskMode.EVAL_ONLY
    evaluates = report.task.mode in (TaskMode.TRAINING_AND_EVAL, TaskMode.EVAL_ONLY)
    separation = policies.min_separation_policy.minimum_separation
    least_examples = policies.data_availability_policy.min_example_count
    schedule = f"{evaluation.checkpoint_selector}, with a report goal of {evaluation.report_goal:,}"
    facts = Facts.known(
        *task_facts(report),
        *((f"Why not {each.name}", each.reason) for each in report.metric_results.rejections),
        ("Loss", report.model.loss),
        ("Learning rate", ", ".join(f"{exactly(rate)} {place}" for rate, place in rates if rate and trains)),
        ("Batch size", f"{policies.dataset_policy.batch_size:,}"),
        ("Minimum separation", counted(separation, "round") if separation else "none"),
        ("Minimum data", counted(least_examples, "example") if least_examples else ""),
        ("Evaluation", schedule if evaluates else ""),
    )
    return Section("The task", [facts])


def columns(report: TaskReport) -> Section:
    return Section(
        "Columns", [Facts([(each.name, each.use) for each in report.columns])] if report.columns else []
    )


def example_schema(report: TaskReport) -> Section:
    rows = [
        (
            each.name,
            "label"
            if each.is_label
            else "weight"
            if each.is_weight
            else "person"
            if each.is_person
            else "input",
            each.stored_as,
            tensor_type(each.dtype, each.shape),
        )
        for each in report.example_schema
    ]
    sender = nouns_of(report).sender
    text = f"A {sender} must hold tf.train.Examples with these features, each a flat list in row-major order."
    if report.columns:
        text = f"A {sender} holds raw columns. Its client makes these features of them."
    table = Table(("Feature", "Role", "Stored as", "Read as"), rows, code=(0, 2, 3))
    return Section("Example schema", [Paragraph(text), table] if rows else [])


def android(report: TaskReport) -> Section:
    needs = report.android
    facts = Facts.known(
        ("Oldest module", needs.min_client_version), ("TensorFlow ops", ", ".join(needs.tensorflow_ops))
    )
    missing = f"A stock phone cannot run this task. It lacks {', '.join(needs.unsupported_ops)}."
    text = "Beyond TensorFlow Lite's built-ins, a phone's federated compute module must have these ops."
    blocks = [Notice(missing)] if needs.unsupported_ops else []
    return Section("Android needs", [*blocks, Paragraph(text), facts] if facts.rows else [])


def artifacts(files: Mapping[str, FileHash]) -> Section:
    rows = [(name, byte_size(file.size), file.sha256[:_HASH_DIGITS]) for name, file in sorted(files.items())]
    text = (
        f"{counted(len(files), 'file')}, {byte_size(sum(file.size for file in files.values()))} in all. "
        "manifest.json has the whole hashes, and build_task inspect verifies them."
    )
    table = Table(("File", "Size", "SHA-256 starts"), rows, numeric=(1,), code=(0, 2))
    return Section("Artifacts", [Paragraph(text), Folded("Each file", [table])] if rows else [])
