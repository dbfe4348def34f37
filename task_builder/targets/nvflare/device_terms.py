"""The terms that an edge job shows its devices."""

import hashlib
import math
import pathlib
from collections.abc import Iterator

from task_builder.compiler.phases import Compiled
from task_builder.privacy.conditions import guarantee_on
from task_builder.privacy.plan import COUNT_CLIP
from task_builder.runtime.device.manifest import MANIFEST, Manifest
from task_builder.runtime.device.terms import Bound, PhaseTerms, TaskTerms
from task_builder.runtime.round.graphs import TRAINING, Role, Round, with_role
from task_builder.runtime.round.runner import Runner
from task_builder.runtime.server.rules import Rules
from task_builder.targets import TARGETS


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
        bounds = tuple(_bounds(compiled, phase.round, Manifest.from_json(listing), adapts))
        limits = (plan.participations, plan.gap) if name == TRAINING else (plan.request.evaluations_joined, 1)
        phases[name] = PhaseTerms(hashlib.sha256(listing).hexdigest(), *limits, bounds)
    rounds = rules.training.rounds if rules.training else 0
    mu = None if cost.sampled else cost.mu
    return TaskTerms(rules.key, rules.name, rounds, guarantee.epsilon, guarantee.delta, mu, phases)


def _bounds(compiled: Compiled, round_: Round, manifest: Manifest, adapts: bool) -> Iterator[Bound]:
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
            yield Bound(start, size, COUNT_CLIP)
            continue
        name = with_role(round_.prepare.outputs, bound_role)[0].name
        if adapts and role is Role.UPDATE:
            yield Bound(start, size, None, offsets[name])
        else:
            yield Bound(start, size, float(broadcast[name]))
