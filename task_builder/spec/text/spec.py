"""A spec as it was read, with the place of each field and what went wrong, and as it is written."""

import dataclasses
import pathlib
from collections.abc import Iterable, Mapping

from google.protobuf import text_format

from task_builder.proto import spec_pb2
from task_builder.spec.text.schema import enclosing_paths
from task_builder.spec.text.source import Source
from task_builder.support.diagnostics import Diagnostic, Location, printable


@dataclasses.dataclass(frozen=True)
class Spec:
    config: spec_pb2.TaskConfig  # Lacks whatever could not be read: trust it only if there are no problems.
    name: str
    folder: pathlib.Path | str  # What model.path is relative to. A str is a gs:// URL.
    sha256: str
    problems: tuple[Diagnostic, ...] = ()
    has_syntax_errors: bool = False
    # The paths of fields that the user meant to set. Nothing more is said about them, or about their insides.
    unreadable: frozenset[str] = frozenset()
    source: Source | None = dataclasses.field(default=None, repr=False)  # None for a binary message.
    offsets: Mapping[str, int] = dataclasses.field(default_factory=dict, repr=False)  # By field path.
    # Written as JSON's null.
    nulls: Mapping[str, Location] = dataclasses.field(default_factory=dict, repr=False)

    def locate(self, diagnostic: Diagnostic) -> Diagnostic:
        """Points a diagnostic at its field, or else at the nearest block round it that the spec has.

        One that has a location already, or is about no field, keeps its place.
        """
        location = diagnostic.location
        if location is None and diagnostic.field:
            written = next((path for path in enclosing_paths(diagnostic.field) if path in self.offsets), None)
            source = self.source
            location = source.location(self.offsets[written]) if source and written else Location(self.name)
        message, help = (
            "\n".join(map(printable, text.split("\n"))) for text in (diagnostic.message, diagnostic.help)
        )
        return dataclasses.replace(diagnostic, message=message, help=help, location=location)


def format_spec(config: spec_pb2.TaskConfig, notes: Iterable[str] = ()) -> str:
    """Text that reads back as the same message, with each note as a comment at the top."""
    comments = "".join(f"# {printable(note)}\n" for note in notes)
    return comments + text_format.MessageToString(config, as_utf8=True, use_short_repeated_primitives=True)
