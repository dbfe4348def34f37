"""What both of `plan`'s searches share: changes to a spec, the choices that they make, and how they are shown."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from task_builder.privacy.plan import PrivacyRequest, Sampling
from task_builder.proto import spec_pb2
from task_builder.report.sections.planning import Choice, Variation
from task_builder.spec.model_noise import model_noise
from task_builder.spec.resolve.limits import shown
from task_builder.spec.task import Task
from task_builder.spec.text.editing import Changes, changed_config
from task_builder.spec.text.schema import all_fields, is_repeated
from task_builder.spec.text.spec import Spec
from task_builder.support.diagnostics import InputError, Severity


def changed_spec(spec: Spec, changes: Changes) -> Spec:
    return dataclasses.replace(spec, config=changed_config(spec.config, changes))


def value_of(config: spec_pb2.TaskConfig, path: str) -> Any:
    """In the form of a change: None if it is unset, and an enum's name."""
    field = all_fields()[path]
    value: Any = functools.reduce(getattr, path.split("."), config)
    if not value:
        return None
    if field.enum_type:
        return field.enum_type.values_by_number[value].name
    return list(value) if is_repeated(field) else value


def choice_of(spec: Spec, changes: Changes, task: Task) -> Choice:
    """`task` is what the spec resolves to with these changes."""
    assert task.training and task.training.privacy
    plan = task.training.privacy
    return Choice(
        changes={path: value for path, value in changes.items() if value != value_of(spec.config, path)},
        mechanism=plan.mechanism.name,
        is_sampled=plan.sampling is Sampling.POISSON or plan.request.records is not None,
        separation=plan.gap,
        bands=plan.strategy.bands,
        noise_multiplier=plan.noise_multiplier,
        noise=model_noise(task.training),
        epsilon=plan.epsilon,
        steps=plan.request.records,
    )


def ranked(choices: Sequence[Choice], tie: float) -> list[Choice]:
    """By their noise. Those within a factor `tie` of the least keep their order."""
    least = min(each.noise.stddev for each in choices)
    return sorted(choices, key=lambda each: max(each.noise.stddev, least * tie))


def other_budgets(request: PrivacyRequest) -> Iterator[tuple[str, Changes]]:
    for epsilon in (request.target_epsilon / 2, request.target_epsilon * 2):
        yield f"ε = {epsilon:g}", {"policies.model_release_policy.dp_target_epsilon": epsilon}


def variation(label: str, changes: Changes, best: Callable[[Changes], Choice]) -> Variation:
    try:
        return Variation(label, best(changes))
    except InputError as failure:
        cause = next(each for each in failure.diagnostics if each.severity is Severity.ERROR)
        return Variation(label, None, cause.message)


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(value) if isinstance(value[0], str) else f"{len(value):,} values"
    return "unset" if value is None else value if isinstance(value, str) else shown(value)


def differences(config: spec_pb2.TaskConfig, changes: Changes) -> list[tuple[str, str, str]]:
    """Each field's path, with its value before and after."""
    return [(path, _shown(value_of(config, path)), _shown(value)) for path, value in changes.items()]
