"""Writes a spec as text format."""

from collections.abc import Iterable

from google.protobuf import text_format

from task_builder.proto import spec_pb2
from task_builder.spec.wording import printable


def format_spec(config: spec_pb2.TaskConfig, notes: Iterable[str] = ()) -> str:
    """Text that reads back as the same message, with each note as a comment at the top."""
    comments = "".join(f"# {printable(note)}\n" for note in notes)
    return comments + text_format.MessageToString(config, as_utf8=True)
