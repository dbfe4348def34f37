"""What a spec asks for that an NVFlare job cannot do."""

from collections.abc import Iterator

from task_builder.spec.task import Task
from task_builder.support.diagnostics import Diagnostic, warning

_EVALUATION = "federated_learning.evaluation"


def check_edge(task: Task) -> Iterator[Diagnostic]:
    yield from check(task)
    training = task.built_training
    if training and training.privacy and training.privacy.samples_as_stated and training.sends_exact_values:
        message = "the edge server will give no training metrics: exact ones would show how many devices were sampled"
        yield warning(
            message, "remove exact_metrics to get noised ones", field="differential_privacy.sampling"
        )


def check(task: Task) -> Iterator[Diagnostic]:
    if task.evaluation and not task.built_training and task.evaluation.source_task_id:
        yield warning(
            "an NVFlare job cannot read another task's checkpoints; it evaluates the given model, once",
            "to evaluate a checkpoint, turn it into a model with build_task export and build with that",
            field="mode",
        )
    elif task.evaluation and task.built_training and task.evaluation.every_hours:
        yield warning(
            "an NVFlare job does not evaluate by the hour; it evaluates after the last round only",
            'select by rounds, as in "every_10_round"',
            field=f"{_EVALUATION}.checkpoint_selector",
        )
