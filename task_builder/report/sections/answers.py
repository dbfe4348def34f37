"""The report's first screen: five questions, answered for a reader who does not know what ε is."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from task_builder.privacy.figures import at_most, exactly
from task_builder.privacy.history import EXACT_METRICS, FORMAT, SAMPLING
from task_builder.privacy.plan import Unit
from task_builder.proto.privacy_report_pb2 import TaskRecord
from task_builder.proto.report_pb2 import TaskReport
from task_builder.proto.spec_pb2 import TaskMode
from task_builder.report.render.blocks import counted
from task_builder.report.sections.task_facts import is_silent
from task_builder.report.statement.nouns import Nouns, nouns_of, plural
from task_builder.report.statement.verdict import has_guarantee, is_sampled, unit_of
from task_builder.targets import targets_named

_MOST_NAMES = 15
_RESULTS = {TaskMode.EVAL_ONLY: "the results", TaskMode.STATISTICS: "the statistics"}
_SCORES = "accuracy figures"


@dataclasses.dataclass(frozen=True)
class Answer:
    question: str
    text: str = ""
    points: Sequence[str] = ()


def answers(report: TaskReport) -> list[Answer]:
    if not has_guarantee(report) or _has_condition(report, FORMAT):
        return []
    nouns = nouns_of(report)
    return [
        Answer("Who is protected?", " ".join(filter(None, (_who(report, nouns), _data(report))))),
        Answer("From whom?", _from_whom(report, nouns)),
        Answer("How strongly?", _how_strongly(report, nouns)),
        Answer(f"What leaves a {nouns.sender}?", _what_leaves(report, nouns)),
        Answer("What must be true?", points=list(_what_must_be_true(report, nouns))),
    ]


def _has_condition(report: TaskReport, field: str) -> bool:
    return any(each.field == field for each in report.privacy.conditions)


def _counted_before(report: TaskReport) -> list[TaskRecord]:
    """The earlier tasks that the odds include."""
    privacy = report.privacy
    return [] if privacy.why_no_total else [each for each in privacy.tasks[:-1] if not each.public_data]


def _is_drawn(report: TaskReport) -> bool:
    """Whether the odds count on this task's sampling."""
    own = report.privacy.tasks[-1:]
    is_counted = any((each.unconditional_cost if each.conditions else each.cost).sampled for each in own)
    return is_sampled(report) and is_counted and not _has_condition(report, SAMPLING)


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
    return (
        f"Each {sender}, with all of its data. A person with data on two {nouns.senders} is protected less."
    )


def _data(report: TaskReport) -> str:
    features = report.example_schema
    inputs = [each.name for each in report.columns] or [
        each.name for each in features if not (each.is_label or each.is_person or each.is_weight)
    ]
    inputs += [each.name for each in features if each.is_weight]
    labels = (
        [report.task.label_column] if report.task.label_column else [e.name for e in features if e.is_label]
    )
    if (inputs, labels) == (["x"], ["y"]):  # These default names tell a reader nothing.
        return "The task reads each stored example's input, to predict its label."
    aim = f", to predict {_listed(labels)}" if labels and report.task.mode != TaskMode.STATISTICS else ""
    return f"The task reads {_listed(inputs)}{aim}." if inputs else ""


def _from_whom(report: TaskReport, nouns: Nouns) -> str:
    results, excepted = _RESULTS.get(report.task.mode, "the model at any stage"), []
    if _has_condition(report, EXACT_METRICS):
        excepted.append(f"anyone who sees the {_SCORES}, which are exact")
    elif report.task.mode not in _RESULTS:
        results += f", or its {_SCORES}"
    others = f"the other {nouns.senders}, and anyone who sees {results}"
    if unit_of(report).within_a_site:
        others = f"the server's operator, {others}"
        excepted.insert(0, f"a {nouns.sender} that holds the {nouns.protected}'s data")
    elif report.privacy.keyholder_key:
        others = f"the server's operator, the keyholder (a separate party that unlocks only totals), {others}"
        excepted.insert(0, "the operator and the keyholder, if the two pool what they hold")
    else:
        excepted.insert(
            0, f"the server's operator, who could work out a {nouns.sender}'s data from its upload"
        )
    return f"Protected from {others}. Not protected from {'; or from '.join(excepted)}."


def _how_strongly(report: TaskReport, nouns: Nouns) -> str:
    privacy = report.privacy
    if not privacy.HasField("odds"):
        return "No odds can be given for this bundle. Build it again."
    odds, who, earlier = privacy.odds, nouns.protected, _counted_before(report)
    guess, found = (math.ceil(100 * each) for each in (odds.best_guess, odds.most_found))
    # Sampling hides those who are in the population. One who is known to have been drawn is easier to find.
    state = "available" if _is_drawn(report) or any(each.cost.sampled for each in earlier) else "used"
    state = "in the data set" if unit_of(report).within_a_site else state
    text = f"Someone who knows all the other data tries to tell whether one {who}'s data was {state}. "
    if guess >= 100:
        text += "This guarantee is too weak to stop that: they may be right almost every time."
    else:
        text += (
            f"Starting from 50:50, they guess right at most {guess} times in 100; a coin gets 50. If they wrongly "
            f"flag only {100 * odds.false_alarms:g} in 100 whose data was not {state}, they find at most {found} "
            f"in 100 whose data was {state}."
        )
    text += f" The technical measure, where less is stronger, is ε = {at_most(_holding_epsilon(report))}"
    text += ", with the earlier tasks" * bool(earlier)
    text += ", without the condition above" * any(not each.unbounded for each in privacy.conditions)
    budget = privacy.total_target_epsilon if earlier else privacy.target_epsilon
    text += f"; the task's author set a limit of {exactly(budget)}." if budget else "."
    if any(each.unbounded for each in privacy.conditions):
        text += " These figures do not cover what is named above."
    return f"{text} General patterns among many {plural(who)} are not hidden."


def _holding_epsilon(report: TaskReport) -> float:
    """Of what the odds are for."""
    privacy = report.privacy
    names = ("unconditional_total_epsilon", "unconditional_epsilon", "total_epsilon", "epsilon")
    return next(getattr(privacy, name) for name in names if privacy.HasField(name))


def _what_leaves(report: TaskReport, nouns: Nouns) -> str:
    sent = "changes to the model" + f", and {_SCORES}" * (not is_silent(report))
    if report.task.mode == TaskMode.EVAL_ONLY:
        sent = _SCORES
    elif report.task.mode == TaskMode.STATISTICS:
        finds_words = any(each.finds_words for each in report.columns)
        sent = "counts and sums" + ", and which words or parts of words it holds" * finds_words
    if unit_of(report).within_a_site:
        how = f"The {nouns.sender} adds random noise to them before the server sees them."
    elif report.privacy.keyholder_key:
        how = "They are scrambled, so only the total over all devices can be read, with random noise in it."
    else:
        how = "The server reads them, and adds random noise to their total."
    if _has_condition(report, EXACT_METRICS):
        how += f" The {_SCORES} get no noise."
    return (
        f"No whole records, but {sent}, worked out from its data. {how} Which {nouns.senders} take part, and how long "
        "each takes, is not hidden from the server, and can show how much data each has."
    )


def _what_must_be_true(report: TaskReport, nouns: Nouns) -> Iterator[str]:
    privacy, sender, who = report.privacy, nouns.sender, nouns.protected
    if unit_of(report).within_a_site:
        yield f"Whoever built this job is honest, and each {sender} approves exactly this job."
        secret = f", and does not disclose which {plural(who)} it picked at random" * _is_drawn(report)
        yield f"Each {sender} preserves its log of the training that it has done{secret}."
        if most := privacy.records.sites_per_person:
            yield f"Each {who} has one id, and has records at no more than {counted(most, sender)}."
        yield f"No record's values were worked out from another {who}'s."
    else:
        if privacy.keyholder_key:
            yield "The keyholder has checked this task, shares no key or noise, and never sees an upload."
            yield "The app works as described, and accepts only this keyholder. The method has had no outside audit."
            yield "Each device preserves its log of the times that it joined. One that loses it may join too often."
        else:
            has_server = any(each.server for each in targets_named(report.task.targets))
            limits = "as built" if has_server else f"keeps its limits on how often a {sender} joins"
            yield f"The operator runs this task once, {limits}, and discloses no file or upload."
            yield f"Each {sender} has one identity."
        yield f"What a {sender} holds does not affect whether or when it joins."
        if _is_drawn(report):
            yield f"Each round draws its {nouns.senders} at random. One that is known to be drawn is protected less."
    public = [each.name for each in privacy.tasks[:-1] if each.public_data]
    if _counted_before(report):
        also = ", and used secure aggregation too, for any of this to hold against the operator"
        yield f"Each earlier task met its own report's conditions{also * bool(privacy.keyholder_key)}."
    if public:
        yield f"Only public data was read by {_listed(public)}."
    unlisted = "unlisted" if privacy.tasks[1:] else "other"
    yield f"The starting model and the settings hold no private data, and no {unlisted} task uses this data."
