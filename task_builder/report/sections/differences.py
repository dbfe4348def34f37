"""What differs between two bundles. Seeds are fresh in every build, so artifacts are not compared by hash."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping, MutableSequence

from google.protobuf.message import Message

from task_builder.bundle import layout
from task_builder.bundle.reading import Bundle
from task_builder.privacy.figures import at_most, exactly
from task_builder.privacy.mechanisms import FITTED_FIELDS
from task_builder.proto.report_pb2 import TaskReport
from task_builder.proto.spec_pb2 import TaskConfig
from task_builder.report.render.blocks import Block, Facts, Heading, Paragraph, Section, tensor_type
from task_builder.report.statement.verdict import judge
from task_builder.spec.text.reading import read_spec
from task_builder.support.diagnostics import InputError

Value = str | int | float | bool | None

_TITLES = {"spec": "Spec", "model": "Model", "privacy": "Privacy", "cost": "Cost", "build": "Build"}
_UPPER_BOUNDS = (
    "epsilon",
    "total_epsilon",
    "epsilon_without_sampling",
    "unconditional_epsilon",
    "unconditional_total_epsilon",
    "delta",
    "unconditional_delta",
    "rho",
    "sensitivity_squared",
    "max_loss",
)
_CONDITIONS = ("assumptions", "enforced", "not_covered")
# These follow from other fields, or describe mechanisms that the task does not use.
_DERIVED = (
    "summary",
    "tasks",
    "epsilon_by_round",
    "comparison",
    "noise.explanation",
    "mechanism.description",
    *(f"mechanism.{name}" for name in FITTED_FIELDS),
)


@dataclasses.dataclass(frozen=True)
class Difference:
    topic: str
    name: str
    first: Value  # None where a bundle has no such value.
    second: Value


def find_differences(first: Bundle, second: Bundle) -> list[Difference]:
    one, other = first.report, second.report
    return [
        *_changes("spec", _spec(first), _spec(second)),
        *_model_files(first, second),
        *_changes("model", _model(one), _model(other)),
        *_changes("privacy", _privacy(one), _privacy(other)),
        *_conditions(one, other),
        *_changes("cost", _cost(one), _cost(other)),
        *_changes("build", _build(first), _build(second)),
    ]


def _changes(topic: str, first: Mapping[str, Value], second: Mapping[str, Value]) -> Iterator[Difference]:
    for name in {**first, **second}:
        if first.get(name) != second.get(name):
            yield Difference(topic, name, first.get(name), second.get(name))


def _fields(message: Message, prefix: str = "") -> dict[str, Value]:
    """Each value that is set, by its path."""
    found: dict[str, Value] = {}
    for field, value in message.ListFields():
        repeated = isinstance(value, MutableSequence)
        for index, item in enumerate(value if repeated else [value]):
            path = f"{prefix}{field.name}[{index}]" if repeated else prefix + field.name
            if field.message_type:
                found |= _fields(item, f"{path}.")
            else:
                found[path] = field.enum_type.values_by_number[item].name if field.enum_type else item
    return found


def _spec(bundle: Bundle) -> dict[str, Value]:
    spec = read_spec(bundle.path / layout.SPEC)
    if spec.problems:  # A field that cannot be read could be the one that differs.
        raise InputError(*spec.problems)
    return spec_fields(spec.config)


def spec_fields(resolved: TaskConfig) -> dict[str, Value]:
    """Those that are worth comparing, by their paths."""
    config = copy.deepcopy(resolved)
    for fitted in FITTED_FIELDS:  # Their effect shows in the privacy figures.
        config.differential_privacy.ClearField(fitted)
    config.model.ClearField("path")  # The models are compared, not where they lay.
    return _fields(config)


def _model_files(first: Bundle, second: Bundle) -> Iterator[Difference]:
    """Saving a model again changes its file but not its copy in a bundle, so both must differ."""
    if first.manifest.input_hashes.get("model") == second.manifest.input_hashes.get("model"):
        return
    hashes = (
        {
            name: file.sha256
            for name, file in each.manifest.files.items()
            if name.startswith(f"{layout.MODEL}/")
        }
        for each in (first, second)
    )
    yield from _changes("model", *hashes)


def _model(report: TaskReport) -> dict[str, Value]:
    features = {
        f"feature {each.name}": tensor_type(each.dtype, each.shape) + (", the label" if each.is_label else "")
        for each in report.example_schema
    }
    return _fields(report.model) | features


def _privacy(report: TaskReport) -> dict[str, Value]:
    fields = _fields(report.privacy)
    if earlier := report.privacy.tasks[:-1]:
        fields["earlier_tasks"] = ", ".join(f"{task.name} ({task.id[:8]})" for task in earlier)
    else:  # These say nothing new, and a bundle of an earlier release lacks them.
        fields |= {"total_epsilon": None, "initial_weights": None}
    return {path: value for path, value in fields.items() if path.split("[")[0] not in _DERIVED + _CONDITIONS}


def _conditions(first: TaskReport, second: TaskReport) -> Iterator[Difference]:
    for name in _CONDITIONS:
        one, other = getattr(first.privacy, name), getattr(second.privacy, name)
        yield from (Difference("privacy", name, text, None) for text in one if text not in other)
        yield from (Difference("privacy", name, None, text) for text in other if text not in one)


def _cost(report: TaskReport) -> dict[str, Value]:
    costs: dict[str, Value] = {"rounds": report.task.rounds}
    costs["max_aggregation_size"] = report.task.max_aggregation_size
    for phase, traffic in (("training", report.training_traffic), ("evaluation", report.evaluation_traffic)):
        costs[f"{phase}_traffic.bytes_down"] = traffic.bytes_down or None
        costs[f"{phase}_traffic.bytes_up"] = traffic.bytes_up or None
    return costs | {
        "android.min_client_version": report.android.min_client_version or None,
        "android.tensorflow_ops": ", ".join(report.android.tensorflow_ops) or None,
        "android.unsupported_ops": ", ".join(report.android.unsupported_ops) or None,
    }


def _build(bundle: Bundle) -> dict[str, Value]:
    return {
        "targets": ", ".join(bundle.report.task.targets),
        "rejected_metrics": bundle.report.metric_results.rejected_metrics or None,
        **bundle.manifest.tool_versions,
    }


def difference_sections(first: Bundle, second: Bundle, differences: list[Difference]) -> list[Section]:
    bundles = Facts(
        [
            (label, f"{each.path}: {judge(each.report).headline}")
            for label, each in (("-", first), ("+", second))
        ]
    )
    sections = [Section("Both bundles are intact", [bundles])]
    if not differences:
        text = "They have the same spec, model, privacy and cost. Seeds, fresh in each build, do not count."
        return [*sections, Section("No differences", [Paragraph(text)])]
    for topic, title in _TITLES.items():
        found = [each for each in differences if each.topic == topic]
        sections.append(Section(title, _blocks(found) or [Paragraph("The same.")]))
    return sections


def _blocks(differences: list[Difference]) -> list[Block]:
    """A spec's paths are long, so its fields go under the name of their block."""
    groups: dict[str, list[tuple[str, str]]] = {"": []}
    for each in differences:
        parent, _, name = each.name.rpartition(".") if each.topic == "spec" else ("", "", each.name)
        if name in _CONDITIONS:
            row = ("+", str(each.second)) if each.first is None else ("-", str(each.first))
            groups.setdefault(name, []).append(row)
        else:
            groups.setdefault(parent, []).append((f"  {name}" if parent else name, _change(each)))
    blocks: list[Block] = []
    for parent, rows in groups.items():
        if rows:
            blocks += [Heading(f"{parent}:"), Facts(rows)] if parent else [Facts(rows)]
    return blocks


def _change(difference: Difference) -> str:
    values = (difference.first, difference.second)
    if difference.name.startswith(f"{layout.MODEL}/"):
        return "differs"
    texts = [_text(value, difference, rounded=True) for value in values]
    if texts[0] == texts[1]:
        texts = [_text(value, difference, rounded=False) for value in values]
    return " → ".join(texts)


def _text(value: Value, difference: Difference, *, rounded: bool) -> str:
    if value is None:
        return "(none)"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int):
        return f"{value:,}"
    if not isinstance(value, float):
        return str(value)
    if not rounded or difference.topic == "spec":
        return exactly(value)
    is_bound = difference.name in _UPPER_BOUNDS or difference.name.startswith("noise.largest")
    return at_most(value) if is_bound else f"{value:g}"
