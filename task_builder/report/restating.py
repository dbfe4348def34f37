"""A stored report, as this release reads it."""

from task_builder.bundle.reading import Bundle, read_config
from task_builder.diagnostics import Diagnostic, Location, warning
from task_builder.diagnostics.wording import printable
from task_builder.privacy.plan import (
    BltBuffers,
    Mechanism,
    MetricsNoise,
    MetricsRequest,
    PrivacyPlan,
    PrivacyRequest,
    RecordSteps,
    Sampling,
)
from task_builder.proto.report_pb2 import TaskReport
from task_builder.report.assembling import diagnostic_entry
from task_builder.report.verdict import has_guarantee
from task_builder.targets import records


def weaknesses(bundle: Bundle) -> tuple[Diagnostic, ...]:
    """What is known to be wrong with a bundle of format 1."""
    if bundle.manifest.format_version > 1 or not has_guarantee(bundle.report):
        return ()
    message = (
        "this bundle's noise has a weakness, so its ε does not hold: the noise is float32 and lies on a lattice, "
        "from which a released model can show whether a participant took part"
    )
    if bundle.report.privacy.mechanism.blt_decays or bundle.report.privacy.mechanism.tree_rounds:
        message += ", and a round that is run again from a backup repeats its noise"
    place = Location(printable(str(bundle.path)))
    return (
        warning(
            message, "build it again with this release before it trains on people's data", location=place
        ),
    )


def current_report(bundle: Bundle) -> TaskReport:
    """Format 1 had no CONDITIONAL, so its verdict is worked out again. The files stay as they are."""
    if not (found := weaknesses(bundle)):
        return bundle.report
    from task_builder.report.served import as_served  # SciPy takes a while to import.

    report = TaskReport()
    report.CopyFrom(bundle.report)
    as_served(stored_plan(bundle), records(report.task.targets)).write_into(report.privacy)
    report.diagnostics.extend(map(diagnostic_entry, found))
    return report


def stored_plan(bundle: Bundle) -> PrivacyPlan:
    """Of a bundle that has a guarantee."""
    task, privacy = bundle.report.task, bundle.report.privacy
    mechanism, participation, steps = privacy.mechanism, privacy.participation, privacy.records
    sampling = Sampling[participation.sampling]
    is_stated = read_config(bundle).differential_privacy.sampling
    asked = metrics_noise = None
    if privacy.HasField("metrics"):
        metrics = privacy.metrics
        asked = MetricsRequest(
            metrics.share, metrics.cap, metrics.evaluations, metrics.max_evaluations_joined
        )
        metrics_noise = MetricsNoise(
            metrics.training_noise_multiplier, metrics.evaluation_noise_multiplier or None
        )
    request = PrivacyRequest(
        mechanism=Mechanism[mechanism.type],
        rounds=participation.rounds,
        minimum_separation=participation.gap,
        max_participations=participation.max_participations,
        sampling=sampling if is_stated else None,
        population_size=participation.population_size or None,
        report_goal=task.report_goal,
        max_aggregation_size=task.max_aggregation_size,
        target_epsilon=privacy.target_epsilon,
        delta=privacy.delta,
        noise_multiplier=privacy.noise_multiplier,
        clip_norm=mechanism.clip_norm,
        clipped_count_stddev=mechanism.clipped_count_stddev or None,
        metrics=asked,
        records=RecordSteps(steps.records_per_site, steps.batch_size, steps.steps_in_a_round)
        if steps.batch_size
        else None,
    )
    buffers = BltBuffers(tuple(mechanism.blt_decays), tuple(mechanism.blt_scales))
    return PrivacyPlan(
        request=request,
        mechanism=Mechanism[mechanism.type],
        sampling=sampling,
        noise_multiplier=privacy.noise_multiplier,
        update_noise_multiplier=mechanism.update_noise_multiplier,
        clipped_count_stddev=request.clipped_count_stddev,
        blt=buffers if buffers.decays else None,
        gap=participation.gap,
        participations=participation.max_participations,
        epsilon=privacy.epsilon,
        metrics=metrics_noise,
        banded=tuple(mechanism.band_coefficients),
    )
