"""One mechanism under one request's participation rules: from noise to ε, and back."""

import dataclasses
import functools
import math
from collections.abc import Callable

from scipy import optimize

from task_builder.privacy.figures import round_up
from task_builder.privacy.mechanisms import Mechanism
from task_builder.privacy.mechanisms.independent import Strategy
from task_builder.privacy.plan import MetricsNoise, PrivacyPlan, PrivacyRequest, Sampling
from task_builder.runtime.accounting import gaussian, poisson
from task_builder.runtime.accounting.cost import TAIL_SHARE, Cost, Sampled

# A multiplier this small means "noise off", so by default the clipped count's noise is off too.
NOISE_OFF = 1e-8
_LOG_TAIL_CHANCE = -136 * math.log(2)
_MOST_DRAWS_A_ROUND = 2**31  # A model must fit into a protobuf message, so it has at most 2²⁹ weights.
LEAST_NOISE = 1e-9
MOST_NOISE = 1e9
# The answer is short enough to be written into a spec, where it gives the same ε.
_DIGITS = 6
_GROUP_STRIDE, _MOST_GROUP_EPSILON = 1.05, 30


@dataclasses.dataclass(frozen=True)
class Accountant:
    request: PrivacyRequest
    mechanism: Mechanism
    sampling: Sampling
    strategy: Strategy = dataclasses.field(default_factory=Strategy)
    # A plan's. Otherwise it follows from the share and the update's noise.
    metrics: MetricsNoise | None = None

    @classmethod
    def for_request(cls, request: PrivacyRequest, mechanism: Mechanism, sampling: Sampling) -> "Accountant":
        return cls(request, mechanism, sampling, mechanism.strategy.fitted(request, sampling))

    @classmethod
    def for_plan(cls, plan: PrivacyPlan) -> "Accountant":
        metrics = plan.metrics and plan.metrics.times(1 / plan.request.noise_factor)
        return cls(plan.request, plan.mechanism, plan.sampling, plan.strategy, metrics)

    @property
    def _groups(self) -> int:
        return self.strategy.bands or 1 if self.sampling is Sampling.POISSON else 1

    def _limits(self, rounds: int | None = None) -> PrivacyRequest:
        """The request up to that round. Taking turns in groups keeps a device's rounds apart too."""
        gap = max(self.request.gap, self._groups)
        return dataclasses.replace(self.request, rounds=rounds or self.request.rounds, minimum_separation=gap)

    def _draws(self, rounds: int | None = None) -> tuple[float, int]:
        """A unit's chance of being drawn, and how often it may be. Its columns of a banded matrix never overlap."""
        chance = min(1.0, self.request.sampling_probability * self._groups)
        return chance, -(-self._limits(rounds).draws // self._groups)

    def sensitivity_squared(self, rounds: int | None = None) -> float:
        """Over the first `rounds` rounds, or all of them, in clip norms. It counts on no sampling."""
        request = self._limits(rounds)
        if request.metrics and request.only_evaluates:
            return request.metrics.participations
        return self.strategy.sensitivity_squared(request.rounds, request.gap, request.releases)

    def metrics_noise(self, noise: float) -> MetricsNoise | None:
        """The share goes half to training and half to evaluation, if there is any."""
        request, asked = self.request, self.request.metrics
        if self.metrics or not asked:
            return self.metrics
        if request.only_evaluates:
            return MetricsNoise(0.0, noise)
        share = asked.share / 2 if asked.evaluations else asked.share
        mu = math.sqrt(self.sensitivity_squared() * share / (1 - asked.share)) / noise  # Of each phase.
        training = math.sqrt(self._limits().releases) / mu
        if self.sampling is Sampling.POISSON and noise > NOISE_OFF:
            # Sampled training has no one μ, so evaluation takes its share of the budget's.
            mu = math.sqrt(share) / (_noise_for_one_release(request) or MOST_NOISE)
        return MetricsNoise(
            training, math.sqrt(request.evaluations_joined) / mu if asked.evaluations else None
        )

    def mu_without_sampling(self, noise: float, rounds: int | None = None) -> float:
        """Of all that is noised, as one Gaussian mechanism. Every evaluation counts, however few the rounds."""
        parts = [math.sqrt(self.sensitivity_squared(rounds)) / noise]
        if (metrics := self.metrics_noise(noise)) and not self.request.only_evaluates:
            joined = self._limits(rounds).releases
            parts += [math.sqrt(joined) / metrics.training, self._evaluation_mu(metrics)]
        return math.hypot(*parts)

    def _evaluation_mu(self, metrics: MetricsNoise) -> float:
        return math.sqrt(self.request.evaluations_joined) / metrics.evaluation if metrics.evaluation else 0.0

    def covers_tails(self, epsilon: float) -> bool:
        """Whether the share kept back is at least (1 + e^ε) times the chance that any draw loses precision."""
        draws = _MOST_DRAWS_A_ROUND * self.request.draws
        log_cost = epsilon + math.log1p(math.exp(-epsilon)) + math.log(draws) + _LOG_TAIL_CHANCE
        return log_cost <= math.log(self.request.delta) + math.log(TAIL_SHARE)

    def epsilon_without_sampling(self, noise: float, rounds: int | None = None) -> float:
        return self.epsilon_of(Cost(self.mu_without_sampling(noise, rounds)))

    def epsilon(self, noise: float, rounds: int | None = None) -> float:
        return self.epsilon_of(self.cost(noise, rounds))

    def group_epsilon(self, noise: float, members: int) -> float:
        """An upper bound for so many units together, at the same δ.

        An (ε, δ) for one gives a group of k the pair (kε, k·e^((k−1)ε)·δ).
        """
        cost, bound = self.cost(noise), self.epsilon_of(Cost(members * self.mu_without_sampling(noise)))
        guess = _GROUP_STRIDE * self.epsilon_of(cost)
        while 0 < members * guess < min(bound, _MOST_GROUP_EPSILON):
            found = cost.epsilon(self.request.delta / (members * math.exp((members - 1) * guess)))
            if found <= guess:
                return members * found
            guess = _GROUP_STRIDE * found
        return bound

    def total_epsilon(self, noise: float) -> float:
        return self.epsilon_of(self.request.earlier + self.cost(noise))

    def epsilon_of(self, cost: Cost) -> float:
        return cost.epsilon(self.request.delta)

    def cost(self, noise: float, rounds: int | None = None) -> Cost:
        if self.sampling is Sampling.NONE:
            return Cost(self.mu_without_sampling(noise, rounds))
        unsampled_mu = 0.0
        if metrics := self.metrics_noise(noise):
            noise, unsampled_mu = (
                1 / math.hypot(1 / noise, 1 / metrics.training),
                self._evaluation_mu(metrics),
            )
        return Cost(unsampled_mu, (Sampled(noise, *self._draws(rounds)),))

    @property
    def delta_excuses_everything(self) -> bool:
        """Whether a device is so seldom sampled that δ alone covers publishing its data."""
        chance = poisson.chance_of_joining(*self._draws())
        return self.sampling is Sampling.POISSON and chance <= self.request.delta * (1 + 1e-9)

    def calibrated_noise(self) -> float | None:
        """The least multiplier that meets the budgets. None if none does, or if no noise is needed."""
        if self.delta_excuses_everything:
            return None
        request = self.request
        guess = 1.0
        if self.sampling is Sampling.POISSON:
            # Many sampled rounds are close to one Gaussian with μ² = q²·T·(e^(1/z²) − 1).
            single, (chance, draws) = _noise_for_one_release(request), self._draws()
            spread = chance**2 * draws * (single or MOST_NOISE) ** 2
            guess = math.log1p(1 / spread) ** -0.5
        return _least_noise(request, self.cost, guess)

    def clipped_count_stddev(self, noise: float) -> float | None:
        if not self.mechanism.adaptive:
            return None
        default = NOISE_OFF if noise <= NOISE_OFF else 0.05 * self.request.report_goal  # The latter is TFF's.
        return self.request.clipped_count_stddev or default

    def plan(self, noise: float) -> PrivacyPlan | None:
        """None when an adaptive clip's count would use up the whole budget, leaving none for the update."""
        factor, metrics = self.request.noise_factor, self.metrics_noise(noise)
        update_noise = noise * factor
        if count_stddev := self.clipped_count_stddev(noise):
            # A device moves the centred count by ½, so z⁻² = z_update⁻² + (2·count_stddev)⁻².
            count_share = noise / (2 * count_stddev)
            if count_share >= 1:
                return None
            update_noise = noise / math.sqrt((1 - count_share) * (1 + count_share))
        return PrivacyPlan(
            request=self.request,
            mechanism=self.mechanism,
            sampling=self.sampling,
            noise_multiplier=noise,
            update_noise_multiplier=update_noise,
            clipped_count_stddev=count_stddev,
            parameters=self.strategy.parameters,
            gap=self.request.gap,
            participations=self.request.participations,
            epsilon=self.epsilon(noise),
            metrics=metrics and metrics.times(factor),
            total_epsilon=self.total_epsilon(noise) if self.request.total_target_epsilon else None,
        )


def _least_noise(request: PrivacyRequest, cost: Callable[[float], Cost], guess: float = 1.0) -> float | None:
    """That meets both the task's own budget and the total one."""
    noise = least_noise(lambda z: cost(z).epsilon(request.delta), request.target_epsilon, guess)
    limit = request.total_target_epsilon
    if not (noise and limit) or (request.earlier + cost(noise)).epsilon(request.delta) <= limit:
        return noise
    return least_noise(lambda z: (request.earlier + cost(z)).epsilon(request.delta), limit, noise)


@functools.lru_cache(maxsize=16)
def _noise_for_one_release(request: PrivacyRequest) -> float | None:
    """The 1/μ of a Gaussian mechanism that spends all that the task may."""
    if request.total_target_epsilon:
        return _least_noise(request, lambda noise: Cost(1 / noise))
    return least_noise(lambda noise: gaussian.epsilon(1 / noise, request.delta), request.target_epsilon)


def least_noise(epsilon_of: Callable[[float], float], target: float, guess: float = 1.0) -> float | None:
    """A multiplier for which `epsilon_of` was seen to meet the target, or None if MOST_NOISE does not."""

    def multiplier(log_noise: float) -> float:
        return min(max(round_up(math.exp(log_noise), _DIGITS), LEAST_NOISE), MOST_NOISE)

    @functools.cache
    def excess(noise: float) -> float:
        """Positive when the noise is too small. Logarithmic, so that it is close to linear in log noise."""
        found = epsilon_of(noise)
        size = abs(math.log(max(found, target * 1e-3, 5e-324)) - math.log(target))
        if found > target:
            return size + 1e-300
        passing.append(noise)
        return -size

    passing: list[float] = []
    near = math.log(min(max(guess, LEAST_NOISE), MOST_NOISE))
    too_small = excess(multiplier(near)) > 0
    stride = 0.2 if too_small else -0.2
    while (excess(multiplier(near + stride)) > 0) == too_small:
        if multiplier(near + stride) in (LEAST_NOISE, MOST_NOISE):
            return min(passing, default=None)
        near, stride = near + stride, stride * 2
    optimize.brentq(lambda log_noise: excess(multiplier(log_noise)), near, near + stride, xtol=1e-5)
    return min(passing)
