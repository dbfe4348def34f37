"""Finds each feature among a file's column names."""

import collections
import dataclasses
import re
from collections.abc import Container, Iterable, Sequence

from ..data_settings import DataSettings, folded
from ..schema import ExampleSchema, Feature
from .errors import DataError, listed, quoted, spec_string
from .examples import size_of

USUAL_CLIENT_NAME = "client"
USUAL_LABEL_NAMES = ("label", "target")
USUAL_WEIGHT_NAMES = ("sample_weight", "sample_weights", "example_weight", "instance_weight")
# As pandas, R, Spark and spreadsheets name a column that only numbers the rows.
_INDEX = re.compile(r"(unnamed:_?[0-9]+|index(_level_[0-9]+)?|level_0|idx|id|row_?(id|names?|num|number)|#)?")


@dataclasses.dataclass(frozen=True)
class Wanted:
    """What is to be read from a table."""

    schema: ExampleSchema
    settings: DataSettings
    needs_clients: bool  # If not, the client column may be absent, but it is still no input of the model.
    client_flag: str = ""  # It replaces the spec's client column, which is no input either.
    by_name: bool = False  # Whether inputs that only their position identifies are refused.

    @property
    def client_column(self) -> str:
        return self.client_flag or self.settings.client_column or USUAL_CLIENT_NAME

    @property
    def names(self) -> list[str]:
        labels = (self.settings.of_label(label.name).name for label in self.schema.labels)
        stated = [self.client_column, *labels, *self.settings.input_columns]
        stated += [column.name for column in self.settings.columns]
        return [*filter(None, stated), *(feature.name for feature in self.schema.features)]


@dataclasses.dataclass(frozen=True)
class Columns:
    features: tuple[Sequence[int], ...]  # In the order of schema.features.
    client: int | None
    by_position: bool  # The model's one input took the columns that were left, whatever their names.


def _words(name: str) -> str:
    return re.sub(r"[\s_\-\ufeff\u200b]+", "_", folded(name)).strip("_")


class Names:
    """A header's cells, or an archive's arrays. Case, spaces, - and _ matter only between two candidates."""

    def __init__(
        self,
        names: Sequence[str],
        noun: str,
        *,
        lists: Container[int] = (),
        indices: Container[int] = (),
        of_arrays: bool = False,
    ) -> None:
        self.names, self.noun, self.lists, self.of_arrays = names, noun, lists, of_arrays
        self.words = [_words(name) for name in names]
        self.indices = {i for i, words in enumerate(self.words) if i in indices or _INDEX.fullmatch(words)}
        self._by_letters = collections.defaultdict(list)
        for index, words in enumerate(self.words):
            self._by_letters[words.replace("_", "")].append(index)

    def matches(self, name: str) -> list[int]:
        alike = self._by_letters.get(_words(name).replace("_", ""), [])
        return [i for i in alike if self.names[i].strip() == name] or alike

    def find(self, name: str) -> int | None:
        found = self.matches(name)
        if len(found) > 1:
            places = " and ".join(str(i + 1) for i in found[:2])
            raise DataError(f"{self.noun}s {places} are both named {quoted(name)}; rename one")
        return found[0] if found else None

    def require(self, name: str, way_out: str) -> int:
        if (found := self.find(name)) is None:
            raise DataError(f"{self.lacks(name)}; {way_out}")
        return found

    def lacks(self, name: str) -> str:
        return f"there is no {self.noun} {quoted(name)} among {self.listed(range(len(self.names)))}"

    def listed(self, columns: Iterable[int]) -> str:
        return listed([self.names[i] for i in columns])

    def numbered(self, name: str, columns: Iterable[int]) -> list[tuple[int, int]]:
        """Each of these columns that has the name and a number, after that number, in order."""
        pattern = re.compile(re.escape(_words(name)) + r"[_.\[]?([0-9]{1,9})\]?")
        return sorted((int(match[1]), i) for i in columns if (match := pattern.fullmatch(self.words[i])))


def find_columns(header: Names, wanted: Wanted) -> Columns:
    """Raises a DataError without a place."""
    schema, settings = wanted.schema, wanted.settings
    client = header.find(wanted.client_column)
    if client is None and header.of_arrays and not wanted.client_flag:
        client = header.find(USUAL_CLIENT_NAME)
    if client is None and wanted.needs_clients:
        raise DataError(
            f"{header.lacks(wanted.client_column)}; name the {header.noun} that says whose example each row is "
            'with data { client_column: "NAME" } in the spec or with --client_column, or pool the rows with --split'
        )
    raw = {
        name: [header.require(column.name, "correct data.columns in the spec") for column in columns]
        for name, columns in settings.raw_columns(schema).items()
    }
    named = ((f, raw.get(f.name) or _named_columns(header, f, wanted)) for f in schema.features)
    found = {feature: columns for feature, columns in named if columns}
    unused = filter(None, [settings.client_column, settings.person_column, *settings.ignore_columns])
    ignored = {client, *(i for name in unused for i in header.matches(name))}
    by_position = False
    # The inputs last, so that the columns left for x are known.
    for feature in (*schema.features[len(schema.inputs) :], *schema.inputs):
        if feature not in found:
            taken = ignored.union(*found.values())
            free = [i for i in range(len(header.names)) if i not in taken]
            if numbered := _numbered_columns(header, feature, free):
                found[feature] = numbered
            elif schema.inputs == (feature,) and feature.name == "x":
                found[feature], by_position = _the_rest(header, feature, free, settings), True
            else:
                raise _absent(header, feature, free, schema)
    used = [i for feature, columns in found.items() if feature.name not in raw for i in columns]
    ((busiest, uses),) = collections.Counter([*used, *set().union(*raw.values())]).most_common(1)
    if uses > 1:
        raise DataError(
            f"the {header.noun} {quoted(header.names[busiest])} fits two features; use their exact names"
        )
    return Columns(tuple(found[feature] for feature in schema.features), client, by_position)


def why_sites_refuse(inputs: Sequence[str]) -> str:
    """For inputs that were taken by position. No site sees another's header, so nobody would notice two orders."""
    return (
        f"the spec does not name the inputs, {listed(inputs)}, and a site takes columns only by name; check their "
        f"order, add data {{ input_columns: [{', '.join(map(spec_string, inputs))}] }} to the spec, and build again"
    )


def _named_columns(header: Names, feature: Feature, wanted: Wanted) -> list[int]:
    """The columns that the spec names for the feature, or else the one that has the feature's own name."""
    if feature == wanted.schema.weight:
        return [header.require(feature.name, "correct data.weight_column in the spec")]
    if feature == wanted.schema.person:
        return [header.require(feature.name, "correct data.person_column in the spec")]
    is_label, label = feature in wanted.schema.labels, wanted.settings.of_label(feature.name)
    field, stated = "data.input_columns", wanted.settings.input_columns
    if is_label:
        field, stated = label.field, (label.name,) if label.name else ()
    own = [i for i in header.matches(feature.name) if size_of(feature) == 1 or i in header.lists]
    if stated:
        is_prepared = own and (header.of_arrays or (own[0] in header.lists and not is_label))
        if any(map(header.matches, stated)) or not is_prepared:
            columns = [header.require(name, f"correct {field} in the spec") for name in stated]
            is_one_list = len(columns) == 1 and columns[0] in header.lists
            if not (is_label or is_one_list or len(columns) == size_of(feature)):
                raise DataError(
                    f"the model's input takes {size_of(feature)} values, but {field} names {len(columns)}"
                )
            return columns
    if own:
        return [header.require(feature.name, "")]
    if is_label and feature.name == "y":
        usual = [i for name in USUAL_LABEL_NAMES for i in header.matches(name)]
        if len(usual) == 1 and (size_of(feature) == 1 or usual[0] in header.lists or label.class_names):
            return usual
    # One column of class names stands for a whole one-hot label.
    return header.matches(feature.name)[:1] if is_label and label.class_names else []


def _numbered_columns(header: Names, feature: Feature, free: list[int]) -> list[int]:
    """Empty if the feature's columns are not numbered. If most are, a gap is an error."""
    size, name = size_of(feature), feature.name
    numbered = header.numbered(name, free)
    numbers = [number for number, _ in numbered]
    if numbers in (list(range(size)), list(range(1, size + 1))):
        return [i for _, i in numbered]
    first = int(0 not in numbers)
    expected = set(range(first, first + size))
    if 2 * len(expected.intersection(numbers)) > size and (gaps := expected.difference(numbers)):
        raise DataError(
            f"{name}{min(gaps)} is missing: {quoted(name)} takes {size} values, {name}{first} to "
            f"{name}{first + size - 1}; add that {header.noun}, or list the ones to read in the spec, with "
            'data { input_columns: ["NAME", "NAME"] }'
        )
    return []


def _the_rest(header: Names, feature: Feature, free: list[int], settings: DataSettings) -> list[int]:
    size = size_of(feature)
    indices = [i for i in free if i in header.indices and header.words[i]]
    free = [i for i in free if i not in header.indices]
    if len(lists := [i for i in free if i in header.lists]) == 1 and (size > 1 or len(free) == 1):
        return lists
    if len(free) == size:
        # Coordinates named x, y and z beside a label would otherwise train on the wrong column.
        doubtful = [header.names[i] for i in free if header.words[i] in USUAL_LABEL_NAMES]
        if doubtful and not settings.label_column:
            raise DataError(
                f"the {header.noun} {quoted(doubtful[0])} would be an input, not the label; add "
                f"data {{ label_column: {spec_string(doubtful[0])} }} to the spec, or name the label there"
            )
        return free
    way_out = 'name those that are not inputs in the spec, with data { ignore_columns: ["NAME"] }'
    if lists:
        way_out = 'name the one to read in the spec, with data { input_columns: ["NAME"] }'
    elif len(free) < size:
        way_out = f"add the {header.noun}s that are missing"
        if len(free) + len(indices) == size:
            names = ", ".join(spec_string(header.names[i]) for i in sorted(free + indices))
            way_out = (
                f"{header.listed(indices)} is left out as an index; if it is an input, add "
                f"data {{ input_columns: [{names}] }} to the spec"
            )
    raise DataError(
        f"the model's input takes {size} values, but there are {len(free)} {header.noun}s beside the "
        f"label and the client ({header.listed(free)}); {way_out}"
    )


def _absent(header: Names, feature: Feature, free: list[int], schema: ExampleSchema) -> DataError:
    size, name = size_of(feature), feature.name
    if size == 1 or header.of_arrays:
        way_out = f"add it, or rename the {header.noun} that holds it"
        if feature in schema.labels and schema.more_labels:
            line = f'model {{ outputs {{ name: {spec_string(name)} label_column: "NAME" }} }}'
            way_out = f"name that label's {header.noun} in the spec, with {line}"
        elif feature == schema.label:
            way_out = f'name the label\'s {header.noun} in the spec, with data {{ label_column: "NAME" }}'
        return DataError(f"{header.lacks(name)}; {way_out}")
    one_hot = (
        '; for one column of classes, add data { label_column: "NAME" } and model { class_names: [...] }'
    )
    return DataError(
        f"{quoted(name)} takes {size} values, so it needs the columns {name}_0 to {name}_{size - 1}, "
        f"each once; the unused columns are {header.listed(free)}{one_hot * (schema.labels == (feature,))}"
    )
