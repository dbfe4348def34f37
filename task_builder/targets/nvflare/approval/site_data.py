"""What a job will make of a site's file. All of it quotes the data, so it stays on the site's machine."""

import collections
import dataclasses
import pathlib
import re
from collections.abc import Iterator, Mapping, Sequence

from task_builder.runtime.data import DataError, read_examples
from task_builder.runtime.data.clients import LabelTally
from task_builder.runtime.data.errors import LeftOut, listed, quoted
from task_builder.runtime.data.records import values_of
from task_builder.runtime.data_settings import folded, locate
from task_builder.runtime.round.graphs import TRAINING
from task_builder.runtime.schema import Feature
from task_builder.support.diagnostics import InputError, first_few, printable
from task_builder.targets.nvflare.approval.site_job import SiteJob

_PLACEHOLDER = re.compile(
    r"unknown|unk|missing|anon(ymous)?|not ?(known|given|recorded|available)|no ?id|n\.a\.?|nil|tbd|test"
    r"|-1|00+|9{4,}|xx+|[-?.*_]+|#[a-z/0]+[!?]"
)
_SIZE_TOLERANCE = 0.1
_MOST_CLASSES = 20


@dataclasses.dataclass(frozen=True)
class People:
    count: int
    by_rows: Mapping[int, int]  # How many people have so many rows.
    most_rows: int  # The task's max_examples_per_person.
    above_most_rows: int
    rows_without: int
    similar_ids: tuple[tuple[str, ...], ...]  # Each is read as several people.
    placeholder_ids: Mapping[str, int]  # Each is read as one person, with so many rows.


@dataclasses.dataclass(frozen=True)
class DataReview:
    path: str
    phases: tuple[str, ...]
    rows: int  # Those that can be read.
    rows_left_out: int
    stated_size: int | None  # In the unit of privacy. It is that of the training data.
    labels: Mapping[str, int]  # Rows by class, if the labels are a few classes.
    people: People | None
    cells: tuple[str, ...]  # Every one that cannot be used or is out of range, with its place.
    warnings: tuple[str, ...]


def review_data(
    job: SiteJob, site: str, path: pathlib.Path, phases: Sequence[str], encoding: str | None
) -> DataReview:
    schema, steps = job.rounds[phases[0]].schema, job.rounds[phases[0]].steps
    left_out = LeftOut(cells=[])
    warnings: list[str] = []
    try:
        examples = read_examples(
            path,
            schema,
            settings=job.data,
            encoding=encoding,
            warn=warnings.append,
            at_site=True,
            left_out=left_out,
        )
    except DataError as problem:
        raise InputError.of(str(problem)) from None
    stated = people = None
    if steps and schema.person:
        people = _people(examples, schema.person, steps.most_rows)
        warnings += _about_people(people)
    if steps and TRAINING in phases:
        stated = steps.sizes.get(site) or (steps.odds[1] if steps.odds[1] > 1 else None)
    size = people.count if people else len(examples)
    if stated and abs(size - stated) > _SIZE_TOLERANCE * stated:
        warnings.append(
            f"the task states a size of {stated:,} for this site, and the file has {size:,}. ε holds all the same, "
            f"but the site's sums are {size / stated:,.2f} times what the task expects"
        )
    if len(examples) < (least := job.rules.min_example_count):
        warnings.append(f"the site cannot take part with fewer than min_example_count ({least}) rows")

    def plain(messages: Sequence[str]) -> tuple[str, ...]:
        return tuple(printable(each.removeprefix(f"{locate(path)[0]}: ")) for each in messages)

    return DataReview(
        path=str(path),
        phases=tuple(phases),
        rows=len(examples),
        rows_left_out=left_out.count,
        stated_size=stated,
        labels=_classes(examples, schema.label) if schema.label and examples else {},
        people=people,
        cells=plain(left_out.cells or ()),
        warnings=plain(warnings),
    )


def _classes(examples: Sequence[bytes], label: Feature) -> dict[str, int]:
    (tally := LabelTally()).add(values_of(examples, label))
    if label.dtype == "string" or not tally.classes or len(tally.classes) > _MOST_CLASSES:
        return {}
    return {f"{value:g}": count for value, count in sorted(tally.classes.items())}


def _people(examples: Sequence[bytes], person: Feature, most_rows: int) -> People:
    names = values_of(examples, person).ravel()
    rows = collections.Counter(name.decode(errors="backslashreplace") for name in names)
    without = rows.pop("", 0)
    by_form = collections.defaultdict(list)
    for name in rows:
        by_form[re.sub(r"\A0+|\.0+\Z", "", folded(name).replace(" ", ""))].append(name)
    return People(
        count=len(rows),
        by_rows=dict(sorted(collections.Counter(rows.values()).items())),
        most_rows=most_rows,
        above_most_rows=sum(count > most_rows for count in rows.values()),
        rows_without=without,
        similar_ids=tuple(tuple(group) for group in by_form.values() if len(group) > 1),
        placeholder_ids={name: count for name, count in rows.items() if _PLACEHOLDER.fullmatch(folded(name))},
    )


def _about_people(people: People) -> Iterator[str]:
    if people.similar_ids:
        yield (
            "some ids differ only in case, spacing or zeros, and are read as different people: "
            f"{first_few([listed(group) for group in people.similar_ids])}. "
            "ε does not hold for a person with two ids, so write each one way"
        )
    if people.placeholder_ids:
        found = [f"{quoted(name)} on {count:,}" for name, count in people.placeholder_ids.items()]
        yield (
            f"some rows have an id that may stand for a missing one, and each such id is read as one person: "
            f"{first_few(found)}. ε does not hold for a person who also has rows under their own id, so fill "
            "these in or leave them empty"
        )
