"""Resolves how the metrics are protected, and warns of those that their noise would drown."""

from task_builder.diagnostics import warning
from task_builder.frontend.metrics_noise import expected_errors
from task_builder.frontend.resolve.section import Section
from task_builder.frontend.task import Evaluation, Task
from task_builder.privacy.plan import MetricsRequest

DEFAULT_METRICS_SHARE = 0.1
DEFAULT_METRICS_CAP = 10.0


def metrics_request(
    privacy: Section, evaluations: int, evaluation: Evaluation | None, share: float | None = None
) -> MetricsRequest | None:
    """None if the metrics are exact, or none are sent. `share` is used in place of the spec's."""
    settings = privacy.message
    if settings.exact_metrics and privacy.has("metrics_share"):
        message = "is true, but metrics_share pays for noise on the metrics"
        privacy.error("exact_metrics", message, "remove one of them")
    if settings.release_only_noised_values and not (evaluation or privacy.has("metrics_share")):
        if privacy.is_sound("metrics_share"):
            reason = "with release_only_noised_values and no metrics_share, no metrics are sent"
            privacy.ignore(["exact_metrics", "metrics_cap"], reason)
        return None
    if settings.exact_metrics:
        if privacy.is_sound("exact_metrics"):
            privacy.ignore(["metrics_cap"], "the metrics are exact", "remove it, or remove exact_metrics")
        return None
    zero_help = "remove it; to send no training metrics, set release_only_noised_values"
    return MetricsRequest(
        share=share or privacy.get("metrics_share", DEFAULT_METRICS_SHARE, zero_help=zero_help),
        cap=privacy.get("metrics_cap", DEFAULT_METRICS_CAP),
        evaluations=evaluations,
        max_participations=evaluation.max_participations if evaluation else None,
    )


def check_metrics_are_readable(root: Section, task: Task) -> None:
    """A spec that says nothing of metrics gets only the loss, and the report says whether that is readable."""
    is_stated = root.findings.spec.config.differential_privacy.metrics_share
    useless = [each.metric for each in expected_errors(task, task.metrics) if each.is_useless]
    if useless and (task.metrics or is_stated):
        message = f"the noise would make {', '.join(useless)} useless: the standard error is over a tenth of the range"
        share = "metrics_share" if task.built_training else "dp_target_epsilon"
        help = (
            f"raise {share} or a report goal, evaluate less often, ask for fewer metrics, "
            "or give an area fewer num_thresholds"
        )
        root.findings.diagnostics.append(warning(message, help, field="differential_privacy.metrics_share"))
