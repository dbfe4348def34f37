"""Resolves the learning process: its algorithm, optimizers and schedule."""

from task_builder.frontend.catalog import OPTIMIZERS
from task_builder.frontend.resolve import serving
from task_builder.frontend.resolve.options import ResolveOptions
from task_builder.frontend.resolve.section import Section
from task_builder.frontend.task import Algorithm, Optimizer, Training
from task_builder.privacy.server_steps import Decay, Schedule

DEFAULT_LEARNING_RATES = {"client": 0.1, "server": 1.0}
DEFAULT_FINAL_FRACTIONS = {Decay.COSINE: 0.0, Decay.EXPONENTIAL: 0.1}
_LOCAL_TRAINING_FIELDS = [
    "client_optimizer",
    "client_learning_rate",
    "client_momentum",
    "client_optimizer_parameters",
    "client_epochs",
]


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
