"""What a spec says about reading a table. The simulator and every site get the same record."""

import dataclasses
import json
import os
import pathlib
import unicodedata
from collections.abc import Mapping

from .raw_columns import Column
from .schema import ExampleSchema
from .stored import from_plain

_FILE = "data.json"


@dataclasses.dataclass(frozen=True, kw_only=True)
class LabelColumn:
    name: str = ""  # Empty if it has the label's own name.
    class_names: tuple[str, ...] = ()
    field: str = "data.label_column"  # Where the spec names it.


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataSettings:
    """The spec's `data` block, and what its `model` block says about tables."""

    label_column: str = ""
    client_column: str = ""
    person_column: str = ""
    input_columns: tuple[str, ...] = ()
    ignore_columns: tuple[str, ...] = ()
    fill_missing: Mapping[str, str] = dataclasses.field(default_factory=dict)  # By column.
    class_names: tuple[str, ...] = ()
    # By name, if there are several.
    outputs: Mapping[str, LabelColumn] = dataclasses.field(default_factory=dict)
    columns: tuple[Column, ...] = ()  # Raw ones, which make up the one input.

    def raw_columns(self, schema: ExampleSchema) -> dict[str, tuple[Column, ...]]:
        """By the name of the feature that they make. The label of text is each next word."""
        if not self.columns:
            return {}
        found = {schema.inputs[0].name: self.columns}
        if schema.label and (texts := [column for column in self.columns if column.starts]):
            found[schema.label.name] = (dataclasses.replace(texts[0], starts=False),)
        return found

    def of_label(self, name: str) -> LabelColumn:
        return self.outputs.get(name) or LabelColumn(name=self.label_column, class_names=self.class_names)

    def save(self, folder: pathlib.Path) -> None:
        (folder / _FILE).write_text(json.dumps(dataclasses.asdict(self), indent=2) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, folder: pathlib.Path) -> "DataSettings":
        return from_plain(cls, json.loads((folder / _FILE).read_bytes()))


def folded(text: str) -> str:
    """The same for two names that differ only in case, spacing or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def locate(path: str | os.PathLike[str]) -> tuple[pathlib.Path, str]:
    """A data path, and the split of a TFF database that follows a # in it, if no file has that whole name."""
    path = os.path.expanduser(path)
    file, _, split_name = path.rpartition("#")
    if os.path.isfile(file) and not os.path.exists(path):
        return pathlib.Path(file), split_name
    return pathlib.Path(path), ""
