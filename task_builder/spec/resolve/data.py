"""Resolves what the spec says about reading a table."""

from collections.abc import Iterable

from task_builder.proto import spec_pb2
from task_builder.runtime.data_settings import DataSettings, LabelColumn, folded
from task_builder.spec.resolve.columns import parts_of
from task_builder.spec.resolve.section import Section
from task_builder.support.diagnostics import quoted


def data_settings(config: spec_pb2.TaskConfig) -> DataSettings:
    data = config.data
    return DataSettings(
        label_column=data.label_column,
        client_column=data.client_column,
        person_column=data.person_column,
        input_columns=tuple(data.input_columns),
        ignore_columns=tuple(data.ignore_columns),
        fill_missing={fill.column: fill.value for fill in data.fill_missing},
        class_names=tuple(config.model.class_names),
        outputs={
            each.name: LabelColumn(
                name=each.label_column,
                class_names=tuple(each.class_names),
                field=f"model.outputs[{index}].label_column",
            )
            for index, each in enumerate(config.model.outputs)
        },
        columns=tuple(part.column for part in parts_of(config)),
    )


def resolve_data(root: Section) -> DataSettings:
    data, model = root["data"], root["model"]
    for fill in data.items("fill_missing"):
        fill.require("column", 'name the column, as in fill_missing { column: "age" value: "0" }')
        fill.require("value", 'say what a missing value becomes, as in value: "0"')
    settings = data_settings(root.message)
    _check_distinct(data, "fill_missing", [fill.column for fill in data.message.fill_missing if fill.column])
    _check_distinct(data, "input_columns", settings.input_columns)
    for block in (model, *model.items("outputs")):
        _check_distinct(block, "class_names", map(folded, block.message.class_names))
        if len(block.message.class_names) == 1:
            block.error(
                "class_names", "has one name", "name every class; a single output has two, for 0 and 1"
            )

    label = {settings.label_column, *(each.name for each in settings.outputs.values())} - {""}
    weight = {data.message.weight_column} - {""}
    person = {settings.person_column} - {""}
    inputs = {*settings.input_columns, *(column.name for column in data.message.columns)}
    for name, others, role in (
        ("person_column", person & label, "the label_column"),
        ("person_column", person & weight, "the weight_column"),
        ("person_column", person & inputs, "an input"),
        (
            "person_column",
            {name for name in settings.fill_missing if folded(name) in map(folded, person)},
            "in fill_missing",
        ),
        ("client_column", {settings.client_column} & label, "the label_column"),
        ("input_columns", label.intersection(settings.input_columns), "the label_column"),
        ("ignore_columns", label.intersection(settings.ignore_columns), "the label_column"),
        ("ignore_columns", set(settings.input_columns) & set(settings.ignore_columns), "in input_columns"),
        ("weight_column", weight & label, "the label_column"),
        ("weight_column", weight & {settings.client_column}, "the client_column"),
        ("weight_column", weight.intersection(settings.input_columns), "in input_columns"),
        ("weight_column", weight.intersection(settings.ignore_columns), "in ignore_columns"),
    ):
        if others:
            data.error(name, f"has {quoted(min(others))}, which is also {role}", "take it out of one of them")
    return settings


def _check_distinct(section: Section, field: str, names: Iterable[str]) -> None:
    seen = set()
    for name in names:
        if not name.strip():
            section.error(field, "has an empty name", "remove it")
        elif name in seen:
            section.error(field, f"has {quoted(name)} twice", "keep one of them")
        seen.add(name)
