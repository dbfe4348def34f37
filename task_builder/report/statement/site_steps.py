"""The privacy statement of a task whose unit is a record or a person."""

import math

from task_builder.privacy.accountant import Accountant
from task_builder.privacy.figures import at_most, exactly
from task_builder.privacy.plan import PrivacyPlan, RecordSteps, Unit
from task_builder.proto.privacy_report_pb2 import PrivacyReport
from task_builder.report.render.blocks import counted
from task_builder.report.statement.assumptions import ideal_noise

_NOT_COVERED = (
    "Whether a site answers, and how long it takes. The time grows with its real number of records and with the sizes "
    "of its batches. A row that cannot be used counts as nothing, but a data file that is empty or cannot be read may "
    "make it fail. Requests that the server abandons are not counted, so it can time a site as often as it likes.",
    "A row that breaks its whole file: a bad row in JSON that is not named .jsonl or .ndjson, a value that changes "
    "the type or length of an array or a Parquet column, a bad row in HDF5 or SQLite, or bytes that put UTF-16, UTF-32 "
    "or an encoding with shifts out of step.",
)
_LINE_BREAKS = (
    "A record with line breaks in a CSV file. A site reads each line as a row, so a line inside it that looks like a "
    "whole row counts as another {}."
)
_IN_COMMON = (
    "What a site's {} have in common, such as how frequent a disease is there. The model is meant to "
    "learn that."
)
_TRUST = (
    "Each {} is protected from the server, from the other sites, and from anyone who sees a site's messages or "
    "the models. {} not protected from {} own site, which samples, clips and adds the noise."
)
_SECRET_DRAWS = "Which {} a step drew, and how many, stays secret. No message or log of the job shows it."
_SEVERAL_ROWS = 3
_JOB = (
    "Each site runs this job as it was built. A job carries its own code, so a site that does not trust the server "
    "must allow only this bundle's job, with `build_task approve`."
)


def record_statement(plan: PrivacyPlan, records: RecordSteps) -> PrivacyReport:
    """What differs from the statement of a task that protects whole participants."""
    request, unit = plan.request, plan.request.unit
    is_person, draws = unit is Unit.PERSON, _SECRET_DRAWS.format(unit.plural)
    sites = counted(request.sites_per_person, "site")
    chance = f"{records.batch_size:,} in {records.records_per_site:,}"
    report = PrivacyReport(
        summary=_summary(plan),
        trust=_TRUST.format(unit.value, *(("They are", "their") if is_person else ("It is", "its"))),
        unit=f"One person, with all their rows, at up to {sites}." if is_person else _one_record(plan),
        adjacency="Add or remove: the sites' data with one person's rows, against the same without any of them."
        if is_person
        else "Add or remove: a site's data with one record, against the same without it.",
        accountant="An upper bound from the privacy loss distribution of a Poisson-sampled Gaussian, composed over "
        f"the {counted(request.releases, 'step')} that {sites if request.sites_per_person > 1 else 'a site'} can take."
        + (" The noised metrics are counted with them." if plan.metrics else ""),
        assumptions=[
            _JOB,
            "Each site keeps its ledger. If that is deleted or set back, a server can spend the budget again.",
            f"At a site, a person's rows all have one id, which nobody else has. A person is at no more than {sites}. "
            "No row's values were computed from another person's."
            if is_person
            else "A person has one record, at one site. No record's values were computed from other records.",
            draws,
            ideal_noise(plan),
        ],
        enforced=[
            f"Each step draws each {unit.value} independently, with probability {chance}, "
            "however many the site really has.",
            f"A site's ledger allows {counted(plan.participations, 'round')} of {counted(records.steps, 'step')}"
            + (f" and {counted(request.metrics.participations, 'evaluation')}" if request.metrics else "")
            + ", whatever the server asks. It lasts through restarts. A request that repeats the last one gets "
            "the stored reply again, at no cost, and every other reply is counted.",
            "A site refuses its own script, and any other task unless its operator has set a budget that fits it.",
        ],
        not_covered=[
            *_NOT_COVERED,
            _LINE_BREAKS.format("record, perhaps of another person" if is_person else "record"),
            _IN_COMMON.format(unit.plural),
        ],
        mechanism=PrivacyReport.Mechanism(
            type=plan.mechanism.name,
            description="Each site runs DP-SGD: "
            + ("the mean gradient of each person's rows" if is_person else "every record's gradient")
            + " is clipped to a fixed norm, and every step's sum gets independent Gaussian noise. The server takes the "
            + (
                "mean of the sites' updates, weighed by their public sizes."
                if records.sizes
                else "plain mean of the sites' updates."
            ),
            clip_norm=request.clip_norm,
            update_noise_multiplier=plan.update_noise_multiplier,
        ),
        participation=PrivacyReport.Participation(
            rounds=request.rounds,
            sampling=plan.sampling.name,
            sampling_probability=request.sampling_probability,
            gap=plan.gap,
            max_participations=plan.participations,
            sampling_enforced=True,
        ),
        records=PrivacyReport.Records(
            records_per_site=records.records_per_site,
            batch_size=records.batch_size,
            steps_in_a_round=records.steps,
            max_examples_per_person=records.most_rows * is_person,
            sites_per_person=request.sites_per_person * is_person,
            sites=[PrivacyReport.Records.Site(name=name, size=size) for name, size in records.sizes],
        ),
        noise=_noise(plan, records),
    )
    if request.finds_statistics:  # A round is one step, which draws every record.
        report.mechanism.description = (
            f"Each {unit.value}'s tally is clipped, and each site adds Gaussian noise to their sum."
        )
        report.accountant = f"All the rounds of {sites} as one Gaussian mechanism."
        report.assumptions.remove(draws)
        del report.enforced[0]
    if records.sizes:
        report.enforced.append("Only the listed sites take part.")
    return report


def _one_record(plan: PrivacyPlan) -> str:
    several = Accountant.for_plan(plan).group_epsilon(plan.noise_multiplier, _SEVERAL_ROWS)
    return (
        "One record at one site. A person with several records, or at several sites, has a larger ε: up to "
        f"{at_most(several)} with {_SEVERAL_ROWS} records. `unit: PERSON` protects all of a person's rows as one."
    )


def _summary(plan: PrivacyPlan) -> str:
    request = plan.request
    who = "person" if request.unit is Unit.PERSON else "record at a site"
    claim = (
        f"{counted(request.rounds, 'round')} of {request.work} {'gives' if request.rounds == 1 else 'give'} each "
        f"{who} differential privacy with ε = {at_most(plan.epsilon)} and δ = {at_most(request.delta)}, "
        "also against the server, under the listed assumptions."
    )
    is_over = plan.epsilon > request.target_epsilon
    return f"Over the budget of ε = {exactly(request.target_epsilon)}: {claim}" if is_over else claim


def _noise(plan: PrivacyPlan, records: RecordSteps) -> PrivacyReport.Noise:
    request = plan.request
    step = plan.noise_multiplier * request.clip_norm / records.batch_size
    return PrivacyReport.Noise(
        step_stddev=step,
        over_selection_scale=1,
        explanation=f"Each coordinate of a step's mean gradient gets noise of standard deviation {step:.4g}"
        f"{' at the largest site' * bool(records.sizes)}, before the site's optimizer. "
        f"The mean over {counted(request.report_goal, 'site')} has "
        f"{step / records.mean_share / math.sqrt(request.report_goal):.4g} for each step.",
    )
