"""Resolves data.columns. What data.statistics gives is written into the resolved spec."""

import dataclasses
import math
import string
from collections.abc import Iterator

from task_builder.proto import spec_pb2
from task_builder.runtime.raw_columns import CATEGORY, LETTERS, NUMBER, WORD_IDS, Column, canonical
from task_builder.spec.resolve.limits import shown
from task_builder.spec.resolve.section import Section
from task_builder.spec.statistics import ColumnStatistics, Statistics
from task_builder.spec.tally import Part
from task_builder.support.diagnostics import quoted

_TEXT = "text"
_FIELDS = {
    NUMBER: ("min", "max", "mean", "deviation", "bins"),
    CATEGORY: ("categories", "max_categories"),
    _TEXT: ("frequent_words", "sequence_length", "vocabulary"),
}
_SEARCH_FIELDS = ["alphabet", "longest_word", "max_prefixes"]
_KINDS = "give min and max for a number, categories for a category, or {} for text"
_FROM_STATISTICS = "or name in data.statistics the result of a STATISTICS task that found some"
_MOST_LETTERS = 255  # Float32 then compares words exactly.
# A category's tree has few prefixes, so it can afford the small letters of Latin, Greek and Cyrillic.
_CATEGORY_ALPHABET = (
    string.ascii_lowercase
    + string.digits
    + " -_./&'()+,"
    + "".join(
        letter
        for first, last in ((0xDF, 0x17E), (0x3AC, 0x3CE), (0x430, 0x45F))
        for letter in map(chr, range(first, last + 1))
        if letter.isalpha() and canonical(letter) == letter
    )
)
_NOISY_MEAN = 0.05  # Of the range. With a larger standard error, the range itself scales as well.


def resolve_columns(root: Section, found: Statistics | None) -> None:
    """`found` is what data.statistics names, if that could be read."""
    data, finds = root["data"], root.message.mode == spec_pb2.TaskMode.STATISTICS
    known = {column.name: column for column in found.columns} if found else {}
    if data.has("statistics") and not data.has("columns"):
        data.error("statistics", "has nothing to prepare", 'list the columns, as in columns { name: "age" }')
    _check_origin(data, found)
    if data.has("columns") and data.has("input_columns"):
        data.error("input_columns", "cannot stand beside data.columns, which names the inputs", "remove it")
    for block in data.items("columns"):
        name = block.require("name", 'name the column, as in columns { name: "age" min: 0 max: 100 }')
        if not (
            name and data.is_sound("statistics") and block.is_sound(*block.message.DESCRIPTOR.fields_by_name)
        ):
            continue
        if own := known.get(name):
            _take_statistics(block, own)
        kinds = [kind for kind, fields in _FIELDS.items() if any(map(block.has, fields))]
        if len(kinds) != 1:
            _refuse_kind(block, kinds, finds=finds, is_unknown=bool(found and not own))
        elif kinds == [NUMBER]:
            _resolve_number(block, finds=finds)
        elif kinds == [CATEGORY]:
            _resolve_category(block, finds=finds)
        else:
            _resolve_text(block, finds=finds)
    _check_roles(data)


def _check_origin(data: Section, found: Statistics | None) -> None:
    """The values that a resolved spec states are private, and only the task that found them pays for them."""
    own = found.task_id if found else ""
    if data.is_sound("statistics") and data.get("statistics_task", own) != own:
        data.error(
            "statistics_task",
            "says that the columns' values were found by a task whose result data.statistics does not name",
            "give that task's statistics.json, or build from the spec that this one was resolved from",
        )


def _take_statistics(block: Section, found: ColumnStatistics) -> None:
    """What the spec states stays, and so does its kind."""
    given = block.message

    def may_be(kind: str) -> bool:
        return not any(block.has(name) for other in _FIELDS.keys() - {kind} for name in _FIELDS[other])

    if found.mean and found.deviation and found.min is not None and found.max is not None and may_be(NUMBER):
        low, high = block.get("min", found.min), block.get("max", found.max)
        why = ""
        if found.mean.standard_error > _NOISY_MEAN * (found.max - found.min):
            why = "mean is lost in the noise"
        elif found.deviation.value < max(2 * found.deviation.standard_error, (high - low) / 1e6):
            why = "deviation is lost in the noise, or is none"
        elif not low <= found.mean.value <= high:
            why = f"mean of {found.mean.value:.4g} is outside the range that the spec states"
        else:
            block.get("mean", found.mean.value)
            block.get("deviation", found.deviation.value)
        if why and not (block.has("mean") and block.has("deviation")):
            message = f"is {quoted(given.name)}, whose {why}, so its range scales it"
            block.warn(
                "name", message, "state its mean and deviation, or find them again with a narrower range"
            )
    elif found.categories is not None and not given.categories and may_be(CATEGORY):
        names = [each.name for each in (*found.categories, *(found.unlisted_categories or ()))]
        given.categories[:] = names[: given.max_categories or None]
    elif found.words is not None and not given.vocabulary and may_be(_TEXT):
        given.vocabulary[:] = [each.name for each in found.words]
        block.get("alphabet", found.alphabet or "")


def _refuse_kind(block: Section, kinds: list[str], *, finds: bool, is_unknown: bool) -> None:
    name = quoted(block.message.name)
    if kinds:
        first, second = (next(filter(block.has, _FIELDS[kind])) for kind in kinds[:2])
        message = f"is {name}, which has both {first} and {second}"
        block.error("name", message, "a column is a number, a category or text: keep the fields of one")
    else:
        lacks = ", and data.statistics has no such column" if is_unknown else ""
        help = _KINDS.format("frequent_words" if finds else "sequence_length")
        block.error("name", f"is {name}, but nothing says what it holds{lacks}", help)


def _resolve_number(block: Section, *, finds: bool) -> None:
    given = block.message
    for end in ("min", "max"):
        block.require(end, "state a public range, and not one taken from private data", "a number")
    if block.is_sound("min", "max") and not given.max - given.min > 1e-9 * abs(given.max):
        block.error(
            "max", f"is {shown(given.max)}, but min is {shown(given.min)}", "make max larger than min"
        )
    block.ignore(_SEARCH_FIELDS, "the column is a number")
    if finds:
        block.ignore(["mean", "deviation"], "STATISTICS finds it")
        block.get("bins", 20)
        return
    block.ignore(["bins"], "only STATISTICS makes histograms")
    if block.is_sound("min", "max") and block.has("mean") and not given.min <= given.mean <= given.max:
        block.error("mean", f"is {shown(given.mean)}, outside the column's range", "correct it, or the range")
    if given.deviation and given.max - given.min > 1e6 * given.deviation:
        block.error("deviation", "is under a millionth of the column's range", "correct it, or the range")


def _resolve_category(block: Section, *, finds: bool) -> None:
    given = block.message
    _check_tokens(block, "categories")
    if finds and given.max_categories:
        _resolve_search(block, _CATEGORY_ALPHABET, 20, max(100, 2 * given.max_categories))
        return
    block.ignore(_SEARCH_FIELDS, "no category is looked for")
    if not (finds or block.require("categories", f"list them, {_FROM_STATISTICS}")):
        return
    if 0 < given.max_categories < len(given.categories):
        block.error("max_categories", f"is less than the {len(given.categories)} categories", "raise it")


def _resolve_text(block: Section, *, finds: bool) -> None:
    if finds:
        most = block.require("frequent_words", "say how many to look for, as in frequent_words: 1000", "text")
        block.ignore(["vocabulary"], "STATISTICS finds it")
        block.get("sequence_length", 32)
        _resolve_search(block, string.ascii_lowercase, 10, max(1000, most))
        return
    if block.has("frequent_words"):
        help = "remove it, and name such a task's result in data.statistics"
        block.error("frequent_words", "is only for mode: STATISTICS", help)
    block.require("sequence_length", "give the number of words that the model takes", "text")
    block.require("vocabulary", f"list the words, {_FROM_STATISTICS}")
    block.ignore(_SEARCH_FIELDS[1:], "only STATISTICS looks for words")
    _check_tokens(block, "vocabulary")
    splitter = Column(name="", kind=WORD_IDS, alphabet=block.message.alphabet)
    if split := [
        word for word in block.message.vocabulary if splitter.words(canonical(word)) != [canonical(word)]
    ]:
        message = f"has {quoted(split[0])}, which text never gives as one word"
        block.error("vocabulary", message, "remove it, or put its punctuation in alphabet")


def _resolve_search(block: Section, alphabet: str, longest: int, prefixes: int) -> None:
    letters = block.get("alphabet", alphabet)
    block.get("longest_word", longest)
    block.get("max_prefixes", prefixes)
    if unused := [letter for letter in letters if letter != " " and canonical(letter) != letter]:
        message = (
            f"has {quoted(unused[0])}, which no text has once it is in lower case and in Unicode's NFKC form"
        )
        block.error("alphabet", message, "remove it")
    elif len(set(letters)) < len(letters) or len(letters) > _MOST_LETTERS:
        block.error("alphabet", f"must have up to {_MOST_LETTERS} letters, each once", "remove some")


def _check_tokens(block: Section, field: str) -> None:
    seen: dict[str, str] = {}
    for token in getattr(block.message, field):
        if not (form := canonical(token)):
            block.error(field, "has an empty entry", "remove it: a missing value has a place of its own")
        elif form in seen:
            block.error(
                field, f"has {quoted(seen[form])} and {quoted(token)}, which are the same", "keep one"
            )
        seen[form] = token


def _check_roles(data: Section) -> None:
    given, seen = data.message, set()
    fills = {fill.message.column: fill for fill in data.items("fill_missing")}
    for block in data.items("columns"):
        name, is_number = block.message.name, block.has("min")
        is_label = name == given.label_column and not block.has("sequence_length")
        for clashes, role in (
            (name in seen, "an earlier column"),
            (is_label, "the label_column"),
            (name == given.weight_column, "the weight_column"),
            (name in given.ignore_columns, "in ignore_columns"),
        ):
            if clashes and name:
                block.error("name", f"is {quoted(name)}, which is also {role}", "take it out of one of them")
        seen.add(name)
        if (fill := fills.get(name)) and not is_number:
            fill.error(
                "column", f"is {quoted(name)}, whose missing values have a place of their own", "remove it"
            )
        elif fill and not block.message.min <= _number(fill.message.value) <= block.message.max:
            fill.error("value", f"is not a number in the range of {quoted(name)}", "correct it, or remove it")


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def parts_of(config: spec_pb2.TaskConfig) -> Iterator[Part]:
    """Of a resolved spec. A column whose unlisted categories are looked for gives two."""
    finds, data = config.mode == spec_pb2.TaskMode.STATISTICS, config.data
    fills = {fill.column: _number(fill.value) for fill in data.fill_missing}
    for given in data.columns:
        tokens = tuple(map(canonical, given.categories or given.vocabulary))
        column = Column(name=given.name, kind=LETTERS, tokens=tokens, alphabet=given.alphabet)
        letters = dataclasses.replace(column, length=given.sequence_length or 1, longest=given.longest_word)
        if given.HasField("min"):
            center = given.mean if given.HasField("mean") else (given.min + given.max) / 2
            scale, fill = given.deviation or (given.max - given.min) / 2, fills.get(given.name, center)
            column = dataclasses.replace(
                column,
                kind=NUMBER,
                minimum=given.min,
                maximum=given.max,
                center=center,
                scale=scale,
                fill=fill,
            )
            yield Part(column=column, bins=given.bins)
        elif given.categories or given.max_categories:
            places = len(tokens) if finds else max(given.max_categories, len(tokens))
            column = dataclasses.replace(column, kind=CATEGORY, length=places, alphabet="")
            yield Part(column=column, categories=tuple(given.categories))
            if finds and given.max_categories:
                whole = dataclasses.replace(letters, splits=False)
                yield Part(column=whole, most_words=given.max_categories, most_prefixes=given.max_prefixes)
        elif finds:
            yield Part(column=letters, most_words=given.frequent_words, most_prefixes=given.max_prefixes)
        else:
            starts = given.name == data.label_column
            yield Part(
                column=dataclasses.replace(column, kind=WORD_IDS, length=given.sequence_length, starts=starts)
            )
