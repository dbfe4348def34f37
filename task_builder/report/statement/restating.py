"""A stored report, as this release reads it."""

from task_builder.bundle import layout
from task_builder.bundle.reading import Bundle, read_plan
from task_builder.privacy.history import ADAPTED, FORMAT, History
from task_builder.privacy.mechanisms import Mechanism
from task_builder.privacy.plan import Condition
from task_builder.proto.privacy_report_pb2 import PrivacyReport, TaskRecord
from task_builder.proto.report_pb2 import TaskReport
from task_builder.report.statement.assembling import diagnostic_entry
from task_builder.report.statement.verdict import has_guarantee, unit_of
from task_builder.support.diagnostics import Diagnostic, Location, printable, sentence, warning
from task_builder.targets import targets_named
from task_builder.targets.target import Target


def weaknesses(bundle: Bundle) -> tuple[Diagnostic, ...]:
    """What is known to be wrong with a bundle of format 1."""
    if bundle.manifest.format_version > 1 or not has_guarantee(bundle.report):
        return ()
    message = (
        "this bundle's noise has a weakness, so its ε does not hold: the noise is float32 and lies on a lattice, "
        "from which a released model can show whether a participant took part"
    )
    if Mechanism[bundle.report.privacy.mechanism.type].correlated:
        message += ", and a round that is run again from a backup repeats its noise"
    place = Location(printable(str(bundle.path)))
    return (
        warning(
            message, "build it again with this release before it trains on people's data", location=place
        ),
    )


def why_outdated(bundle: Bundle, target: Target) -> str:
    """A job carries its own server, so a later release cannot mend it. Empty if nothing is wrong with it."""
    is_old = bundle.manifest.format_version < 3 and not unit_of(bundle.report).within_a_site
    if not (is_old and Condition.FIXED_COHORT in target.enforces):
        return ""
    return (
        f"an earlier release built the {target.name} job, which replaces a {target.unit} that sends nothing, "
        f"so one {target.unit}'s data can move a round further than ε allows for"
    )


def current_report(bundle: Bundle) -> TaskReport:
    """Formats 1 and 2 knew fewer conditions, so their verdict is worked out again. The files stay as they are."""
    if bundle.manifest.format_version > 2 or not has_guarantee(bundle.report):
        return bundle.report
    from task_builder.privacy.conditions import guarantee_on  # SciPy takes a while to import.
    from task_builder.privacy.totals import add_conditions, add_odds, task_record

    report, plan, targets = TaskReport(), read_plan(bundle), targets_named(bundle.report.task.targets)
    report.CopyFrom(bundle.report)
    privacy = report.privacy
    privacy.ClearField("conditions")
    if privacy.verdict == PrivacyReport.CONDITIONAL:
        privacy.verdict = PrivacyReport.GUARANTEED
    guarantee_on(plan, targets).write_into(privacy)
    if privacy.tasks:
        own, restated = privacy.tasks[-1], task_record("", report, plan, targets)
        own.conditions[:], own.targets[:] = restated.conditions, restated.targets
        if restated.conditions:
            own.unconditional_cost.CopyFrom(restated.unconditional_cost)
        if own.releases_exact_values and not plan.request.exact_metrics:
            privacy.conditions.add(
                field=ADAPTED, description=f"Not covered: {privacy.not_covered[0]}", unbounded=True
            )
        add_conditions(privacy, plan, stored_history(report), targets)
        if not any(why_outdated(bundle, target) for target in targets):
            add_odds(privacy, stored_history(report))
    for target in targets:
        if why := why_outdated(bundle, target):
            privacy.conditions.add(
                field="targets", target=target.title, description=f"{sentence(why)}.", unbounded=True
            )
    for found in weaknesses(bundle):
        privacy.conditions.add(field=FORMAT, description=f"{sentence(found.message)}.", unbounded=True)
        report.diagnostics.append(diagnostic_entry(found))
    if privacy.conditions and privacy.verdict == PrivacyReport.GUARANTEED:
        privacy.verdict = PrivacyReport.CONDITIONAL
    return report


def stored_history(report: TaskReport) -> History:
    """If there is no total, `counted` may also hold a task with another unit of privacy."""
    earlier, why = tuple(report.privacy.tasks[:-1]), report.privacy.why_no_total.removesuffix(".")
    counted = tuple(task for task in earlier if not (task.no_guarantee or task.public_data))
    return History(earlier, why_no_total=why[:1].lower() + why[1:], counted=counted)


def bundle_records(bundle: Bundle) -> list[TaskRecord]:
    """Those of the tasks before it, and then its own."""
    from task_builder.privacy.totals import digest, task_record  # SciPy takes a while to import.

    report = bundle.report
    if report.privacy.tasks:  # Format 1 has none.
        return list(current_report(bundle).privacy.tasks)
    plan = read_plan(bundle) if has_guarantee(report) and not weaknesses(bundle) else None
    task_id = digest([dict(bundle.manifest.input_hashes), bundle.manifest.files[layout.SPEC].sha256])
    record = task_record(task_id, report, plan, targets_named(report.task.targets))
    if weaknesses(bundle):
        record.no_guarantee = "it is a bundle of format 1, whose noise has a weakness"
    return [record]
