"""Resolves a task's phases: the learning process with its optimizers and schedule, and the evaluation."""

import math
import re

from task_builder.privacy.server_steps import Decay, Schedule
from task_builder.spec.catalog import OPTIMIZERS
from task_builder.spec.resolve import serving
from task_builder.spec.resolve.limits import shown
from task_builder.spec.resolve.options import ResolveOptions
from task_builder.spec.resolve.section import Section
from task_builder.spec.task import Algorithm, Evaluation, Mode, Optimizer, Training

DEFAULT_LEARNING_RATES = {"client": 0.1, "server": 1.0}
DEFAULT_FINAL_FRACTIONS = {Decay.COSINE: 0.0, Decay.EXPONENTIAL: 0.1}
_LOCAL_TRAINING_FIELDS = [
    "client_optimizer",
    "client_learning_rate",
    "client_momentum",
    "client_optimizer_parameters",
    "client_epochs",
]
# The server shares devices between tasks in proportion to their weights.
TRAINING_WEIGHT = 100
MAX_WEIGHT = 10_000
_SELECTOR = re.compile(r"every_(\d{1,9})_(round|hour)s?", re.ASCII)


def resolve_training(process: Section, privacy: Section, rounds: int, options: ResolveOptions) -> Training:
    """Everything but `privacy`, which is the accountant's to fill in."""
    algorithm = Algorithm[process.choice("type", "FED_AVG")]
    if algorithm is Algorithm.FED_PROX:
        process.require("proximal_strength", "add it, as in proximal_strength: 0.01", "FED_PROX")
    elif process.is_sound("type"):
        reason = f"{algorithm.name} has no proximal term"
        process.ignore(["proximal_strength"], reason, "remove it, or use type: FED_PROX")

    if algorithm is Algorithm.FED_SGD:
        process.ignore(_LOCAL_TRAINING_FIELDS, "with FED_SGD a device sends a gradient and takes no step")
        client = Optimizer("SGD", DEFAULT_LEARNING_RATES["client"], dict(OPTIMIZERS["SGD"].defaults))
        epochs = 1
    else:
        client = _optimizer(process, "client")
        epochs = process.get("client_epochs", 1)

    serving.check_artifact_urls(process, options)
    return Training(
        algorithm=algorithm,
        client_optimizer=client,
        server_optimizer=_optimizer(process, "server"),
        schedule=_schedule(process["server_learning_rate_schedule"], rounds),
        client_epochs=epochs,
        proximal_strength=process.message.proximal_strength,
        cohort=serving.resolve_cohort(process["runtime_config"]),
        privacy=None,
        release_only_noised_values=privacy.message.release_only_noised_values,
    )


def _optimizer(process: Section, side: str) -> Optimizer:
    name = process.choice(f"{side}_optimizer", "SGD")
    defaults = OPTIMIZERS[name].defaults
    block = process[f"{side}_optimizer_parameters"]
    # Momentum is used so often that its field stands beside the learning rate.
    places = {field.name: (block, field.name) for field in block.message.DESCRIPTOR.fields}
    places["momentum"] = (process, f"{side}_momentum")
    parameters = {}
    for parameter, (section, field) in places.items():
        if parameter in defaults:
            parameters[parameter] = section.get(field, defaults[parameter])
        elif process.is_sound(f"{side}_optimizer"):
            users = ", ".join(other for other, kind in OPTIMIZERS.items() if parameter in kind.defaults)
            section.ignore([field], f"{name} has no {parameter}", f"remove it, or use {users}")
    return Optimizer(name, process.get(f"{side}_learning_rate", DEFAULT_LEARNING_RATES[side]), parameters)


def _schedule(section: Section, rounds: int) -> Schedule:
    """`rounds` is 0 when the spec's is at fault."""
    decay = Decay[section.choice("decay", "CONSTANT")]
    warmup = section.message.warmup_rounds
    found = f"is {warmup}, but the task has only {rounds} rounds"
    if decay is Decay.CONSTANT:
        if section.is_sound("decay"):
            help = "remove it, or set decay to COSINE or EXPONENTIAL"
            section.ignore(["decay_rounds", "final_fraction"], "the rate does not decay", help)
        if 0 < rounds < warmup:
            section.warn("warmup_rounds", f"{found}: the rate never reaches its full value", "shorten it")
        return Schedule(warmup_rounds=warmup)
    if 0 < rounds <= warmup:
        section.error("warmup_rounds", f"{found}: none is left for the decay", "shorten it, or remove decay")
    return Schedule(
        warmup_rounds=warmup,
        decay=decay,
        decay_rounds=section.get("decay_rounds", max(rounds - warmup, 1)),
        final_fraction=section.get("final_fraction", DEFAULT_FINAL_FRACTIONS[decay]),
    )


def resolve_evaluation(section: Section, mode: Mode, population: str, options: ResolveOptions) -> Evaluation:
    if section.has("source_training_population") and section.message.source_training_population != population:
        serving.check_population_name(section, "source_training_population")
    if mode is Mode.EVAL_ONLY and not (options.build_artifact_only or options.serving.evaluates_once):
        section.require(
            "source_training_task_id", "give the id of the training task to evaluate", "EVAL_ONLY"
        )
    serving.check_artifact_urls(section, options)
    period, unit = _checkpoint_period(section)
    return Evaluation(
        cohort=serving.resolve_cohort(section),
        every_rounds=period if unit == "round" else None,
        every_hours=period if unit == "hour" else None,
        traffic_weight=_traffic_weight(section),
        source_population=section.get("source_training_population", population),
        source_task_id=section.message.source_training_task_id,
        max_participations=section.message.max_participations or None,
    )


def _checkpoint_period(section: Section) -> tuple[int, str]:
    written = section.get("checkpoint_selector", "every_1_round")
    match = _SELECTOR.fullmatch(written.strip().lower().replace("-", "_"))
    if not match or not int(match[1]):
        section.error(
            "checkpoint_selector",
            f"is {shown(written)}, which " + ("selects nothing" if match else "is not a selector"),
            'write "every_K_round" or "every_K_hour" with K from 1 to 999999999, as in "every_10_round"',
        )
        return 1, "round"
    section.message.checkpoint_selector = f"every_{int(match[1])}_{match[2]}"
    return int(match[1]), match[2]


def _traffic_weight(section: Section) -> int:
    share = serving.as_written(section.message.evaluation_traffic)
    return MAX_WEIGHT if share == 1 else min(math.floor(TRAINING_WEIGHT * share / (1 - share)), MAX_WEIGHT)
