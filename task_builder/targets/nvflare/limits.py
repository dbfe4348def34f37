"""What a spec asks for that an NVFlare job cannot do."""

from collections.abc import Iterator

from task_builder.diagnostics import Diagnostic, InputError, error, warning
from task_builder.frontend.task import Task
from task_builder.privacy.accountant import Accountant
from task_builder.privacy.figures import at_most
from task_builder.privacy.plan import PrivacyPlan, Sampling
from task_builder.runtime.server.rules import TrainingRules
from task_builder.targets.nvflare.rules import job_rules

_POPULATION = "differential_privacy.population_size"
_EVALUATION = "federated_learning.evaluation"


def check(task: Task) -> tuple[Diagnostic, ...]:
    """Returns the warnings. Raises InputError for a job that could never finish a round."""
    rules, found = job_rules(task), list(_evaluation_warnings(task))
    if rules.training and task.built_training and task.built_training.privacy:
        found += _privacy_warnings(task.built_training.privacy, rules.training)
    return tuple(found)


def check_edge(task: Task) -> tuple[Diagnostic, ...]:
    found, training = list(check(task)), task.built_training
    if training and training.privacy and training.privacy.samples_as_stated and training.sends_exact_values:
        message = "the edge server will give no training metrics: exact ones would show how many devices were sampled"
        help = "set metrics_share to get noised ones, or release_only_noised_values"
        found.append(warning(message, help, field="differential_privacy.sampling"))
    return tuple(found)


def _privacy_warnings(plan: PrivacyPlan, rules: TrainingRules) -> Iterator[Diagnostic]:
    population = plan.request.population_size
    if rules.sampling_odds and not population:
        raise InputError(
            error(
                f"the NVFlare server would sample from an assumed {plan.request.population:,}, "
                "so its rounds would hold nothing but noise",
                "set population_size to the number of sites or devices",
                field=_POPULATION,
            )
        )
    if plan.sampling is Sampling.POISSON and not (rules.sampling_odds or plan.request.records):
        epsilon = Accountant.for_plan(plan).epsilon_without_sampling(plan.noise_multiplier)
        yield warning(
            "the NVFlare server samples only when the spec states it, so with NVFlare "
            f"ε = {at_most(epsilon)}, not {at_most(plan.epsilon)}",
            "set sampling: NONE, or sampling: POISSON with population_size as the number of sites or devices",
            field="differential_privacy.sampling",
        )


def _evaluation_warnings(task: Task) -> Iterator[Diagnostic]:
    if task.evaluation and not task.built_training:
        yield warning(
            "an NVFlare job cannot read another task's checkpoints; it evaluates the given model, once",
            "to evaluate a checkpoint, turn it into a model with build_task export and build with that",
            field="mode",
        )
    elif task.evaluation and task.evaluation.every_hours:
        yield warning(
            "an NVFlare job does not evaluate by the hour; it evaluates after the last round only",
            'select by rounds, as in "every_10_round"',
            field=f"{_EVALUATION}.checkpoint_selector",
        )
