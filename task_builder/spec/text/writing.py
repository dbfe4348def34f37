"""Where `plan` and `tune` put the spec that they changed."""

import dataclasses
import hashlib
import os
import pathlib

from task_builder.spec.text.editing import SEAL, Changes, TextForm, edited, is_text
from task_builder.spec.text.reading import OTHER_LANGUAGES, read_spec
from task_builder.spec.text.spec import Spec
from task_builder.support.diagnostics import InputError
from task_builder.support.user_files import Destination, PathLike, file_path, user_path


@dataclasses.dataclass(frozen=True)
class SpecOutput:
    """It replaces the spec itself, or a copy that the same command made of that spec and that nobody has edited.

    Such a copy is known by its last line, so only text can be one.
    """

    destination: Destination
    spec: Spec
    command: str
    in_place: bool

    @classmethod
    def claim(cls, given: PathLike, spec: Spec, source: object, command: str) -> "SpecOutput":
        """`source` is what `spec` was read from."""
        path = file_path(given, "--output")
        if path.suffix.lower() in OTHER_LANGUAGES:
            raise InputError.of(
                "a spec is written as .textproto, .json or .binpb", "choose another --output", at=path
            )
        is_path = isinstance(source, str | os.PathLike)
        in_place = is_path and os.path.realpath(user_path(str(source))) == os.path.realpath(path)

        def objection(target: pathlib.Path) -> str:
            try:
                found = read_spec(target)
            except InputError:
                found = None
            if in_place:
                return "" if found and found.sha256 == spec.sha256 else "it has changed since it was read"
            if not found or found.problems:
                return "it exists already and is not a spec"
            text = found.source.text if found.source else ""
            if text == _sealed(SEAL.sub("", text), spec, command):
                return ""
            return f"it is neither the spec that was read nor an unedited copy that {command} made of it"

        return cls(Destination.claim(path, "--output", "spec", objection), spec, command, in_place)

    @property
    def path(self) -> pathlib.Path:
        return self.destination.path

    def write(self, changes: Changes, note: str) -> None:
        data = edited(self.spec, changes, self.path, note, in_place=self.in_place)
        if is_text(self.path.name) and not self.in_place:
            form = TextForm.of(data)
            data = form.encode(_sealed(form.decode(data).rstrip() + "\n", self.spec, self.command))
        self.destination.write(data)


def _sealed(text: str, origin: Spec, command: str) -> str:
    """Adds the line that SEAL matches. Its digest changes with any edit, and with the spec that was copied."""
    readable = text.encode(errors="surrogateescape").decode(errors="replace")
    parts = (os.path.basename(origin.name), origin.config.population_name, readable)
    digest = hashlib.sha256("\0".join(parts).encode()).hexdigest()[:8]
    return f"{text}# build_task {command} may replace this file, unless it has been edited: {digest}\n"
