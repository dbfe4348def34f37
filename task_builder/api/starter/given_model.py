"""For a model and a table: guesses the spec's `data` block and class names, for the user to check."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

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
    CLIENT_NAMES,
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
from task_builder.models.features import weight_feature
from task_builder.models.model import Model
from task_builder.models.scoring import Output
from task_builder.runtime.data import DataError, Split, open_clients
from task_builder.runtime.data.columns import USUAL_LABEL_NAMES, USUAL_WEIGHT_NAMES
from task_builder.runtime.data.errors import spec_string
from task_builder.runtime.data.survey import Column, Survey
from task_builder.runtime.data_settings import folded
from task_builder.runtime.schema import Feature
from task_builder.spec.resolve.data import data_settings
from task_builder.spec.text.reading import parse_spec
from task_builder.support.diagnostics import Diagnostic, InputError, printable, warning


def data_lines(model: Model, request: DataRequest) -> DataLines:
    if (table := surveyed(request, model.schema.features, model.schema.labels)) is None:
        return DataLines(block="\n# TFRecord files hold the features by name, so they need no data block.\n")
    guess = _Guess(model, request, table)
    lines = [
        *guess.label_lines(),
        *guess.client_lines(),
        *person_lines(table, request),
        *guess.weight_lines(),
        *guess.input_lines(),
        *guess.fill_lines(),
    ]
    classes = {output.name: list(guess.class_lines(output)) for output in model.outputs}
    return DataLines(
        classes,
        data_block(lines),
        tuple(guess.to_state()),
        client_column=client_source(table, request, guess.client),
        label_column=table.columns[guess.label or 0].name,
        outcome_share=guess.outcome_share(),
    )


def try_reading(model: Model, request: DataRequest, spec: str) -> list[Diagnostic]:
    """Reads the data as the spec says. A fault is only a warning, since the spec is there to be edited."""
    config = parse_spec(spec.encode(), "spec.textproto", ".").config
    settings, schema = data_settings(config), model.schema
    if config.data.weight_column:
        schema = dataclasses.replace(schema, weight=weight_feature(config.data.weight_column))
    if settings.person_column:
        schema = dataclasses.replace(schema, person=Feature(settings.person_column, "string", ()))
    split = None if settings.client_column else Split(1)
    try:
        clients = open_clients(
            request.path, schema, split=split, settings=settings, encoding=request.encoding
        )
    except DataError as problem:
        return [warning(f"the spec does not fit the data yet: {printable(str(problem))}")]
    clients.close()
    return [warning(printable(text)) for text in clients.findings.warnings.values()]


class _Guess:
    def __init__(self, model: Model, request: DataRequest, table: Survey) -> None:
        self._model, self._request, self._table = model, request, table
        header, self._columns = table.header, table.columns
        self._named = {
            column: feature
            for feature in model.schema.inputs
            for column in self._columns_named_for(feature.name, math.prod(feature.shape))
        }
        usual, self._person = usual_clients(table, request), person_index(table, request)
        self.client = (
            stated_column(table, request, "client_column") if request.client_column else self._first_of(usual)
        )
        ids = columns_named(table, (name for name in CLIENT_NAMES if name.endswith("_id")))
        self._weight = self._first_of(USUAL_WEIGHT_NAMES) if model.outputs[0].loss_name else None
        ids += columns_named(table, request.ignore_columns)
        taken = {self.client, self._person, self._weight, *self._named, *header.indices, *ids}
        self._free = [
            i for i, column in enumerate(self._columns) if i not in taken and not column.counts_rows
        ]
        if not model.outputs[0].name:
            self.label = (
                stated_column(table, request, "label_column")
                if request.label_column
                else self._likely_label()
            )
        elif request.label_column:
            message = "--label_column does not say which of the model's outputs it is for"
            raise InputError.of(message, "leave it out, and set label_column in each of the spec's outputs")
        else:
            self.label = None  # Each label has the column of its output's name.
        self._free = sorted(set(self._free).difference(self._label_columns))
        self._inputs = sorted(self._named)
        if not self._named and len(model.schema.inputs) == 1:
            lists = [i for i in self._free if i in header.lists]
            self._inputs = lists or [i for i in self._free if self._suits_the_input(self._columns[i])]

    def label_lines(self) -> Iterator[str]:
        if self.label is not None:
            usual = columns_named(self._table, self._usual_labels)
            is_certain = self._request.label_column or set(usual) == {self.label}
            yield f"label_column: {self._name(self.label)}{'' if is_certain else GUESS}"

    def client_lines(self) -> Iterator[str]:
        unused = (self._columns[i] for i in self._free if i not in self._inputs)
        likely = (column.name for column in unused if not (self._request.is_public and column.missing))
        return client_lines(self._table, self._request, self.client, next(likely, "NAME"))

    def weight_lines(self) -> Iterator[str]:
        if self._weight is not None:
            yield f"weight_column: {self._name(self._weight)}{GUESS}"

    def input_lines(self) -> Iterator[str]:
        if not self._named and len(inputs := self._model.schema.inputs) == 1:
            size, count = math.prod(inputs[0].shape), len(self._inputs)
            if count == size or (count == 1 and self._inputs[0] in self._table.header.lists):
                yield from listing("input_columns", map(self._name, self._inputs))
            else:
                yield f"# The model takes {size} values, and {count} columns are left. List them in input_columns."
        used = {self.client, self._person, self._weight, *self._label_columns, *self._inputs}
        ignored = [i for i, column in enumerate(self._columns) if i not in used and column.name.strip()]
        if ignored:
            yield from listing("ignore_columns", dict.fromkeys(map(self._name, ignored)))

    def fill_lines(self) -> Iterator[str]:
        if not self._request.is_public:
            # Even to say which columns have gaps would tell of a single row.
            if any(feature.dtype != "string" for feature in self._model.schema.inputs):
                yield "# For each column in which a number may be missing, state a value that is not from private data:"
                yield '# fill_missing { column: "NAME" value: "NUMBER" }'
            return
        for index, feature in self._with_gaps():
            column = self._columns[index]
            mean = float(f"{column.mean:.2g}")
            value = round(mean) if feature.stored_as == "int64_list" or mean.is_integer() else mean
            found = f"{column.missing:,} of {column.rows:,} are missing. This is near the others' mean."
            yield f'fill_missing {{ column: {self._name(index)} value: "{value}" }}  # {found}'

    def class_lines(self, output: Output) -> Iterator[str]:
        if not (names := self._class_names(output)):
            return
        if not self._request.is_public:
            # Not a comment: a loss would take labels such as 1 and 2 as they are. One name does not build.
            yield CLASSES_TO_STATE
            yield 'class_names: ["NAME"]'
        else:
            yield CLASSES_FROM_DATA
            yield from listing("class_names", map(spec_string, names))

    def outcome_share(self) -> float | None:
        output = self._model.outputs[0]
        if self.label is None or not _is_classifier(output) or output.class_count != 2:
            return self._request.outcome_share
        label = self._columns[self.label]
        return outcome_share(self._request, label, self._class_names(output) or _distinct(label))

    def to_state(self) -> Iterator[Diagnostic]:
        if self._request.is_public:
            return
        for output in self._model.outputs:
            if (column := self._column_of_classes(output)) is not None and self._class_names(output):
                message = (
                    f"the labels in {self._name(column)} need class_names, which init does not copy from data"
                )
                yield warning(printable(message), f"the spec builds once you state them there, {OR_PUBLIC}")
        if gaps := ", ".join(self._name(index) for index, _ in self._with_gaps()):
            message = f"the gaps in {gaps} need fill_missing, whose value init does not take from data"
            yield warning(printable(message), f"state it in the spec, {OR_PUBLIC}")

    def _with_gaps(self) -> Iterator[tuple[int, Feature]]:
        for index in self._inputs:
            column, feature = self._columns[index], self._named.get(index, self._model.schema.inputs[0])
            if column.missing and feature.dtype != "string" and column.numbers:
                yield index, feature

    def _column_of_classes(self, output: Output) -> int | None:
        if not _is_classifier(output):
            return None
        return self._first_of([output.name]) if output.name else self.label

    def _class_names(self, output: Output) -> list[str]:
        """Empty if the labels need none."""
        if (column := self._column_of_classes(output)) is None:
            return []
        label = self._columns[column]
        names = _distinct(label)
        if label.is_numeric:
            try:
                values = sorted(set(map(float, names)))
            except ValueError:  # Such as true and false, which are read as 1 and 0.
                return []
            if len(values) != output.class_count or all(0 <= value <= len(values) - 1 for value in values):
                return []
            names = [f"{value:.15g}" for value in values]
        # More names than classes mean a wrong column, whose values must not end up in the spec.
        fits = 1 < len(names) <= output.class_count and not any(name.startswith("[") for name in names)
        return names if fits else []

    @property
    def _usual_labels(self) -> list[str]:
        # Beside a column named label, y is a coordinate.
        return [*USUAL_LABEL_NAMES, self._model.schema.labels[0].name]

    @property
    def _label_columns(self) -> list[int]:
        if self.label is not None:
            return [self.label]
        labels = self._model.schema.labels
        return [i for label in labels for i in self._columns_named_for(label.name, math.prod(label.shape))]

    def _likely_label(self) -> int | None:
        """None if the label has numbered columns, or no column is left."""
        label = self._model.schema.labels[0]
        if len(self._columns_named_for(label.name, math.prod(label.shape))) > 1:
            return None
        if (named := self._first_of(self._usual_labels)) is not None:
            return named
        (output,) = self._model.outputs
        possible = [i for i, column in enumerate(self._columns) if _may_be_label(column, output)]
        named_like = columns_named(self._table, LABEL_NAMES)
        if likely := [i for i in named_like if i in possible and i not in self._named]:
            return likely[0]
        free = [i for i in self._free if i in possible] or self._free
        classes = output.class_count if _is_classifier(output) else None
        fitting = [i for i in free if len(_distinct(self._columns[i])) == classes]
        if fitting and free[-1] not in fitting:
            return min(fitting, key=lambda i: self._columns[i].is_numeric)
        return free[-1] if free else None

    def _columns_named_for(self, name: str, size: int) -> list[int]:
        header = self._table.header
        own = [i for i in header.matches(name) if size == 1 or i in header.lists]
        numbered = header.numbered(name, range(len(self._columns)))
        is_whole = [number for number, _ in numbered] in (list(range(size)), list(range(1, size + 1)))
        return own[:1] or [i for _, i in numbered if is_whole]

    def _suits_the_input(self, column: Column) -> bool:
        return column.is_numeric != (self._model.schema.inputs[0].dtype == "string")

    def _first_of(self, names: Sequence[str]) -> int | None:
        return next((i for i in columns_named(self._table, names) if i not in self._named), None)

    def _name(self, column: int) -> str:
        return spec_string(self._columns[column].name)


def _is_classifier(output: Output) -> bool:
    is_regression = output.logits is None and "hinge" not in (output.loss_name or "")
    return output.label.dtype != "string" and not is_regression


def _may_be_label(column: Column, output: Output) -> bool:
    """Whether the loss could take its values. A column of lists has not been read."""
    if not column.rows or output.label.dtype == "string":
        return True
    if not _is_classifier(output):
        return column.is_numeric
    return column.distinct is not None and len(_distinct(column)) <= output.class_count


def _distinct(column: Column) -> list[str]:
    """One spelling of each value, in order. Empty if there are too many."""
    by_form = {folded(value): value for value in sorted(column.values, reverse=True)}
    return [by_form[form] for form in sorted(by_form)]
