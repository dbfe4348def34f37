"""What a spec says about reading a table. The simulator and every site get the same record."""

import dataclasses
import json
import os
import pathlib
import unicodedata
from collections.abc import Mapping

_FILE = "data.json"


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataSettings:
    """The spec's `data` block, and its `model.class_names`."""

    label_column: str = ""
    client_column: str = ""
    input_columns: tuple[str, ...] = ()
    ignore_columns: tuple[str, ...] = ()
    fill_missing: Mapping[str, str] = dataclasses.field(default_factory=dict)  # By column.
    class_names: tuple[str, ...] = ()

    def save(self, folder: pathlib.Path) -> None:
        (folder / _FILE).write_text(json.dumps(dataclasses.asdict(self), indent=2) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, folder: pathlib.Path) -> "DataSettings":
        fields = json.loads((folder / _FILE).read_text(encoding="utf-8"))
        fields |= {name: tuple(value) for name, value in fields.items() if isinstance(value, list)}
        return cls(**fields)


def folded(text: str) -> str:
    """The same for two names that differ only in case, spacing or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def locate(path: str | os.PathLike[str]) -> tuple[pathlib.Path, str]:
    """A data path, and the split of a TFF database that follows a # in it, if no file has that whole name."""
    file, _, split_name = os.fspath(path).rpartition("#")
    if os.path.isfile(file) and not os.path.exists(path):
        return pathlib.Path(file), split_name
    return pathlib.Path(path), ""
