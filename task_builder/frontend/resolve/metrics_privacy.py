"""Warns of metrics that give participants away, and of metrics that their noise would drown."""

from task_builder.diagnostics import warning
from task_builder.frontend.metrics_noise import expected_errors
from task_builder.frontend.resolve.section import Section
from task_builder.frontend.task import Task

FEWEST_FOR_EXACT_METRICS = 10


def check_metrics_privacy(root: Section, task: Task) -> None:
    training, settings = task.built_training, root["differential_privacy"]
    if training and not training.privacy:
        return  # It has been told that nothing is private.
    if task.training and not training and settings.has("metrics_share"):
        message = "does not apply to EVAL_ONLY: its metrics are exact, and the training task's ε does not cover them"
        settings.warn("metrics_share", message, "evaluate in the training task, with mode: TRAINING_AND_EVAL")

    remedy = (
        "set differential_privacy.metrics_share to add noise to them, or raise it" if training else "raise it"
    )
    if training and training.sends_exact_values:
        section = root["federated_learning.learning_process.runtime_config"]
        _check_goal(section, "training", f"{remedy}; release_only_noised_values leaves them out")
    if task.evaluation and not task.plan_with_noised_metrics:
        _check_goal(root["federated_learning.evaluation"], "evaluation", remedy)

    if useless := [each.metric for each in expected_errors(task, task.metrics) if each.is_useless]:
        message = f"the noise would make {', '.join(useless)} useless: the standard error is over a tenth of the range"
        help = (
            "raise metrics_share or a report goal, evaluate less often, ask for fewer metrics, "
            "or give an area fewer num_thresholds"
        )
        root.findings.diagnostics.append(warning(message, help, field=settings.path_of("metrics_share")))


def _check_goal(section: Section, phase: str, help: str) -> None:
    if (goal := section.message.report_goal) < FEWEST_FOR_EXACT_METRICS:
        message = f"is {goal}, so the {phase} metrics, which get no noise, can give away a single participant's figures"
        section.warn("report_goal", message, help)
