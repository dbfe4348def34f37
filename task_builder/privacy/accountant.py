"""One mechanism under one request's participation rules: from noise to ε, and back."""

import dataclasses
import math

from task_builder.privacy import blt, calibration, gaussian, poisson, tree
from task_builder.privacy.plan import BltBuffers, Mechanism, PrivacyPlan, PrivacyRequest, Sampling

# A multiplier this small means "noise off", so by default the clipped count's noise is off too.
NOISE_OFF = 1e-8


@dataclasses.dataclass(frozen=True)
class Accountant:
    request: PrivacyRequest
    mechanism: Mechanism
    sampling: Sampling
    buffers: BltBuffers | None

    @classmethod
    def for_request(cls, request: PrivacyRequest, mechanism: Mechanism, sampling: Sampling) -> "Accountant":
        buffers = None
        if mechanism is Mechanism.BLT:
            buffers = request.blt or blt.best_buffers(request.rounds, request.gap, request.participations)
        return cls(request, mechanism, sampling, buffers)

    @classmethod
    def for_plan(cls, plan: PrivacyPlan) -> "Accountant":
        return cls(plan.request, plan.mechanism, plan.sampling, plan.blt)

    def sensitivity_squared(self, rounds: int | None = None) -> float:
        """Over the first `rounds` rounds, or all of them, in clip norms. It counts on no sampling."""
        request = dataclasses.replace(self.request, rounds=rounds or self.request.rounds)
        if self.buffers:
            return blt.sensitivity_squared(self.buffers, request.rounds, request.gap, request.participations)
        if lengths := self.mechanism.tree_lengths(request.rounds):
            return tree.sensitivity_squared(lengths, request.gap, request.participations)
        return request.participations

    def epsilon_without_sampling(self, noise: float, rounds: int | None = None) -> float:
        return gaussian.epsilon(math.sqrt(self.sensitivity_squared(rounds)) / noise, self.request.delta)

    def epsilon(self, noise: float, rounds: int | None = None) -> float:
        if self.sampling is Sampling.NONE:
            return self.epsilon_without_sampling(noise, rounds)
        request = self.request
        return poisson.epsilon(noise, request.sampling_probability, rounds or request.rounds, request.delta)

    @property
    def delta_excuses_everything(self) -> bool:
        """Whether a device is so seldom sampled that δ alone covers publishing its data."""
        chance = poisson.chance_of_joining(self.request.sampling_probability, self.request.rounds)
        return self.sampling is Sampling.POISSON and chance <= self.request.delta * (1 + 1e-9)

    def calibrated_noise(self) -> float | None:
        """The least multiplier that meets the target ε. None if none does, or if no noise is needed."""
        if self.delta_excuses_everything:
            return None
        request = self.request
        guess = 1.0
        if self.sampling is Sampling.POISSON:
            # Many sampled rounds are close to one Gaussian with μ² = q²·T·(e^(1/z²) − 1).
            single = calibration.least_noise(
                lambda noise: gaussian.epsilon(1 / noise, request.delta), request.target_epsilon
            )
            spread = (
                request.sampling_probability**2 * request.rounds * (single or calibration.MOST_NOISE) ** 2
            )
            guess = math.log1p(1 / spread) ** -0.5
        return calibration.least_noise(self.epsilon, request.target_epsilon, guess)

    def clipped_count_stddev(self, noise: float) -> float | None:
        if not self.mechanism.adaptive:
            return None
        default = NOISE_OFF if noise <= NOISE_OFF else 0.05 * self.request.report_goal  # The latter is TFF's.
        return self.request.clipped_count_stddev or default

    def plan(self, noise: float) -> PrivacyPlan | None:
        """None when an adaptive clip's count would use up the whole budget, leaving none for the update."""
        update_noise = noise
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
            blt=self.buffers,
            gap=self.request.gap,
            participations=self.request.participations,
            epsilon=self.epsilon(noise),
        )
