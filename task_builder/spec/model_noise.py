"""How much of a task's noise is left in the trained model."""

import dataclasses
import math

from task_builder.privacy import noise
from task_builder.privacy.server_steps import round_weights
from task_builder.spec.task import Optimizer, Training


@dataclasses.dataclass(frozen=True)
class ModelNoise:
    """Neither figure counts on later rounds' training to pull the noise back."""

    stddev: float  # On each weight. An adaptive optimizer counts as taking the average gradient as its step.
    # With more parameters, the noise is longer in L2 than all the updates at their clip norm and in one direction.
    most_parameters: float


def model_noise(training: Training) -> ModelNoise:
    plan = training.privacy
    assert plan is not None
    request, scale = plan.request, _gain(training.server_optimizer)
    # Both are in clip norms, for a server learning rate of 1.
    reach = float(round_weights(request.server, request.rounds).sum()) * request.steps_in_a_round
    stddev = noise.final_model_stddev(plan) / request.report_goal
    if steps := request.records:  # Each site adds noise of its own, to each step.
        stddev *= math.sqrt(request.report_goal * steps.steps) / (steps.batch_size * steps.mean_share)
        client = training.client_optimizer
        scale *= _gain(client) / (1 - client.parameters.get("momentum", client.parameters.get("beta_1", 0)))
    ratio = reach / stddev if stddev else math.inf
    return ModelNoise(stddev * request.clip_norm * scale, min(ratio * ratio, 1e300))


def _gain(optimizer: Optimizer) -> float:
    return optimizer.learning_rate if optimizer.name == "SGD" else 1 - optimizer.parameters.get("beta_1", 0)
