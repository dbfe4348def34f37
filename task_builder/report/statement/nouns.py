"""What a task calls those who take part in it."""

import dataclasses
import re

from task_builder.privacy.plan import Unit
from task_builder.proto.report_pb2 import TaskReport
from task_builder.report.statement.verdict import unit_of
from task_builder.targets import targets_named
from task_builder.targets.target import participant, reported_targets

# A column's name gives the noun only if it holds one of these. Each starts with a consonant, and takes an s.
_SITES = ("hospital", "clinic", "practice", "centre", "center", "school", "bank", "lab")
_PEOPLE = ("patient", "customer", "student", "member", "donor", "subject")


@dataclasses.dataclass(frozen=True)
class Nouns:
    sender: str  # Such as "device" or "hospital".
    protected: str  # The same, or "record", or such as "patient".

    @property
    def senders(self) -> str:
        return plural(self.sender)


def plural(noun: str) -> str:
    return " or ".join("people" if each == "person" else f"{each}s" for each in noun.split(" or "))


def nouns_of(report: TaskReport) -> Nouns:
    task, unit = report.task, unit_of(report)
    sender = participant(reported_targets(targets_named(task.targets)))
    if sender == "site" or unit.within_a_site:
        sender = _named_in(task.client_column, _SITES) or "site"
    if unit is Unit.PERSON:
        return Nouns(sender, _named_in(task.person_column, _PEOPLE) or "person")
    return Nouns(sender or "device", "record" if unit is Unit.RECORD else sender or "device")


def _named_in(column: str, nouns: tuple[str, ...]) -> str:
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", column)]
    return next((noun for noun in nouns if noun in words), "")
