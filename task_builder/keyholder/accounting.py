"""What a task's terms cost each device, worked out from the noise that the keyholder itself will add."""

import dataclasses
import math

from task_builder.privacy.mechanisms import Mechanism
from task_builder.privacy.mechanisms.independent import Strategy
from task_builder.runtime.accounting import gaussian
from task_builder.runtime.accounting.cost import TAIL_SHARE
from task_builder.runtime.device.terms import AGREEMENT_SLACK, PhaseTerms, SecureAggregation, TaskTerms
from task_builder.runtime.round.graphs import EVALUATION, TRAINING
from task_builder.runtime.secure.noise import CORRELATIONS

_MOST_ROUNDS, _MOST_ELEMENTS = 1_000_000, 1 << 28
_MOST_COEFFICIENTS = {"blt_decays": 64, "blt_scales": 64, "band_coefficients": 100_000}


class Unsound(Exception):
    """The keyholder cannot vouch for the terms. The message says why."""


def mu_of(terms: TaskTerms) -> float:
    """Of the whole task, as one Gaussian mechanism. It counts only on the limits that a device keeps itself."""
    if not (secure := terms.secure_aggregation):
        raise Unsound("the task has no secure aggregation")
    if not terms.phases.keys() <= {TRAINING, EVALUATION} or terms.rounds > _MOST_ROUNDS:
        raise Unsound(f"a task has only training and evaluation, and at most {_MOST_ROUNDS:,} rounds")
    strategy = _strategy(secure)
    mu = math.sqrt(sum(_mu_squared(terms, name, phase, strategy) for name, phase in terms.phases.items()))
    # Devices show their users these figures, and add them up.
    if not (
        terms.mu
        and mu <= terms.mu * AGREEMENT_SLACK
        and epsilon_of(mu, terms.delta) <= terms.epsilon * AGREEMENT_SLACK
    ):
        raise Unsound(
            f"they state ε = {terms.epsilon:.6g}, and their noise gives ε = {epsilon_of(mu, terms.delta):.6g}"
        )
    return mu


def epsilon_of(mu: float, delta: float) -> float:
    return gaussian.epsilon(mu, delta * (1 - TAIL_SHARE)) if mu else 0.0


def _strategy(secure: SecureAggregation) -> Strategy:
    kind = Mechanism[secure.mechanism].strategy if secure.mechanism in list(CORRELATIONS) else None
    if not kind or secure.parameters.keys() != {field.name for field in dataclasses.fields(kind)}:
        raise Unsound("their mechanism is not one with a fixed clip, or has other parameters")
    for name, values in secure.parameters.items():
        is_in_range = all(type(each) in (int, float) and 0 <= each <= 1 for each in values)
        if not (0 < len(values) <= _MOST_COEFFICIENTS[name] and is_in_range):
            raise Unsound(f"{name} has too many values, or one that is not from 0 to 1")
    for field, problem, _ in kind.problems(tuple(secure.parameters.items()), 0) if secure.parameters else ():
        raise Unsound(f"{field} {problem}")
    return kind(**secure.parameters)


def _mu_squared(terms: TaskTerms, name: str, phase: PhaseTerms, strategy: Strategy) -> float:
    correlated = [bound for bound in phase.bounds if bound.is_correlated]
    if len(correlated) > (name == TRAINING) or phase.size > _MOST_ELEMENTS:
        raise Unsound(f"in {name}, the upload is too large, or too many of its runs have correlated noise")
    if type(phase.rounds) is not int or (name == TRAINING and not 0 < phase.rounds == terms.rounds):
        raise Unsound(f"{name} does not have the task's rounds")
    total = 0.0
    for bound in phase.bounds:
        assert bound.norm and bound.step  # Reading the terms has seen to it.
        sensitivity, deviation = float(phase.max_participations), 1.0
        if bound.is_correlated:
            joined = min(phase.max_participations, -(-terms.rounds // phase.separation))
            try:
                sensitivity = strategy.sensitivity_squared(terms.rounds, phase.separation, joined)
            except ValueError as failure:
                raise Unsound(str(failure)) from None
            deviation = math.sqrt(strategy.round_variances(terms.rounds).max())
        # With finer steps, a float64's last bit would be worth more than a step, and leave the low bits bare.
        if not 0 < (bound.stddev or 0) * deviation <= bound.step * 2**31:
            raise Unsound(f"in {name}, a run has no noise, or steps that are too fine for it")
        total += sensitivity * (bound.norm / (bound.stddev or 0)) ** 2
    return total
