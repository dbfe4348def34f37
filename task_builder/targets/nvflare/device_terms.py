"""The terms that an edge job shows its devices."""

import dataclasses
import hashlib
import math
import pathlib
from collections.abc import Iterator

from task_builder.compiler.phases import Compiled
from task_builder.privacy import noise
from task_builder.privacy.conditions import guarantee_on
from task_builder.privacy.plan import COUNT_CLIP, PrivacyPlan
from task_builder.runtime.device.manifest import MANIFEST, Manifest
from task_builder.runtime.device.terms import Bound, PhaseTerms, SecureAggregation, TaskTerms
from task_builder.runtime.round.graphs import TRAINING, Role, Round, with_role
from task_builder.runtime.round.runner import Runner
from task_builder.runtime.server.rules import Rules
from task_builder.targets import TARGETS

_DEVIATIONS = 14


def device_terms(compiled: Compiled, rules: Rules, programs: pathlib.Path) -> TaskTerms | None:
    """None if a device sends anything that no ε covers."""
    plan = compiled.task.privacy
    if not plan or plan.request.exact_metrics:
        return None
    guarantee = guarantee_on(plan, [TARGETS["edge"]])
    cost, phases = guarantee.accountant.cost(plan.noise_multiplier), {}
    if not math.isfinite(guarantee.epsilon):
        return None
    for name, phase in compiled.phases.items():
        listing = (programs / name / MANIFEST).read_bytes()
        adapts = name == TRAINING and plan.mechanism.adaptive
        found = list(_bounds(compiled, phase.round, manifest := Manifest.from_json(listing), adapts))
        bounds = tuple(sorted((bound for _, bound in found), key=lambda bound: bound.offset))
        if plan.request.keyholder_key:
            cohort = next(each.cohort for each in compiled.task.phases if each.name == name)
            roles = {bound: role for role, bound in found}
            bounds = tuple(
                _masked(each, roles[each], plan, name, cohort.max_aggregation_size) for each in bounds
            )
            assert sum(bound.size for bound in bounds) == manifest.upload.size
        limits = (plan.participations, plan.gap) if name == TRAINING else (plan.request.evaluations_joined, 1)
        rounds = (
            plan.request.rounds
            if name == TRAINING
            else plan.request.metrics.evaluations
            if plan.request.metrics
            else 0
        )
        phases[name] = PhaseTerms(hashlib.sha256(listing).hexdigest(), *limits, bounds, rounds)
    rounds = rules.training.rounds if rules.training else 0
    mu = None if cost.sampled else cost.mu
    key = plan.request.keyholder_key
    secure = SecureAggregation(key, plan.mechanism.name, dict(plan.parameters)) if key else None
    return TaskTerms(rules.key, rules.name, rounds, guarantee.epsilon, guarantee.delta, mu, phases, secure)


def _masked(bound: Bound, role: Role, plan: PrivacyPlan, phase: str, most_devices: int) -> Bound:
    """The step is the smallest at which the largest honest sum and both noises still fit in 31 bits."""
    assert bound.norm
    if role is Role.UPDATE:
        multiplier, noisiest = plan.update_noise_multiplier, float(noise.round_stddevs(plan).max())
    else:
        assert plan.metrics
        multiplier = noisiest = (plan.metrics.training if phase == TRAINING else plan.metrics.evaluation) or 0
    step = 2.0 ** math.ceil(math.log2(bound.norm * (most_devices + _DEVIATIONS * noisiest) / (2**31 - 1)))
    return dataclasses.replace(
        bound,
        step=step,
        stddev=bound.norm * multiplier / plan.request.noise_factor,
        is_correlated=role is Role.UPDATE and plan.mechanism.correlated,
        longest_sum=bound.norm * (most_devices + noisiest * (math.sqrt(bound.size) + _DEVIATIONS))
        + step * math.sqrt(bound.size),
    )


def _bounds(
    compiled: Compiled, round_: Round, manifest: Manifest, adapts: bool
) -> Iterator[tuple[Role, Bound]]:
    with Runner(round_) as runner:
        broadcast = runner.broadcast(runner.initialize(compiled.weights))
    offsets = {part.name: part.offset for part in (*manifest.upload.parts, *manifest.broadcast.parts)}
    for role, bound_role in (
        (Role.UPDATE, Role.CLIP_NORM),
        (Role.BOUNDED_STATISTICS, Role.STATISTICS_BOUND),
        (Role.UNCLIPPED_COUNT, None),
    ):
        if not (ports := with_role(round_.client.outputs, role)):
            continue
        start, size = offsets[ports[0].name], sum(math.prod(port.fixed_shape) for port in ports)
        assert offsets[ports[-1].name] + math.prod(ports[-1].fixed_shape) == start + size
        if not bound_role:
            yield role, Bound(start, size, COUNT_CLIP)
            continue
        name = with_role(round_.prepare.outputs, bound_role)[0].name
        if adapts and role is Role.UPDATE:
            yield role, Bound(start, size, None, offsets[name])
        else:
            yield role, Bound(start, size, float(broadcast[name]))
