"""The privacy statement of a task whose unit is a record."""

import math

from task_builder.privacy.accountant import Accountant
from task_builder.privacy.figures import at_most, exactly
from task_builder.privacy.plan import PrivacyPlan, RecordSteps
from task_builder.proto.privacy_report_pb2 import PrivacyReport
from task_builder.report.render.blocks import counted
from task_builder.report.statement.assumptions import ideal_noise

NOT_COVERED = (
    "Whether a site answers, and how long it takes. The time grows with its real number of records and with the sizes "
    "of its batches. A row that cannot be used counts as nothing, but a data file that is empty or cannot be read may "
    "make it fail. Requests that the server abandons are not counted, so it can time a site as often as it likes.",
    "A row that breaks its whole file: a bad row in JSON that is not named .jsonl or .ndjson, a value that changes "
    "the type or length of an array or a Parquet column, a bad row in HDF5 or SQLite, or bytes that put UTF-16, UTF-32 "
    "or an encoding with shifts out of step.",
    "A record with line breaks in a CSV file. A site reads each line as a row, so a line inside it that looks like a "
    "whole row counts as another record.",
    "What a site's records have in common, such as how frequent a disease is there. The model is meant to learn that.",
)
_TRUST = (
    "Each record is protected from the server, from the other sites, and from anyone who sees a site's messages or "
    "the models. It is not protected from its own site, which samples, clips and adds the noise."
)
_SECRET_DRAWS = (
    "Which records a step drew, and how many, stays secret. No message or log of the job shows it."
)
_JOB = (
    "Each site runs this job as it was built. A job carries its own code, so a site that does not trust the server "
    "must check the job against this bundle before it runs."
)


def record_statement(plan: PrivacyPlan, records: RecordSteps) -> PrivacyReport:
    """What differs from the statement of a task that protects whole participants."""
    request = plan.request
    chance = f"{records.batch_size:,} in {records.records_per_site:,}"
    report = PrivacyReport(
        summary=_summary(plan),
        trust=_TRUST,
        unit="One record at one site. A person with several records, or at several sites, is covered only by "
        "composition, with a larger ε.",
        adjacency="Add or remove: a site's data with one record, against the same without it.",
        accountant=f"An upper bound from the privacy loss distribution of a Poisson-sampled Gaussian, composed over "
        f"the {counted(request.releases, 'step')} that a site can take."
        + (" The noised metrics are counted with them." if plan.metrics else ""),
        assumptions=[
            _JOB,
            "Each site keeps its ledger. If that is deleted or set back, a server can spend the budget again.",
            "A person has one record, at one site. No record's values were computed from other records.",
            _SECRET_DRAWS,
            ideal_noise(plan),
        ],
        enforced=[
            f"Each step draws each record independently, with probability {chance}, however many the site really has.",
            f"A site's ledger allows {counted(plan.participations, 'round')} of {counted(records.steps, 'step')}"
            + (f" and {counted(request.metrics.participations, 'evaluation')}" if request.metrics else "")
            + ", whatever the server asks. It lasts through restarts. A request that repeats the last one gets "
            "the stored reply again, at no cost, and every other reply is counted.",
            "A site refuses its own script, and any other task unless its operator has set a budget that fits it.",
        ],
        not_covered=NOT_COVERED,
        mechanism=PrivacyReport.Mechanism(
            type=plan.mechanism.name,
            description="Each site runs DP-SGD: every record's gradient is clipped to a fixed norm, and every step's "
            "sum gets independent Gaussian noise. The server takes the plain mean of the sites' updates.",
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
        ),
        noise=_noise(plan, records),
    )
    if request.finds_statistics:  # A round is one step, which draws every record.
        report.mechanism.description = (
            "Each record's tally is clipped, and each site adds Gaussian noise to their sum."
        )
        report.accountant = "All of a site's rounds as one Gaussian mechanism."
        report.assumptions.remove(_SECRET_DRAWS)
        del report.enforced[0]
    return report


def _summary(plan: PrivacyPlan) -> str:
    request = plan.request
    unsampled = Accountant.for_plan(plan).epsilon_without_sampling(plan.noise_multiplier)
    claim = (
        f"{counted(request.rounds, 'round')} of {request.work} {'gives' if request.rounds == 1 else 'give'} each "
        f"record at a site differential privacy with ε = {at_most(plan.epsilon)} and δ = {at_most(request.delta)}, "
        f"also against the server, under the listed assumptions"
    )
    claim += "." if request.finds_statistics else f" (counting on no sampling, ε = {at_most(unsampled)})."
    is_over = plan.epsilon > request.target_epsilon
    return f"Over the budget of ε = {exactly(request.target_epsilon)}: {claim}" if is_over else claim


def _noise(plan: PrivacyPlan, records: RecordSteps) -> PrivacyReport.Noise:
    request = plan.request
    step = plan.noise_multiplier * request.clip_norm / records.batch_size
    return PrivacyReport.Noise(
        step_stddev=step,
        over_selection_scale=1,
        explanation=f"Each coordinate of a step's mean gradient gets noise of standard deviation {step:.4g}, "
        f"before the site's optimizer. The mean over {counted(request.report_goal, 'site')} has "
        f"{step / math.sqrt(request.report_goal):.4g} for each step.",
    )
