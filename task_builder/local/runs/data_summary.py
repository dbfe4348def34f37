"""What a run says about its data before the first round."""

import contextlib
import statistics
from collections.abc import Iterator, Sequence

from task_builder.report.render.blocks import counted
from task_builder.runtime.data import Clients, DataError
from task_builder.runtime.data.clients import LabelTally
from task_builder.runtime.data.errors import listed, quoted
from task_builder.runtime.data.records import values_of
from task_builder.runtime.data_settings import DataSettings
from task_builder.runtime.schema import ExampleSchema

_MOST_NAMED = 10  # Clients, or classes.
_SAMPLED_CLIENTS, _SAMPLED_EXAMPLES = 100, 20_000


def summary(
    title: str, clients: Clients, schema: ExampleSchema, settings: DataSettings, *, pooled: bool
) -> Iterator[str]:
    """`pooled` data has clients only as a way to read it in parts."""
    found, total, label = clients.findings, len(clients.ids), schema.label
    if found.rows or found.labels.count:
        counts, labels = {name: clients.count(i) for i, name in enumerate(clients.ids)}, found.labels
    else:
        sample, labels = sampled_examples(clients, _SAMPLED_EXAMPLES), LabelTally()
        counts = {name: len(each) for name, each in sample.items()}
        for each in sample.values() if label else ():
            labels.add(values_of(each, schema.labels[0]))
    examples = counted(sum(counts.values()), "example")
    if pooled:
        yield f"{title}: {examples}, with no clients."
    elif len(counts) < total:
        yield f"{title}: {counted(total, 'client')}. A sample of {len(counts):,} has {examples}: {_sizes(counts)}."
    else:
        column = f" by {quoted(found.client)}" if found.client else ""
        yield f"{title}: {counted(total, 'client')}{column}, with {examples}: {_sizes(counts)}."
    if found.inputs:
        ignored = listed([name or "(unnamed)" for name in found.ignored])
        order = ", from left to right" if found.by_position and len(found.inputs) > 1 else ""
        roles = f" Label: {listed(found.label)}." if found.label else ""
        roles += f" Weight: {quoted(found.weight)}." if found.weight else ""
        roles += f" Person: {quoted(found.person)}." if found.person else ""
        yield f"  Inputs{order}: {listed(found.inputs)}.{roles} Ignored: {ignored}."
    for what, by_column in (
        ("Missing values filled" if label else "Missing values", found.filled),
        ("Numbers clamped", found.clamped),
        ("Values that are none of the categories", found.unlisted),
    ):
        if by_column:
            some = ", ".join(f"{n:,} in {quoted(name)}" for name, n in by_column.most_common(_MOST_NAMED))
            yield f"  {what}: {some}{', …' * (len(by_column) > _MOST_NAMED)}."
    if label and labels.count:
        which = f" of {quoted(label.name)}" if schema.more_labels else ""
        yield f"  Labels{which}: {_balance(labels, settings.of_label(label.name).class_names)}."


def share_below(clients: Clients, examples: int) -> float:
    """Of the clients, or of a sample of many."""
    counts = []
    for index in sampled_clients(clients):
        with contextlib.suppress(DataError):
            counts.append(clients.count(index))
    return statistics.fmean(count < examples for count in counts) if counts else 0.0


def sampled_clients(clients: Clients) -> range:
    """A stored study is named after the examples of these, so they must stay the same."""
    total = len(clients.ids)
    return range(0, total, -(-total // _SAMPLED_CLIENTS))


def sampled_examples(clients: Clients, enough: int) -> dict[str, list[bytes]]:
    """By client. A folder of TFRecord files may be too large to read before the first round."""
    sample = {}
    for index in sampled_clients(clients):
        with contextlib.suppress(DataError):  # A bad client stops only a round that it joins.
            sample[clients.ids[index]] = clients.examples(index)
        if sum(map(len, sample.values())) >= enough:
            break
    return sample


def _sizes(counts: dict[str, int]) -> str:
    if len(counts) <= _MOST_NAMED:
        return ", ".join(f"{quoted(name)} has {count:,}" for name, count in counts.items())
    sizes = counts.values()
    if min(sizes) == max(sizes):
        return f"{min(sizes):,} each"
    return f"from {min(sizes):,} to {max(sizes):,} each, with a median of {statistics.median_low(sizes):,}"


def _balance(labels: LabelTally, classes: Sequence[str]) -> str:
    if labels.classes is None:
        if labels.lowest > labels.highest:
            return "many different texts"
        return f"from {labels.lowest:.6g} to {labels.highest:.6g}, with a mean of {labels.total / labels.count:.6g}"

    def name(value: float | bytes) -> str:
        if isinstance(value, bytes):
            return quoted(value.decode(errors="backslashreplace"))
        return quoted(classes[int(value)]) if 0 <= value < len(classes) else str(int(value))

    counts = {**dict.fromkeys(range(len(classes)), 0), **labels.classes}
    shown = sorted(counts, key=counts.__getitem__, reverse=True)[:_MOST_NAMED]
    rest = f", and {len(counts) - len(shown):,} rarer ones" if len(counts) > len(shown) else ""
    return (
        ", ".join(f"{counts[value] / labels.count:.1%} are {name(value)}" for value in sorted(shown)) + rest
    )
