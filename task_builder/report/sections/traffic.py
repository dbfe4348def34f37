"""The audit's table: what travels each way in a round."""

from collections.abc import Sequence

from task_builder.proto.report_pb2 import TaskReport
from task_builder.proto.spec_pb2 import TaskMode
from task_builder.report.render.blocks import (
    Block,
    Folded,
    Heading,
    Paragraph,
    Section,
    Table,
    byte_size,
    counted,
    tensor_type,
)
from task_builder.report.statement.nouns import nouns_of
from task_builder.report.statement.verdict import unit_of

_Value = TaskReport.Transfer | TaskReport.Aggregation
_MOST_LISTED = 4  # More numbered tensors than this, such as a model's weights, share a row.
_PROTECTION = {
    (True, True): "clipped, noised",
    (True, False): "clipped, no noise",
    (False, True): "noised, not clipped",
    (False, False): "none",
}


def totals(report: TaskReport) -> list[tuple[str, str]]:
    sender = nouns_of(report).sender
    return [
        (
            f"{phase} traffic",
            f"{byte_size(each.bytes_down)} down, {byte_size(each.bytes_up)} up, per {sender} and round",
        )
        for phase, each in _phases(report)
    ] + [
        (
            f"LiteRT {'statistics' if report.task.mode == TaskMode.STATISTICS else each.phase}",
            f"{byte_size(each.bytes_once)} once, then {byte_size(each.bytes_down)} down "
            f"and {byte_size(each.bytes_up)} up in a round",
        )
        for each in report.device_programs
    ]


def traffic(report: TaskReport) -> Section:
    blocks, sender = list[Block](), nouns_of(report).sender
    for phase, each in _phases(report):
        blocks += _direction(
            f"{phase}: {byte_size(each.bytes_down)} to each {sender}",
            [t for t in each.broadcasts if not t.sent_once],
        )
        if once := [value for value in each.broadcasts if value.sent_once]:
            blocks += _direction(
                f"{phase}: {byte_size(sum(value.bytes for value in once))} once, in the program", once
            )
        blocks += _direction(f"{phase}: {byte_size(each.bytes_up)} from each {sender}", each.aggregations)
    text = (
        "Every value in one round, as the audit found it in the compiled computation. Sizes leave out the plan, "
        "framing and compression. "
    )
    if unit_of(report).within_a_site:
        text += f"A site clips each {unit_of(report).value} and adds the noise in each step, before it sends anything. "
        text += "The value named devices counts the sites."
    else:
        text += "Noise is added to a sum on the server."
    if report.privacy.keyholder_key:
        text += " Every upload is then masked, and the keyholder adds noise to each sum too."
    if report.task.mode == TaskMode.STATISTICS and "nvflare" in report.task.targets:
        text += " A site is also sent the noised sums and the words of the rounds so far."
    return Section("What travels", [Paragraph(text), *blocks] if blocks else [])


def _phases(report: TaskReport) -> list[tuple[str, TaskReport.Traffic]]:
    first = "Statistics" if report.task.mode == TaskMode.STATISTICS else "Training"
    phases = ((first, report.training_traffic), ("Evaluation", report.evaluation_traffic))
    return [(phase, each) for phase, each in phases if each.ListFields()]


def _direction(title: str, values: Sequence[_Value]) -> list[Block]:
    if not values:
        return [Heading(title)]
    groups = _grouped(values)
    blocks = [Heading(title), _table(groups)]
    if len(groups) < len(values):
        blocks.append(Folded(f"All {len(values):,} values", [_table([[value] for value in values])]))
    return blocks


def _grouped(values: Sequence[_Value]) -> list[list[_Value]]:
    """Tensors share a row only if the audit says the same of each, so that no row hides an exception."""
    families: dict[tuple[str, ...], list[_Value]] = {}
    for value in values:
        parent, _, last = value.name.rpartition("/")
        key = (f"{parent}/*" if last.isdigit() else value.name, *_findings(value))
        families.setdefault(key, []).append(value)
    return [
        group
        for family in families.values()
        for group in ([family] if len(family) > _MOST_LISTED else [[value] for value in family])
    ]


def _findings(value: _Value) -> tuple[str, ...]:
    if not isinstance(value, TaskReport.Aggregation):
        return ()
    return value.method, _PROTECTION[value.clipped, value.noised], ", ".join(value.reaches) or "nothing"


def _table(groups: Sequence[Sequence[_Value]]) -> Table:
    rows = [_row(group) for group in groups]
    header = ("Value", "Type", "Size", "Method", "Protection", "Reaches")[: len(rows[0])]
    unprotected = [
        index
        for index, (value, *_) in enumerate(groups)
        if isinstance(value, TaskReport.Aggregation) and not (value.clipped and value.noised)
    ]
    return Table(header, rows, numeric=(2,), code=(0, 1), flagged=unprotected)


def _row(group: Sequence[_Value]) -> tuple[str, ...]:
    first = group[0]
    name = first.name.removeprefix("broadcast/").removeprefix("upload/")
    kind = tensor_type(first.dtype, first.shape)
    if len(group) > 1:
        name, kind = f"{name.rpartition('/')[0]}/*", counted(len(group), "tensor")
    return name, kind, byte_size(sum(value.bytes for value in group)), *_findings(first)
