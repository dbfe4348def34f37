"""Lists what travels in a round, and fails a round that is not the mechanism that was accounted for."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from task_builder.compiler.graph.internals import GraphDef
from task_builder.compiler.lowering.rounds import Lowered
from task_builder.compiler.processes.record_gradients import GRADIENT, STATISTICS
from task_builder.compiler.verify import dataflow, probes
from task_builder.compiler.verify.dataflow import METRICS, STATE, WEIGHTS
from task_builder.compiler.verify.traffic import Aggregation, Traffic, Transfer
from task_builder.privacy.noise import round_stddevs
from task_builder.privacy.plan import COUNT_CLIP, STEPS_PER_STDDEV, PrivacyPlan
from task_builder.runtime.round.graphs import Graph, Port, Role, with_role
from task_builder.runtime.round.seeding import is_random
from task_builder.spec.task import Task, Training
from task_builder.support.diagnostics import TaskBuilderError, error

_ROUNDING = 1e-6
_LOG_FALSE_ALARM = 25  # Right noise is called wrong with probability below 2e^-25.


@dataclasses.dataclass(frozen=True)
class NoisySumClaim:
    """In the first round."""

    bound: float
    stddev: float


@dataclasses.dataclass(frozen=True)
class Claims:
    # By the furthest that the sum reaches: the update's is WEIGHTS, the count's STATE, and the statistics' METRICS.
    sums: Mapping[str, NoisySumClaim]
    only_noised_values: bool


def training_claims(training: Training, statistics_bound: float) -> Claims | None:
    if not (plan := training.privacy):
        return None
    clip = plan.request.clip_norm
    sums = {WEIGHTS: NoisySumClaim(clip, clip * float(round_stddevs(plan)[0]))}
    if plan.clipped_count_stddev:
        sums[STATE] = NoisySumClaim(COUNT_CLIP, plan.clipped_count_stddev)
    if plan.metrics:
        sums[METRICS] = NoisySumClaim(statistics_bound, statistics_bound * plan.metrics.training)
    return Claims(sums, only_noised_values=not training.sends_exact_values)


def step_claims(plan: PrivacyPlan, statistics_bound: float, *, training: bool) -> dict[str, NoisySumClaim]:
    """For each private step at a site."""
    clip = plan.request.clip_norm
    sums = {GRADIENT: NoisySumClaim(clip, clip * plan.noise_multiplier)} if training else {}
    if noise := plan.metrics and (plan.metrics.training if training else plan.metrics.evaluation):
        sums[STATISTICS] = NoisySumClaim(statistics_bound, statistics_bound * noise)
    return sums


def evaluation_claims(task: Task, statistics_bound: float) -> Claims | None:
    plan = task.plan_with_noised_metrics
    if not (plan and plan.metrics and plan.metrics.evaluation):
        return None
    claim = NoisySumClaim(statistics_bound, statistics_bound * plan.metrics.evaluation)
    return Claims({METRICS: claim}, only_noised_values=True)


def verify(lowered: Lowered, claims: Claims | None = None) -> Traffic:
    """With claims, raises TaskBuilderError, naming each value at fault, unless the round carries them out."""
    flow, clips = dataflow.trace(lowered), probes.find_clips(lowered)
    clipped = {port.name for clip in clips for port in clip.outputs}
    aggregations = tuple(
        Aggregation(
            *_describe(crossing.sent),
            role=crossing.sent.role,
            secure=crossing.secure,
            clipped=(name := crossing.sent.name) in clipped,
            noised=name in flow.additions and not flow.reaches_without_noise[name],
            reaches=tuple(sorted(flow.reaches[name])),
        )
        for crossing in lowered.sums
    )
    if claims:
        faults = [f"{name} would show the noise, or its secret" for name in flow.leaks]
        faults += _unprotected(aggregations, flow, claims.only_noised_values)
        faults = (
            faults or list(_badly_drawn(lowered, flow)) or list(_unaccounted(lowered, flow, clips, claims))
        )
        if faults:
            raise audit_failure(faults)
    return Traffic(
        tuple(Transfer(*_describe(crossing.sent), crossing.sent.role) for crossing in lowered.broadcasts),
        aggregations,
    )


def audit_failure(faults: Sequence[str]) -> TaskBuilderError:
    help = "the compiled round is not the one that was accounted for, so nothing was built"
    return TaskBuilderError(*(error(f"the audit failed: {fault}", help) for fault in faults))


def _describe(port: Port) -> tuple[str, str, tuple[int, ...]]:
    if None in port.shape or port.dtype == "string":
        raise TaskBuilderError.of(f"the audit cannot classify {port.name}: it has no fixed size")
    return port.name, port.dtype, port.fixed_shape


def _unprotected(
    aggregations: Sequence[Aggregation], flow: dataflow.Flow, only_noised: bool
) -> Iterator[str]:
    for value in aggregations:
        lacks = " or ".join(
            word for word, has in (("clipping", value.clipped), ("noise", value.noised)) if not has
        )
        if not lacks:
            continue
        if dataflow.WEIGHTS in value.reaches:
            yield f"{value.name} reaches the model's weights without {lacks}"
        elif dataflow.STATE in value.reaches:
            yield f"{value.name} reaches the server's state without {lacks}"
        elif only_noised or value.name in flow.additions:
            yield f"{value.name} leaves devices without {lacks}"


def _draw_ports(lowered: Lowered) -> dict[str, Port]:
    return {port.name: port for port in with_role(lowered.round.result.inputs, Role.NOISE)}


def _badly_drawn(lowered: Lowered, flow: dataflow.Flow) -> Iterator[str]:
    if is_random(GraphDef.FromString(lowered.round.result.graph_def)):
        yield "the server's graph draws numbers that our runtime could not feed it"
    ports, sums = _draw_ports(lowered), {crossing.sent.name: crossing.sent for crossing in lowered.sums}
    used = [draw for additions in flow.additions.values() for each in additions for draw in each.draws]
    for name, additions in flow.additions.items():
        draws = [draw for each in additions for draw in each.draws]
        if len(additions) > 1 or [(used.count(d), ports[d].shape) for d in draws] != [(1, sums[name].shape)]:
            yield f"{name} does not get exactly one draw of noise, of its own, on each element"
        elif draws[0] in flow.weak_draws:
            yield f"{name} gets noise that is not drawn from both a secret and fresh entropy"
        elif not additions[0].is_float64:
            yield f"{name} does not get its noise in float64"
        elif name in flow.unrounded or name not in flow.releases:
            yield f"{name} is not rounded after it gets its noise"


def _unaccounted(
    lowered: Lowered, flow: dataflow.Flow, clips: Sequence[Graph], claims: Claims
) -> Iterator[str]:
    probe, unclaimed = probes.Probe.of(lowered), dict(claims.sums)
    ports, sums = (
        _draw_ports(lowered),
        {crossing.received.name: crossing.received for crossing in lowered.sums},
    )
    for group in probe.clip_groups(clips):
        if not (noised := [name for name in group.uploads if name in flow.additions]):
            continue
        names, reached = ", ".join(noised), set().union(*(flow.reaches[name] for name in noised))
        furthest = next(
            (each for each in (dataflow.WEIGHTS, dataflow.STATE) if each in reached), dataflow.METRICS
        )
        if not (claim := unclaimed.pop(furthest, None)):
            yield f"{names} is a further noisy sum, which the accountant has not counted"
            continue
        if not group.bound <= claim.bound * (1 + _ROUNDING):
            yield f"{names} is clipped to a norm of {group.bound:.6g}, not {claim.bound:.6g}"
        for name in noised:
            (addition,) = flow.additions[name]
            sample = probe.sample(sums[name], ports[min(addition.draws)], addition.noise, flow.releases[name])
            if fault := wrong_noise(sample, claim.stddev):
                yield f"{name} {fault}"


def wrong_noise(sample: probes.NoiseSample, stddev: float) -> str:
    if not _is_plausible(math.sqrt(sample.squared_draw / sample.size), sample.size):
        return "gets draws that are not standard normal"
    if not math.isclose(sample.stddev, stddev, rel_tol=_ROUNDING):
        return f"gets noise with a standard deviation of {sample.stddev:.6g}, not {stddev:.6g}"
    # The state holds the clip norm in float32, which can move the standard deviation across a power of two.
    step = 2.0 ** math.floor(math.log2(stddev * (1 - _ROUNDING) / STEPS_PER_STDDEV))
    if np.any(np.asarray(sample.released, np.float64) % step):
        return f"is not rounded to multiples of {step:g}"
    return ""


def _is_plausible(ratio: float, size: int) -> bool:
    """Laurent and Massart's bounds on a χ² variable. Below 100 draws, the lower one only rules out zero."""
    spread = 2 * math.sqrt(_LOG_FALSE_ALARM / size)
    return max(1 - spread, 0) < ratio**2 < 1 + spread + 2 * _LOG_FALSE_ALARM / size
