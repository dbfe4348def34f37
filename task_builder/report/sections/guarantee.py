"""The privacy statement and the warnings, laid out."""

from task_builder.privacy.figures import at_most, exactly
from task_builder.privacy.plan import Unit
from task_builder.proto.privacy_report_pb2 import PrivacyReport
from task_builder.proto.report_pb2 import TaskReport
from task_builder.proto.spec_pb2 import TaskMode
from task_builder.report.render.blocks import (
    Block,
    Bullets,
    Facts,
    Notice,
    Paragraph,
    Section,
    Table,
    byte_size,
    counted,
)
from task_builder.report.statement.nouns import nouns_of
from task_builder.report.statement.verdict import has_guarantee, is_sampled, unit_of


def conditions(report: TaskReport) -> list[Section]:
    """The rest of the verdict."""
    privacy = report.privacy
    not_covered = list(privacy.not_covered)
    if has_guarantee(report) and not not_covered:
        not_covered = [f"Nothing: every value that leaves {nouns_of(report).senders} is clipped and noised."]
    assumptions = [text for text in (privacy.trust, *privacy.assumptions) if text]
    lists = {"Assumptions": assumptions, "Enforced": list(privacy.enforced), "Not covered": not_covered}
    return [Section(title, [Bullets(items)]) for title, items in lists.items() if items]


def warnings(report: TaskReport) -> Section:
    notices = [
        Notice(entry.message, entry.help, f"{entry.file}:{entry.line}" if entry.line else entry.file)
        for entry in report.diagnostics
    ]
    return Section("Warnings", notices)


def mechanism_line(report: TaskReport) -> str:
    if not has_guarantee(report):
        return ""
    mechanism = report.privacy.mechanism
    if what := {TaskMode.EVAL_ONLY: "metrics", TaskMode.STATISTICS: "tallies"}.get(report.task.mode):
        return f"{mechanism.type}, on {what} that are clipped to a norm of {mechanism.clip_norm:.4g}"
    bands = f"{counted(len(mechanism.band_coefficients), 'band')}, " if mechanism.band_coefficients else ""
    if mechanism.band_bytes:
        bands = f"{bands.removesuffix(', ')} in {byte_size(mechanism.band_bytes)} of the server's memory, "
    return (
        f"{mechanism.type}{' (chosen by AUTO)' if mechanism.chosen_automatically else ''}, {bands}"
        f"{'tuned for the final model, ' * mechanism.tuned_for_final_model}"
        f"{'initial ' if mechanism.HasField('clipped_count_stddev') else ''}"
        f"clip norm {exactly(mechanism.clip_norm)}"
        + f" for each {unit_of(report).value}"
        * unit_of(report).within_a_site
    )


def statement(report: TaskReport) -> Section:
    title, privacy = "The guarantee in detail", report.privacy
    if not has_guarantee(report):
        return Section(title, [])
    mechanism, participation = privacy.mechanism, privacy.participation
    unsampled = ", without sampling" if is_sampled(report) else ""
    count_noise = (
        f"Standard deviation {mechanism.clipped_count_stddev:g}, which leaves a noise multiplier of "
        f"{mechanism.update_noise_multiplier:g} on the update."
    )
    gap = max(participation.gap, participation.groups)
    most = min(participation.max_participations, -(-participation.rounds // max(gap, 1)))
    buffers = zip(mechanism.blt_decays, mechanism.blt_scales, strict=False)
    facts = Facts.known(
        ("Unit of privacy", privacy.unit),
        ("Adjacency", privacy.adjacency),
        ("Mechanism", f"{mechanism_line(report)}. {mechanism.description}"),
        ("Noise", privacy.noise.explanation),
        ("Clipped count", count_noise if mechanism.HasField("clipped_count_stddev") else ""),
        ("Rounds per tree", ", ".join(map(str, mechanism.tree_rounds))),
        ("Band coefficients", ", ".join(f"{each:.4g}" for each in mechanism.band_coefficients)),
        ("BLT decay, scale", "; ".join(f"{decay:.6g}, {scale:.6g}" for decay, scale in buffers)),
        (
            "Participation",
            f"At most {most:,} of {counted(participation.rounds, 'round')}"
            + (f", at least {gap:,} apart." if gap > 1 else "."),
        ),
        ("Steps at a site", _steps(privacy.records, unit_of(report))),
        ("Sites", ", ".join(f"{each.name} ({each.size:,})" for each in privacy.records.sites)),
        ("ε without sampling", _unsampled(report)),
        ("Accountant", privacy.accountant),
        ("ρ (zCDP)", at_most(privacy.rho) + unsampled),
        ("Sensitivity²", at_most(privacy.sensitivity_squared) + unsampled),
    )
    return Section(title, [facts])


def _unsampled(report: TaskReport) -> str:
    if not (is_sampled(report) and unit_of(report).within_a_site):
        return ""
    return (
        f"{at_most(report.privacy.epsilon_without_sampling)}. It does not apply: each site samples in secret. It would "
        "hold even against someone who learnt every draw."
    )


def _steps(records: PrivacyReport.Records, unit: Unit) -> str:
    if not unit.within_a_site:
        return ""
    drawn = f"draws {records.batch_size:,} in {records.records_per_site:,} {unit.plural} on average"
    if records.batch_size == records.records_per_site:
        drawn = f"takes every {unit.value}"
    rows = f", with up to {counted(records.max_examples_per_person, 'row')} of each" * (unit is Unit.PERSON)
    return f"{records.steps_in_a_round:,} in a round, each of which {drawn}{rows}."


def all_tasks(report: TaskReport) -> Section:
    title, tasks = "The total over tasks", report.privacy.tasks
    if len(tasks) < 2:
        return Section(title, [])
    rows = [
        (
            f"{task.name} ({'this task' if index == len(tasks) - 1 else task.id[:8]})",
            "public data"
            if task.public_data
            else "no guarantee"
            if task.no_guarantee
            else at_most(task.epsilon),
            "n/a" if task.no_guarantee else at_most(task.delta),
            at_most(task.total_so_far) if task.HasField("total_so_far") else "none",
        )
        for index, task in enumerate(tasks)
    ]
    flagged = tuple(
        index
        for index, task in enumerate(tasks)
        if (task.no_guarantee or task.conditions) and not task.public_data
    )
    table = Table(("Task", "Its own ε", "At δ", "Total so far"), rows, numeric=(1, 2, 3), flagged=flagged)
    text = report.privacy.why_no_total
    if report.privacy.HasField("total_epsilon"):
        text = f"For someone who took part in all of these. Each total is at δ = {at_most(report.privacy.delta)}."
    return Section(title, [*([Paragraph(text)] if text else []), table])


def noised_metrics(report: TaskReport) -> Section:
    title, metrics = "Noised metrics", report.privacy.metrics
    if not metrics.standard_errors:
        return Section(title, [])
    over = "participants"
    if unit_of(report).within_a_site:
        over = f"{unit_of(report).plural}; the figures for evaluation take each site to hold its stated size for it"
    text = (
        f"{metrics.share * 100:g}% of the budget pays for noise on the metrics, which are means over {over}. "
        "Each standard error is for one round at the report goal, as a share of the metric's range. The loss, and "
        f"any other metric with no bound, is capped at {exactly(metrics.cap)}."
    )
    errors = metrics.standard_errors
    if metrics.HasField("outcome_share"):
        text += f" The outcome's share is taken to be {metrics.outcome_share * 100:g}%, as the spec states."
    elif any(each.HasField("least_outcome_share") for each in errors):
        text += " The spec states no model.outcome_share, so these figures take half of the examples to be positive."
    rows = [
        (
            each.metric,
            _percent(each.training) if each.training else "n/a",
            _percent(each.evaluation) if each.HasField("evaluation") else "n/a",
            "no, the noise makes it useless" if each.useless else _condition(each) or "yes",
        )
        for each in errors
    ]
    flagged = tuple(index for index, each in enumerate(errors) if each.useless)
    table = Table(
        ("Metric", "In training", "In evaluation", "Readable"), rows, numeric=(1, 2), flagged=flagged
    )
    return Section(title, [Paragraph(text), table])


def _condition(error: PrivacyReport.Metrics.Error) -> str:
    if not error.HasField("least_outcome_share"):
        return ""
    return f"only if the outcome's share is over {_percent(error.least_outcome_share)}"


def metrics_noise_line(report: TaskReport) -> str:
    """Each metric's standard error, in the phase where it is least."""
    metrics = report.privacy.metrics
    errors = [
        f"{each.metric} {_percent(min(filter(None, (each.training, each.evaluation)), default=0))}"
        + (" (the noise makes it useless)" if each.useless else "")
        + (f" (if half are positive; readable {_condition(each)})" if _condition(each) else "")
        for each in metrics.standard_errors
    ]
    return (
        f"{metrics.share * 100:g}% of the budget. As a share of the range: {', '.join(errors)}"
        if errors
        else ""
    )


def _percent(share: float) -> str:
    return "over 100%" if share > 1 else f"±{100 * share:.3g}%"


def spending(report: TaskReport, *charts: Block) -> Section:
    spends = report.privacy.epsilon_by_round
    text = "The ε spent if the task stops early. Between two of these rounds, the later figure is the bound."
    if report.privacy.metrics.evaluations:
        text += " Each figure includes all the evaluations."
    if unit_of(report).within_a_site:
        text += " A round that a site ran counts, even if the server did not use it."
    elif is_sampled(report):
        text += (
            " All of them count on sampling; without it, the whole task spends "
            f"ε = {at_most(report.privacy.epsilon_without_sampling)}."
        )
    table = Table(("Rounds", "ε"), [(f"{s.rounds:,}", at_most(s.epsilon)) for s in spends], numeric=(0, 1))
    return Section("ε by round", [Paragraph(text), *charts, table] if spends else [])


def candidate_name(candidate: PrivacyReport.Candidate) -> str:
    sampled = " with sampling" if candidate.sampling == "POISSON" else ""
    return f"{candidate.type}{sampled}{' (in use)' if candidate.chosen else ''}"


def compared_in(report: TaskReport) -> str:
    is_tuned = any(each.HasField("final_model_stddev") for each in report.privacy.comparison)
    return "final model" if is_tuned else "total"


def compared_noise(candidate: PrivacyReport.Candidate) -> float:
    return candidate.final_model_stddev or candidate.largest_prefix_sum_stddev


def comparison(report: TaskReport, *charts: Block) -> Section:
    privacy = report.privacy
    place = compared_in(report)
    harm = (
        "in their running total"
        if place == "total"
        else "that the server's momentum and schedule leave in it"
    )
    text = (
        f"Each mechanism is calibrated to the budget of ε = {exactly(privacy.target_epsilon)}. A model "
        f"accumulates its updates, so what hurts it is the noise {harm}. Less is better."
    )
    if any(c.chosen and c.noise_multiplier != privacy.noise_multiplier for c in privacy.comparison):
        text += f" The task itself has a noise multiplier of {privacy.noise_multiplier:g}."
    rows = [
        (
            candidate_name(candidate),
            f"{candidate.noise_multiplier:g}",
            at_most(compared_noise(candidate)),
            at_most(candidate.max_loss) if candidate.HasField("max_loss") else "n/a",
        )
        for candidate in privacy.comparison
    ]
    table = Table(
        ("Mechanism", "Noise multiplier", f"Noise in the {place}", "max_loss"), rows, numeric=(1, 2, 3)
    )
    return Section("Mechanisms compared", [Paragraph(text), *charts, table] if len(rows) > 1 else [])
