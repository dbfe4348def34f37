"""For a table that has no model yet: guesses what each column holds, and makes a linear model that fits them.

A linear model that starts at zero has the fewest weights for the noise to reach, and is the figure to beat.
Unless the table is public, neither the spec nor the model gets a value from it.
"""

import dataclasses
import decimal
import math
import re
from collections.abc import Iterator, Sequence

import tensorflow as tf

from task_builder.api.starter.lines import (
    CLASSES_FROM_DATA,
    CLASSES_TO_STATE,
    GUESS,
    OR_PUBLIC,
    DataLines,
    client_lines,
    data_block,
    listing,
    person_lines,
)
from task_builder.api.starter.table import (
    LABEL_NAMES,
    DataRequest,
    client_source,
    columns_named,
    outcome_share,
    person_index,
    stated_column,
    surveyed,
    usual_clients,
)
from task_builder.runtime.data.columns import USUAL_WEIGHT_NAMES
from task_builder.runtime.data.errors import spec_string
from task_builder.runtime.data.survey import Column, Survey
from task_builder.runtime.raw_columns import canonical
from task_builder.support.diagnostics import Diagnostic, InputError, printable, warning

_BINARY, _CLASSES, _SQUARED = "binary_crossentropy", "sparse_categorical_crossentropy", "mean_squared_error"
_LOSSES = (_BINARY, _CLASSES, _SQUARED)
_MOST_CLASSES, _MOST_NUMBERED_CLASSES = 100, 10
# For the categories and the classes of a private table, whose true number would tell of a rare one.
_PLACES, _CLASS_PLACES = (20, 100), (_MOST_NUMBERED_CLASSES, _MOST_CLASSES)
_ID = re.compile(r"(.*_)?(id|uuid|guid|mrn|ssn|phone)")
_CODE = re.compile(r"(.*_)?(zip|zipcode|postal|postcode|code)", re.IGNORECASE)
_WITH_A_UNIT = re.compile(r"[$€£¥] ?-?[0-9][0-9., ]*|-?[0-9][0-9., ]*[%$€£¥]")
_HOW_TO_STATE = (
    "# State each number's public min and max, and each category's categories. A task of mode STATISTICS, with these",
    "# columns and the ranges, finds the means, the deviations and the categories. Then name its result here,",
    "# and give dp_total_epsilon below, for both tasks together:",
    '# statistics: "runs/NAME/statistics.json"',
)


@dataclasses.dataclass(frozen=True)
class Starter:
    model: tf.keras.Model
    lines: DataLines


def starter_model(request: DataRequest, loss: str | None) -> Starter:
    if loss and loss not in _LOSSES:
        help = f"use one of {', '.join(_LOSSES)}, or give a model of your own with --saved_model"
        raise InputError.of(f"init makes no model for the loss {loss}", help)
    if (table := surveyed(request, ())) is None or table.header.of_arrays:
        message = "this is no table of raw columns, so init cannot make a model for it"
        raise InputError.of(message, "give a model with --saved_model", at=request.path)
    roles = _Roles(table, request, loss)
    label, inputs = table.columns[roles.label], [table.columns[i] for i in roles.inputs]
    if stated := len(request.class_names):
        if loss == _SQUARED or stated < 2 or (loss == _BINARY and stated > 2):
            raise InputError.of(
                f"--class_names has {stated}, which does not fit the loss", "name two or more classes"
            )
        loss = loss or (_BINARY if stated == 2 else _CLASSES)
    loss = loss or next(each for each in _LOSSES if _fits(label, each))
    width = sum(2 if _is_number(column) else 2 + _places(column, request) for column in inputs)
    # A label of any size then trains as one of size 1 does.
    scale = _short(label.deviation) if loss == _SQUARED and request.is_public else 1.0
    if request.outcome_share and loss != _BINARY:
        message = f"--outcome_share is for a label of two classes, but the loss is {loss}"
        raise InputError.of(message, "leave it out, or name another label with --label_column")
    share = outcome_share(request, label, request.class_names or _values(label)) if loss == _BINARY else None
    lines = DataLines(
        by_output={"": list(_class_lines(label, request)) if loss != _SQUARED else []},
        block=data_block([*roles.lines(), *_column_lines(inputs, request)]),
        to_state=[*roles.notes(), *_to_state(label, inputs, loss, request)],
        learning_rate=_short(0.02 / scale**2) if loss == _SQUARED else None,
        metrics_cap=_short(2 * scale**2) if loss == _SQUARED and request.is_public else None,
        client_column=client_source(table, request, roles.client),
        label_column=label.name,
        columns=len(inputs),
        outcome_share=share,
    )
    return Starter(
        _linear_model(
            width, _outputs(label, loss, request), label, loss, scale if request.is_public else None, share
        ),
        lines,
    )


def _outputs(label: Column, loss: str, request: DataRequest) -> int:
    if loss != _CLASSES:
        return 1
    count = len(_values(label))
    return len(request.class_names) or (
        count if request.is_public else next(n for n in _CLASS_PLACES if count <= n)
    )


def _linear_model(
    width: int, units: int, label: Column, loss: str, scale: float | None, share: float | None
) -> tf.keras.Model:
    activation = {_BINARY: "sigmoid", _CLASSES: "softmax"}.get(loss)
    # From even odds, the clipped steps would be spent on learning that the outcome is rare.
    bias = tf.keras.initializers.Constant(math.log(share / (1 - share))) if share else "zeros"
    dense = tf.keras.layers.Dense(units, activation, kernel_initializer="zeros", bias_initializer=bias)
    layers = [tf.keras.Input([width]), dense]
    if loss == _SQUARED and scale:
        layers.append(tf.keras.layers.Rescaling(scale, _short(label.mean, label.deviation)))
    model = tf.keras.Sequential(layers, "starter")
    model.compile("sgd", loss)
    return model


class _Roles:
    """Of the table's columns, by index."""

    def __init__(self, table: Survey, request: DataRequest, loss: str | None) -> None:
        self._table, self._request = table, request
        usual = usual_clients(table, request)
        self.client = (
            stated_column(table, request, "client_column") if request.client_column else self._first(usual)
        )
        self._weight = self._first(USUAL_WEIGHT_NAMES)
        self._ignored = set(columns_named(table, request.ignore_columns))
        self._ignored.discard(person := person_index(table, request))
        taken = {self.client, person, self._weight, *self._ignored}
        free = [i for i in range(len(table.columns)) if i not in taken]
        self.label = self._choose_label(free, loss)
        self._left_out = {i: why for i in free if i != self.label and (why := self._why_no_input(i))}
        self.inputs = [i for i in free if i != self.label and i not in self._left_out]
        if not self.inputs:
            message = "no column beside the label holds numbers or categories"
            raise InputError.of(message, "give a model of your own with --saved_model", at=request.path)

    def _first(self, names: Sequence[str]) -> int | None:
        return next(iter(columns_named(self._table, names)), None)

    def _choose_label(self, free: Sequence[int], loss: str | None) -> int:
        columns, request = self._table.columns, self._request
        if request.label_column:
            free = [stated_column(self._table, request, "label_column")]
        else:
            free = [i for i in free if not self._is_id(i)]
        fitting = [i for i in free if any(_fits(columns[i], each) for each in ([loss] if loss else _LOSSES))]
        if not fitting:
            what = f"the column {self._name(free[0])} cannot" if request.label_column else "no column can"
            needs = {
                _BINARY: "two classes",
                _CLASSES: f"from 2 to {_MOST_CLASSES} classes",
                _SQUARED: "numbers",
            }
            wanted = needs[loss] if loss else f"numbers, or {needs[_CLASSES]}"
            help = f"name, with --label_column, one that has {wanted}"
            raise InputError.of(
                f"{printable(what)} be the label{f' for {loss}' if loss else ''}", help, at=request.path
            )
        named = (i for i in columns_named(self._table, LABEL_NAMES) if i in fitting)
        return next(named, fitting[-1])

    def _is_id(self, index: int) -> bool:
        header, column = self._table.header, self._table.columns[index]
        is_named = _ID.fullmatch(header.words[index]) or re.search(r"[a-z](Id|ID)$", column.name)
        return bool(index in header.indices or column.counts_rows or is_named)

    def _why_no_input(self, index: int) -> str:
        column = self._table.columns[index]
        if index in self._table.header.lists:
            return "holds lists"
        if self._is_id(index):
            return "looks like an id"
        if column.missing == column.rows:  # That one row has a value must not change a private table's model.
            return "is empty" if self._request.is_public else ""
        if self._request.is_public and len(_values(column)) == 1 and not column.missing:
            return "is the same in every row"
        if not column.is_plain:
            return "holds dates or objects"
        if column.values and all(map(_WITH_A_UNIT.fullmatch, column.values)):
            return "holds numbers with a unit; write them plainly to use it"
        if not (_is_number(column) or _are_categories(column)):
            return "looks like free text, a date or an id"
        label = self._table.columns[self.label]
        is_repeat = _are_categories(label) and column.pattern.digest() == label.pattern.digest()
        return "repeats the label" if is_repeat else ""

    def _name(self, index: int) -> str:
        return spec_string(self._table.columns[index].name)

    def lines(self) -> Iterator[str]:
        yield f"label_column: {self._name(self.label)}{'' if self._request.label_column else GUESS}"
        yield from client_lines(self._table, self._request, self.client)
        yield from person_lines(self._table, self._request)
        if self._weight is not None:
            yield f"weight_column: {self._name(self._weight)}{GUESS}"
        for index in sorted({*self._ignored, *self._left_out}):
            if self._table.columns[index].name.strip():
                why = (
                    f"  # It {self._left_out[index]}."
                    if index in self._left_out and self._request.is_public
                    else ""
                )
                yield f"ignore_columns: {self._name(index)}{why}"

    def notes(self) -> Iterator[Diagnostic]:
        for why in dict.fromkeys(self._left_out.values()):
            names = [self._name(i) for i, each in self._left_out.items() if each == why]
            yield warning(
                printable(
                    f"{', '.join(names)} {'are' if names[1:] else 'is'} left out: {'each' if names[1:] else 'it'} {why}"
                )
            )


def _values(column: Column) -> list[str]:
    """One spelling of each, in order. Empty if there are too many."""
    by_form = {canonical(value): value for value in sorted(column.values, reverse=True)}
    return [
        by_form[form]
        for form in sorted(by_form, key=lambda form: (len(form) if form.isdecimal() else 0, form))
    ]


def _is_number(column: Column) -> bool:
    """A code, such as a postal one, has digits but no size."""
    is_code = _CODE.fullmatch(column.name.replace(" ", "_")) or any(
        re.match("0[0-9]+$", v) for v in column.values
    )
    return column.is_numeric and not is_code


def _are_categories(column: Column) -> bool:
    return 0 < len(_values(column)) <= min(_PLACES[-1], max(2, (column.rows - column.missing) // 2))


def _fits(label: Column, loss: str) -> bool:
    count = len(_values(label))
    if loss == _SQUARED:
        return label.is_numeric and label.deviation > 0
    if loss == _BINARY:
        return count == 2
    are_whole = all(canonical(value).removeprefix("-").isdecimal() for value in _values(label))
    return (
        2 <= count <= (_MOST_CLASSES if not label.is_numeric else _MOST_NUMBERED_CLASSES if are_whole else 2)
    )


def _places(column: Column, request: DataRequest) -> int:
    count = len(_values(column))
    return count if request.is_public else next(each for each in _PLACES if count <= each)


def _column_lines(inputs: Sequence[Column], request: DataRequest) -> Iterator[str]:
    yield "# The model's input is made of these. To drop one, start anew with init --ignore_columns."
    yield from (
        ["# Their values are from your data, and are published with the task."]
        if request.is_public
        else _HOW_TO_STATE
    )
    for column in inputs:
        name = f"name: {spec_string(column.name)}"
        if not request.is_public:
            places = "" if _is_number(column) else f"  max_categories: {_places(column, request)}"
            yield f"columns {{ {name}{places} }}  # A {'number' if _is_number(column) else 'category'}."
        elif _is_number(column):
            low, high = _outwards(column.lowest, column.highest)
            mean = min(max(_short(column.mean, column.deviation), low), high)
            scaling = (
                f"  mean: {mean:.15g}  deviation: {_short(column.deviation):g}" if column.deviation else ""
            )
            yield f"columns {{ {name}  min: {low:.15g}  max: {high:.15g}{scaling} }}"
        elif len(listed := list(listing("categories", map(spec_string, _values(column))))) == 1:
            yield f"columns {{ {name}  {listed[0]} }}"
        else:
            yield from ("columns {", f"  {name}", *(f"  {line}" for line in listed), "}")


def _short(value: float, size: float | None = None) -> float:
    """To three digits of `size`, or of itself."""
    return round(value, 2 - math.floor(math.log10(abs(size or value or 1))))


def _outwards(low: float, high: float) -> tuple[float, float]:
    """Round figures that hold both, and leave room for the values of other tables."""
    step = decimal.Decimal(10) ** math.floor(math.log10((high - low) / 2 or abs(high) or 1))
    first, last = (decimal.Decimal(repr(end)) / step for end in (low, high))
    return float(math.floor(first) * step), float(max(math.ceil(last), math.floor(first) + 1) * step)


def _class_lines(label: Column, request: DataRequest) -> Iterator[str]:
    if request.class_names:
        yield from listing("class_names", map(spec_string, request.class_names))
    elif not _needs_names(label):
        return
    elif request.is_public:
        yield CLASSES_FROM_DATA
        yield from listing("class_names", map(spec_string, _values(label)))
    else:
        yield CLASSES_TO_STATE
        yield "# The model may have outputs to spare. With --class_names, init makes one that has none."
        yield 'class_names: ["NAME"]'


def _needs_names(label: Column) -> bool:
    forms = [canonical(value) for value in _values(label)]
    return forms not in (["false", "true"], [str(number) for number in range(len(forms))])


def _to_state(
    label: Column, inputs: Sequence[Column], loss: str, request: DataRequest
) -> Iterator[Diagnostic]:
    if request.is_public:
        return
    name, needs = (
        printable(spec_string(label.name)),
        ["each category's categories"] * (not all(_is_number(c) for c in inputs)),
    )
    if any(_is_number(column) for column in inputs):
        needs.insert(0, "each number's min and max")
    if loss != _SQUARED and _needs_names(label) and not request.class_names:
        needs.append(f"the class_names of {name}")
    yield warning(
        f"init copies no value from the data, so the spec lacks {', and '.join(needs)}",
        f"state them there; a STATISTICS task can find categories and scaling (docs/statistics.md); {OR_PUBLIC}",
    )
    yield warning(
        "the loss, each column's kind and which columns are left out were guessed from private rows, and are published",
        "check that each is what you would have chosen without the data",
    )
    if loss == _BINARY and request.is_for_sites and not request.outcome_share:
        help = "if it is rare, run init again with --outcome_share: a public figure, or a STATISTICS task's"
        yield warning(
            f"the model starts at even odds for {name}, from which a rare outcome is learnt badly", help
        )
    if loss == _SQUARED:
        help = "if it is far larger, divide it by a public figure in the data"
        yield warning(f"the model learns best if the label {name} is about 1 in size", help)
