"""Turns the spec's privacy fields into a request for the accountant."""

import dataclasses

from task_builder.privacy.mechanisms import FITTED_FIELDS, Mechanism
from task_builder.privacy.plan import ASSUMED_POPULATION, MetricsRequest, Parameters, PrivacyRequest, Sampling
from task_builder.proto import spec_pb2
from task_builder.spec.metrics_noise import expected_errors
from task_builder.spec.resolve.limits import POSITIVE, shown
from task_builder.spec.resolve.options import ResolveOptions
from task_builder.spec.resolve.records import resolve_steps, size_in_words, stated_unit
from task_builder.spec.resolve.section import Section
from task_builder.spec.task import Cohort, Evaluation, Task, Training
from task_builder.support.diagnostics import warning

DEFAULT_EPSILON = 10.0
DEFAULT_INITIAL_CLIP = 0.1
ADAPTIVE = tuple(each.name for each in Mechanism if each.adaptive)
_NEVER_SAMPLED = tuple(each.name for each in Mechanism if not each.gains_from_sampling)
_POISSON = spec_pb2.Sampling.POISSON
_RUNTIME = "federated_learning.learning_process.runtime_config"
DEFAULT_METRICS_SHARE = 0.1
DEFAULT_METRICS_CAP = 10.0
_MOST_TUNED_ROUNDS = 20_000  # The fit takes a time in proportion.


def adapts_clip_norm(settings: spec_pb2.DifferentialPrivacy) -> bool:
    return settings.type in map(spec_pb2.DpAggregator.Enum.Value, ADAPTIVE)


def resolve_request(
    root: Section, training: Training, evaluation: Evaluation | None, options: ResolveOptions
) -> PrivacyRequest | None:
    """None if a field that the accounting rests on is at fault."""
    privacy, budget = root["differential_privacy"], root["policies.model_release_policy"]
    kind, cohort = privacy.choice("type", "FIXED_GAUSSIAN"), training.cohort
    records = resolve_steps(root, kind)
    clip_norm = _clip_norm(privacy, kind) if privacy.is_sound("type") else 0.0
    sampling = Sampling.NONE if records else resolve_sampling(privacy, kind)
    if privacy.is_written_as_zero("noise_multiplier"):
        message = "is 0, which means unset, so the noise is calibrated to dp_target_epsilon"
        privacy.warn(
            "noise_multiplier", message, "remove it; to build without noise, use --skip_dp_aggregator"
        )
    check_noise_scale(privacy, privacy.message.noise_multiplier, clip_norm, cohort.report_goal)
    check_goal_fits(root, root[_RUNTIME])
    if sampling is Sampling.POISSON:
        _check_sample_is_smaller(root, cohort)

    evaluations = _evaluations(budget, evaluation)
    request = PrivacyRequest(
        mechanism=None if kind == "AUTO" else Mechanism[kind],
        rounds=budget.message.num_max_training_rounds,
        minimum_separation=root["policies.min_separation_policy"].message.minimum_separation,
        max_participations=privacy.message.max_participations or None,
        sampling=sampling,
        population_size=privacy.message.population_size or None,
        report_goal=cohort.report_goal,
        max_aggregation_size=cohort.max_aggregation_size,
        target_epsilon=resolve_epsilon(budget),
        delta=resolve_record_delta(root, records.records_per_site)
        if records
        else resolve_delta(budget, privacy),
        noise_multiplier=privacy.message.noise_multiplier or None,
        clip_norm=clip_norm,
        clipped_count_stddev=privacy.message.clipped_count_stddev or None,
        metrics=metrics_request(privacy, evaluations, evaluation),
        exact_metrics=privacy.message.exact_metrics,
        unit=stated_unit(root),
        records=records,
        sites_per_person=privacy.message.sites_per_person or 1,
        server=training.server_steps,
        servers_sample=options.serving.samples,
    )
    request = with_correlation(privacy, kind, request)
    is_sound = root.is_sound(
        privacy.path,
        budget.path,
        "policies.min_separation_policy.minimum_separation",
        f"{_RUNTIME}.report_goal",
        f"{_RUNTIME}.over_selection_rate",
        *["policies.dataset_policy"] * bool(records),
    )
    return request if is_sound else None


def resolve_evaluation_request(
    root: Section, evaluation: Evaluation, options: ResolveOptions
) -> PrivacyRequest | None:
    """For a task that only evaluates, and spends its whole budget on that. None if a field is at fault."""
    privacy, budget = root["differential_privacy"], root["policies.model_release_policy"]
    evaluations = 1 if options.serving.evaluates_once else _evaluations(budget, evaluation)
    request = PrivacyRequest(
        mechanism=Mechanism.FIXED_GAUSSIAN,
        rounds=evaluations,
        minimum_separation=0,
        max_participations=None,
        sampling=Sampling.NONE,
        population_size=privacy.message.population_size or None,
        report_goal=evaluation.cohort.report_goal,
        max_aggregation_size=evaluation.cohort.max_aggregation_size,
        target_epsilon=resolve_epsilon(budget),
        delta=resolve_delta(budget, privacy),
        noise_multiplier=None,
        clip_norm=1.0,  # In bounds of the metrics' vector, which the model decides.
        clipped_count_stddev=None,
        metrics=metrics_request(privacy, evaluations, evaluation, share=1),
    )
    return request if root.is_sound(privacy.path, budget.path) else None


def _evaluations(budget: Section, evaluation: Evaluation | None) -> int:
    """By the hour there is no telling, so the evaluation task keeps its limit of one for each round."""
    return -(-budget.message.num_max_training_rounds // (evaluation.every_rounds or 1)) if evaluation else 0


def resolve_sampling(privacy: Section, kind: str) -> Sampling:
    if kind in _NEVER_SAMPLED and privacy.message.sampling == _POISSON:
        privacy.ignore(["sampling"], f"{kind} gains nothing from sampling")
    is_stated = privacy.has("sampling")
    samples = kind == "BANDED" and not privacy.has("secure_aggregation")
    sampling = Sampling[privacy.choice("sampling", "POISSON" if samples else "NONE")]
    if sampling is Sampling.POISSON and privacy.is_sound("sampling"):
        help = "give the number of devices or sites that rounds are drawn from, or set sampling: NONE"
        privacy.require("population_size", help, "sampling: POISSON" if is_stated else "BANDED's sampling")
    return sampling


def warn_of_no_noise(root: Section) -> None:
    message = "--skip_dp_aggregator builds a task with no clipping, no noise and no privacy guarantee"
    help = "use it for experiments only, never on people's data"
    root.findings.diagnostics.append(warning(message, help, field="differential_privacy"))


def check_noise_scale(privacy: Section, noise_multiplier: float, clip_norm: float, report_goal: int) -> None:
    """Noise that float32 rounds to zero would leave the report's guarantee false."""
    if noise_multiplier and clip_norm and report_goal:
        stddev = noise_multiplier * clip_norm
        if stddev not in POSITIVE or stddev / report_goal not in POSITIVE:
            privacy.error(
                "clip_norm" if privacy.has("clip_norm") else "init_clip_norm",
                f"is {shown(clip_norm)}; with a noise multiplier of {noise_multiplier:.4g} the noise's "
                f"standard deviation is {stddev:.3g}, too near the end of float32's range",
                f"keep it, and its share per device, {POSITIVE}",
            )


def check_goal_fits(root: Section, cohort: Section) -> None:
    population = root["differential_privacy"].message.population_size
    if population and cohort.message.report_goal > population:
        message = f"is {cohort.message.report_goal}, but population_size is only {population}"
        cohort.error("report_goal", message, "no round could finish: lower it, or correct population_size")


def _clip_norm(privacy: Section, kind: str) -> float:
    if kind in ADAPTIVE:
        privacy.ignore(
            ["clip_norm"], f"{kind} adapts its clip norm", "set init_clip_norm to say where it starts"
        )
        return privacy.get("init_clip_norm", DEFAULT_INITIAL_CLIP)
    help = f"remove it, or use type: {' or '.join(ADAPTIVE)}"
    privacy.ignore(["init_clip_norm", "clipped_count_stddev"], f"{kind} has a fixed clip norm", help)
    return privacy.require("clip_norm", "give the L2 norm to clip each update to, as in clip_norm: 1.0", kind)


def _check_sample_is_smaller(root: Section, cohort: Cohort) -> None:
    population, most = root["differential_privacy"].message.population_size, cohort.max_aggregation_size
    if 0 < population < most:
        root[_RUNTIME].warn(
            "report_goal",
            f"is {cohort.report_goal}, so a round takes up to {most} devices out of {population}: "
            "every device may join every round, and sampling gains nothing",
            "lower it or over_selection_rate, or set sampling: NONE",
        )


def resolve_epsilon(budget: Section) -> float:
    epsilon = budget.get("dp_target_epsilon", DEFAULT_EPSILON)
    if epsilon > DEFAULT_EPSILON:
        message = f"is {shown(epsilon)}, which is a weak guarantee"
        budget.warn("dp_target_epsilon", message, f"keep it to {shown(DEFAULT_EPSILON)} or less if you can")
    return epsilon


def resolve_record_delta(root: Section, records: int) -> float:
    budget = root["policies.model_release_policy"]
    delta = budget.get("dp_delta", 1 / max(records, ASSUMED_POPULATION))
    if records and delta > 1 / records:  # Such a δ would allow publishing a record picked at random.
        message = f"is {shown(delta)}, above 1/{records}, one over {size_in_words(root)}"
        budget.error("dp_delta", message, "lower it, as in dp_delta: 1e-5")
    return delta


def resolve_delta(budget: Section, privacy: Section) -> float:
    stated = privacy.message.population_size
    population = stated or ASSUMED_POPULATION
    delta = budget.get("dp_delta", 1 / max(population, ASSUMED_POPULATION))
    found = f"is {shown(delta)}, above 1/{population}"
    # Such a δ would allow publishing the data of a device picked at random.
    if delta > 1 / population and stated:
        budget.error("dp_delta", f"{found}, one over population_size", "lower it, or remove it")
    elif delta > 1 / population and privacy.is_sound("population_size"):
        help = "lower it, or state differential_privacy.population_size"
        budget.warn("dp_delta", f"{found}, one over the assumed population", help)
    return delta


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


def with_correlation(privacy: Section, kind: str, request: PrivacyRequest) -> PrivacyRequest:
    """`kind` is the mechanism's name."""
    stated = {each: _parameters(privacy, kind, each) for each in Mechanism if each.fields}
    # Given coefficients are as many as the bands.
    name, column = next(iter(stated[Mechanism.BANDED]), ("bands", ()))
    bands = privacy.message.bands or len(column) or None
    if (
        bands
        and request.sampling is Sampling.POISSON
        and request.max_aggregation_size
        and bands > request.most_groups
    ):
        privacy.error(
            "bands" if privacy.has("bands") else name,
            f"makes {bands:,} groups, but {request.population:,} devices make only {request.most_groups:,} that can "
            f"each fill a round of {request.max_aggregation_size:,}",
            "lower it or over_selection_rate, or remove it to have it chosen",
        )
    is_tuned = _is_tuned(privacy, kind, request.rounds)
    return dataclasses.replace(
        request, parameters=sum(stated.values(), ()), bands=bands, tuned_for_final_model=is_tuned
    )


def _parameters(privacy: Section, kind: str, mechanism: Mechanism) -> Parameters:
    if kind not in (mechanism.name, "AUTO") and privacy.is_sound("type"):
        privacy.ignore(list(mechanism.fields), f"{kind} has no {mechanism.value.parameters}")
    names = [name for name in mechanism.fields if name in FITTED_FIELDS]
    parameters = tuple((name, tuple(getattr(privacy.message, name))) for name in names if privacy.has(name))
    if parameters and privacy.is_sound(*names):
        for problem in mechanism.strategy.problems(parameters, privacy.message.bands):
            privacy.error(*problem)
    return parameters


def _is_tuned(privacy: Section, kind: str, rounds: int) -> bool:
    name = "noise_tuned_for"
    if kind != "AUTO" and not Mechanism[kind].fields and privacy.is_sound("type"):
        privacy.ignore([name], f"{kind} has no correlation to fit")
    is_tuned = privacy.has(name) and privacy.choice(name, "PREFIX_SUMS") == "FINAL_MODEL"
    if is_tuned and rounds > _MOST_TUNED_ROUNDS:
        privacy.ignore(
            [name], f"the noise is fitted to the final model only up to {_MOST_TUNED_ROUNDS:,} rounds"
        )
        return False
    return is_tuned
