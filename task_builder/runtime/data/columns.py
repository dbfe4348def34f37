"""Finds each feature among a file's column names."""

import collections
import dataclasses
import re
import unicodedata
from collections.abc import Sequence

from ..schema import ExampleSchema, Feature
from .errors import DataError, listed, quoted
from .examples import size_of

_USUAL_LABEL_NAMES = ("label", "target")
_UNNAMED = re.compile(r"(unnamed:_?[0-9]+)?")  # As pandas writes its index, and reads it back.


@dataclasses.dataclass(frozen=True)
class ClientColumn:
    name: str
    required: bool  # If not, its values are ignored, but it is still no input of the model.


@dataclasses.dataclass(frozen=True)
class Columns:
    features: tuple[Sequence[int], ...]  # In the order of schema.features.
    client: int | None


def _words(name: str) -> str:
    return re.sub(r"[\s_\-\ufeff\u200b]+", "_", unicodedata.normalize("NFKC", name).casefold()).strip("_")


class Names:
    """A header's cells, or an archive's arrays. Case, spaces, - and _ matter only between two candidates."""

    def __init__(self, names: Sequence[str], noun: str) -> None:
        self.names, self._noun = names, noun
        self.words = [_words(name) for name in names]

    def matches(self, name: str) -> list[int]:
        letters = _words(name).replace("_", "")
        exact = [i for i, each in enumerate(self.names) if each.strip() == name]
        return exact or [i for i, each in enumerate(self.words) if each.replace("_", "") == letters]

    def find(self, name: str) -> int | None:
        found = self.matches(name)
        if len(found) > 1:
            places = " and ".join(str(i + 1) for i in found[:2])
            raise DataError(f"{self._noun}s {places} are both named {quoted(name)}; rename one")
        return found[0] if found else None

    def find_feature(self, feature: Feature, schema: ExampleSchema) -> int | None:
        """Finds it by name. A label that the model calls y may go by a more usual one."""
        found = self.find(feature.name)
        if found is None and feature == schema.label and feature.name == "y":
            usual = [i for name in _USUAL_LABEL_NAMES for i in self.matches(name)]
            return usual[0] if len(usual) == 1 else None
        return found

    def find_client(self, client: ClientColumn) -> int | None:
        found = self.find(client.name)
        if found is None and client.required:
            raise DataError(
                f"{self.lacks(client.name)}; name the {self._noun} that says whose example each row is, "
                "or have pooled data split into clients"
            )
        return found

    def lacks(self, name: str) -> str:
        return f"there is no {self._noun} {quoted(name)} among {listed(self.names)}"


def find_columns(header: Names, schema: ExampleSchema, client: ClientColumn) -> Columns:
    """Raises a DataError without a place."""
    client_index = header.find_client(client)
    found: dict[Feature, Sequence[int]] = {}
    for feature in schema.features:
        if size_of(feature) == 1 and (index := header.find_feature(feature, schema)) is not None:
            found[feature] = [index]
    # The label first, so that the columns left for x are known.
    for feature in (schema.label, *schema.inputs):
        if feature not in found:
            taken = {client_index, *(i for indices in found.values() for i in indices)}
            free = [
                i for i, words in enumerate(header.words) if i not in taken and not _UNNAMED.fullmatch(words)
            ]
            takes_the_rest = schema.inputs == (feature,) and feature.name == "x"
            found[feature] = _vector_columns(header, feature, free, takes_the_rest)
    ((busiest, uses),) = collections.Counter(i for indices in found.values() for i in indices).most_common(1)
    if uses > 1:
        raise DataError(
            f"the column {quoted(header.names[busiest])} fits two features; use their exact names"
        )
    return Columns(
        tuple(found[feature] for feature in schema.features), client_index if client.required else None
    )


def _vector_columns(header: Names, feature: Feature, free: list[int], takes_the_rest: bool) -> list[int]:
    size, name = size_of(feature), feature.name
    pattern = re.compile(re.escape(_words(name)) + r"[_.\[]?([0-9]{1,9})\]?")
    numbered = sorted((int(match[1]), i) for i in free if (match := pattern.fullmatch(header.words[i])))
    if [number for number, _ in numbered] in (list(range(size)), list(range(1, size + 1))):
        return [i for _, i in numbered]
    others = listed([header.names[i] for i in free])
    if takes_the_rest and len(free) == size:
        # Coordinates named x, y and z beside a label would otherwise train on the wrong column.
        if doubtful := [header.names[i] for i in free if header.words[i] in _USUAL_LABEL_NAMES]:
            raise DataError(
                f"the column {quoted(doubtful[0])} would be an input, not the label; "
                f"name the inputs x0 to x{size - 1} and the label y"
            )
        return free
    if takes_the_rest:
        raise DataError(
            f"the model's input takes {size} values, but there are {len(free)} columns beside the "
            f"label and the client ({others}); leave exactly {size}, or name the inputs x0 to x{size - 1}"
        )
    if size == 1:
        raise DataError(f"{header.lacks(name)}; add it, or rename the column that holds it")
    raise DataError(
        f"{quoted(name)} takes {size} values, so it needs the columns {name}_0 to {name}_{size - 1}, "
        f"each once; the unused columns are {others}"
    )
