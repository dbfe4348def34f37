"""The report's first screen: five questions, answered for a reader who does not know what ε is."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from task_builder.privacy.figures import at_most
from task_builder.privacy.history import EXACT_METRICS
from task_builder.privacy.plan import Unit
from task_builder.proto.privacy_report_pb2 import PrivacyReport
from task_builder.proto.report_pb2 import TaskReport
from task_builder.proto.spec_pb2 import TaskMode
from task_builder.report.render.blocks import counted
from task_builder.report.sections.task_facts import is_silent
from task_builder.report.statement.nouns import Nouns, nouns_of, plural
from task_builder.report.statement.verdict import has_guarantee, has_total, is_sampled, unit_of

_MOST_NAMES = 15
_RESULTS = {TaskMode.EVAL_ONLY: "the results", TaskMode.STATISTICS: "the statistics"}
_SCORES = "figures of how well the model does"


@dataclasses.dataclass(frozen=True)
class Answer:
    question: str
    text: str = ""
    points: Sequence[str] = ()


def answers(report: TaskReport) -> list[Answer]:
    if not has_guarantee(report):
        return []
    nouns = nouns_of(report)
    return [
        Answer("Who is protected?", " ".join(filter(None, (_who(report, nouns), _data(report))))),
        Answer("From whom?", _from_whom(report, nouns)),
        Answer("How strongly?", _how_strongly(report, nouns)),
        Answer(f"What leaves a {nouns.sender}?", _what_leaves(report, nouns)),
        Answer("What must be true?", points=list(_what_must_be_true(report, nouns))),
    ]


def _listed(names: Sequence[str]) -> str:
    if len(names) > _MOST_NAMES:
        names = [*names[: _MOST_NAMES - 1], f"{len(names) - _MOST_NAMES + 1:,} more"]
    return " and ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))


def _who(report: TaskReport, nouns: Nouns) -> str:
    sites, sender = [each.name for each in report.privacy.records.sites], nouns.sender
    place = f"at {_listed(sites)}" if sites else f"at each {sender}"
    match unit_of(report):
        case Unit.PERSON:
            return f"Each {nouns.protected} {place}, with all of their records."
        case Unit.RECORD:
            return f"Each single record {place}. A person with several records is protected less."
    return f"Each {sender}, with all of its data. A person whose data is on several is protected less."


def _data(report: TaskReport) -> str:
    features = report.example_schema
    inputs = [each.name for each in report.columns] or [
        each.name for each in features if not (each.is_label or each.is_person or each.is_weight)
    ]
    inputs += [each.name for each in features if each.is_weight]
    labels = (
        [report.task.label_column] if report.task.label_column else [e.name for e in features if e.is_label]
    )
    aim = f", to predict {_listed(labels)}" if labels and report.task.mode != TaskMode.STATISTICS else ""
    return f"The task reads {_listed(inputs)}{aim}." if inputs else ""


def _from_whom(report: TaskReport, nouns: Nouns) -> str:
    results = _RESULTS.get(report.task.mode, "the model, in any round, or its scores")
    everyone = f"From the other {nouns.senders}, and from anyone who sees {results}."
    if unit_of(report).within_a_site:
        own = f"the {nouns.protected}'s own {nouns.sender}, which holds the data"
        return f"From whoever runs the server. {everyone} Not from {own}."
    if report.privacy.keyholder_key:
        return (
            "From whoever runs the server, and from the keyholder, a second party that unlocks only sums. "
            f"{everyone} Not from the server's operator and the keyholder working together."
        )
    return (
        f"{everyone} Not from whoever runs the server: they see what each {nouns.sender} sends, and could work "
        "out its data from that."
    )


def _how_strongly(report: TaskReport, nouns: Nouns) -> str:
    privacy = report.privacy
    if not privacy.HasField("odds"):
        return "No odds can be given for this bundle. Build it again."
    odds, who = privacy.odds, nouns.protected
    guess, found = (math.ceil(100 * each) for each in (odds.best_guess, odds.most_found))
    text = f"Suppose that someone knows all the other data, and tries to tell whether one {who}'s data was used. "
    if guess >= 100:
        text += "This guarantee is too weak to stop that: they may be right almost every time."
    else:
        text += (
            f"If yes and no are equally likely, they are right at most {guess} times in 100, where a coin gets 50. "
            f"If they allow {100 * odds.false_alarms:g} false alarm in 100, they find at most {found} in 100 of the "
            f"{plural(who)} whose data was used."
        )
    text += f" This is ε = {at_most(_holding_epsilon(report))}"
    if has_total(report) and not all(task.public_data for task in privacy.tasks[:-1]):
        text += ", with the earlier tasks"
    if any(not each.unbounded for each in privacy.conditions):
        text += ", without the condition above"
    if any(each.unbounded for each in privacy.conditions):
        text += ", and does not cover what is named above"
    return f"{text}. What many {plural(who)} have in common is not hidden."


def _holding_epsilon(report: TaskReport) -> float:
    """Of what the odds are for."""
    privacy = report.privacy
    names = ("unconditional_total_epsilon", "unconditional_epsilon", "total_epsilon", "epsilon")
    return next(getattr(privacy, name) for name in names if privacy.HasField(name))


def _what_leaves(report: TaskReport, nouns: Nouns) -> str:
    privacy = report.privacy
    sent = {TaskMode.EVAL_ONLY: _SCORES, TaskMode.STATISTICS: "counts and sums of its data"}.get(
        report.task.mode,
        "changes to the model that it works out from its data" + f", and {_SCORES}" * (not is_silent(report)),
    )
    if unit_of(report).within_a_site:
        how = "It adds random noise to them first."
    elif privacy.keyholder_key:
        how = "They leave masked. Only their sum can be read, once random noise is in it."
    else:
        how = f"The server adds up what all {nouns.senders} send, and adds random noise to the sum."
    if any(each.field == EXACT_METRICS for each in privacy.conditions):
        how += f" The {_SCORES} get no noise."
    return (
        f"No raw data. It sends {sent}. {how} The server also sees when it takes part, and how long it takes."
    )


def _what_must_be_true(report: TaskReport, nouns: Nouns) -> Iterator[str]:
    privacy, sender = report.privacy, nouns.sender
    if unit_of(report).within_a_site:
        yield f"Each {sender} approves exactly this job, trusts its builder, and keeps its log of the rounds run."
        yield _one_identity(privacy.records, nouns)
    elif privacy.keyholder_key:
        yield "The operator and the keyholder do not work together, and the keyholder has checked this task."
        yield "The app's code is honest, and accepts only this keyholder. No outsider has audited that code."
        yield "A device keeps its log of the rounds that it joined. One whose storage is cleared is protected less."
    else:
        yield f"The operator runs this task once, as built, and keeps its files and what {nouns.senders} send secret."
        yield f"Each {sender} has one identity, and whether it takes part does not depend on its data."
        if is_sampled(report):
            yield f"Each round draws its {nouns.senders} at random, and who was drawn stays secret."
    yield "The starting model and the settings hold no private data."
    yield f"No {'unlisted' if privacy.tasks[1:] else 'other'} task uses this data. Each one would add to the risk."


def _one_identity(records: PrivacyReport.Records, nouns: Nouns) -> str:
    if not records.sites_per_person:
        return "No record's values were worked out from other records."
    most = counted(records.sites_per_person, nouns.sender)
    return f"Each {nouns.protected} has one id of their own, and is at no more than {most}."
