"""Validates a spec, has its privacy accounted for, and returns the Task that every later stage reads."""

import dataclasses

from task_builder.diagnostics import Diagnostic, InputError, Severity, has_errors
from task_builder.privacy.plan import ASSUMED_POPULATION, PrivacyPlan, Sampling
from task_builder.proto import spec_pb2
from task_builder.resolve.draft import Draft, draft_task
from task_builder.resolve.options import ResolveOptions
from task_builder.resolve.privacy import check_noise_scale
from task_builder.spec.schema import blocks, is_repeated
from task_builder.spec.source import file_order
from task_builder.spec.spec import Spec
from task_builder.task import Mode, Task


@dataclasses.dataclass(frozen=True)
class Resolution:
    task: Task
    config: spec_pb2.TaskConfig  # With the defaults and the noise written out, and no ignored field.
    warnings: tuple[Diagnostic, ...]
    notes: tuple[str, ...] = ()  # What `config` leaves unsaid on purpose; format_spec makes comments of them.


def resolve(spec: Spec, options: ResolveOptions) -> Resolution:
    """On any error, raises InputError with every diagnostic, warnings too, located and in file order."""
    draft = draft_task(spec, options)
    findings = draft.root.findings
    plan = _plan(draft, options)
    diagnostics = tuple(sorted(map(findings.spec.locate, findings.diagnostics), key=file_order))
    if has_errors(diagnostics):
        raise InputError(*diagnostics)

    task, config = draft.task, draft.root.message
    notes: tuple[str, ...] = ()
    if task.training and options.skip_dp_aggregator:
        notes = ("Built with --skip_dp_aggregator: the privacy fields below were not applied.",)
    elif task.training:
        # Only the training that EVAL_ONLY describes can be without a plan here; it is then left out.
        training = dataclasses.replace(task.training, privacy=plan) if plan else None
        task = dataclasses.replace(task, training=training)
        if plan and task.built_training:
            notes = _write_plan(plan, config.differential_privacy)
    _remove_empty_blocks(config)
    return Resolution(task, config, diagnostics, notes)


def _plan(draft: Draft, options: ResolveOptions) -> PrivacyPlan | None:
    findings, request = draft.root.findings, draft.request
    # After a syntax error the fields may not be the ones that were meant, and the user wants a quick answer.
    if request is None or findings.spec.has_syntax_errors or not draft.root.is_sound("mode"):
        return None
    from task_builder.privacy.planner import plan_privacy  # SciPy takes a while to import.

    if draft.task.mode is Mode.EVAL_ONLY:
        plan, diagnostics = plan_privacy(request, allow_overspend=True)
        if plan is None:
            cause = next(found for found in diagnostics if found.severity is Severity.ERROR)
            message = f"describes a training task that could not be built, so it is ignored: {cause.message}"
            draft.root.warn("differential_privacy", message, "make it match the training task, or remove it")
        return plan
    plan, diagnostics = plan_privacy(request, allow_overspend=options.skip_dp_check)
    findings.diagnostics.extend(diagnostics)
    if plan:
        settings = draft.root["differential_privacy"]
        check_noise_scale(settings, plan.noise_multiplier, request.clip_norm, request.report_goal)
        # The resolved spec states the noise, and must resolve to the same Task.
        stated = dataclasses.replace(request, noise_multiplier=plan.noise_multiplier)
        plan = dataclasses.replace(plan, request=stated)
    return plan


def _remove_empty_blocks(config: spec_pb2.TaskConfig) -> None:
    for _, block in reversed(list(blocks(config))):  # Innermost first.
        for field, value in block.ListFields():
            if field.message_type and not is_repeated(field) and not value.ListFields():
                block.ClearField(field.name)


def _write_plan(plan: PrivacyPlan, settings: spec_pb2.DifferentialPrivacy) -> tuple[str, ...]:
    """Writes the noise into the resolved spec. What was assumed or chosen stays a note, not a statement."""
    request = plan.request
    notes = []
    settings.noise_multiplier = plan.noise_multiplier
    if request.mechanism is None:
        notes.append(f"AUTO chose {plan.mechanism.name}")
    if request.sampling is None and plan.sampling is Sampling.POISSON:
        notes.append("Assumed, not stated: sampling: POISSON")
    if request.population_size is None:
        notes.append(f"Assumed, not stated: population_size: {ASSUMED_POPULATION}")
    if request.clipped_count_stddev is None and plan.clipped_count_stddev is not None:
        notes.append(f"Derived from report_goal: clipped_count_stddev: {plan.clipped_count_stddev}")
    return tuple(notes)
