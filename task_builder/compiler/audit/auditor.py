"""Lists what travels in a round, and fails a round that is not the mechanism that was accounted for."""

import math
from collections.abc import Iterator, Sequence

from task_builder.compiler.audit import dataflow, probes
from task_builder.compiler.audit.traffic import Aggregation, Traffic, Transfer
from task_builder.compiler.lowering.rounds import Lowered
from task_builder.diagnostics import TaskBuilderError, error
from task_builder.privacy.noise import round_stddevs
from task_builder.privacy.plan import PrivacyPlan
from task_builder.runtime.graphs import Port

_COUNT_CLIP = 0.5  # An adaptive clip's count is of ±½ from each device.
_ROUNDING = 1e-5
_LOG_FALSE_ALARM = 25  # Right noise is called wrong with probability below 2e^-25.


def audit(lowered: Lowered, plan: PrivacyPlan | None = None, *, only_noised_values: bool = False) -> Traffic:
    """With a plan, raises TaskBuilderError, naming each value at fault, unless the round carries it out."""
    flow = dataflow.trace(lowered)
    measured = probes.measure(lowered, flow.noises)
    clipped = {name for group in measured.groups for name in group.uploads}
    aggregations = tuple(
        Aggregation(
            *_describe(crossing.sent),
            role=crossing.sent.role,
            secure=crossing.secure,
            clipped=(name := crossing.sent.name) in clipped,
            noised=name in flow.noises and not flow.reaches_without_noise[name],
            reaches=tuple(sorted(flow.reaches[name])),
        )
        for crossing in lowered.sums
    )
    if plan:
        faults = [f"{name} would show devices the noise, or its seed" for name in flow.secret_broadcasts]
        faults += _unprotected(aggregations, flow, only_noised_values)
        faults = faults or list(_unaccounted(aggregations, flow, measured, plan))
        if faults:
            help = "the compiled round is not the one that was accounted for, so nothing was built"
            raise TaskBuilderError(*(error(f"the audit failed: {fault}", help) for fault in faults))
    return Traffic(
        tuple(Transfer(*_describe(crossing.sent)) for crossing in lowered.broadcasts), aggregations
    )


def _describe(port: Port) -> tuple[str, str, tuple[int, ...]]:
    if None in port.shape or port.dtype == "string":
        raise TaskBuilderError(error(f"the audit cannot classify {port.name}: it has no fixed size"))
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
        elif only_noised or value.name in flow.noises:
            yield f"{value.name} leaves devices without {lacks}"


def _unaccounted(
    aggregations: Sequence[Aggregation], flow: dataflow.Flow, measured: probes.Measurements, plan: PrivacyPlan
) -> Iterator[str]:
    """The accountant knows of one noisy sum that trains the model and, if the clip adapts, one count."""
    values = {value.name: value for value in aggregations}
    draws = [tensor for tensors in flow.noises.values() for tensor in tensors]
    for name, tensors in flow.noises.items():
        if (
            len(tensors) > 1
            or draws.count(tensors[0]) > 1
            or measured.noise[name].shape != values[name].shape
        ):
            yield f"{name} does not get exactly one draw of noise, of its own, on each element"

    clip = plan.request.clip_norm
    update = [(clip, clip * float(round_stddevs(plan)[0]))]
    count = [(_COUNT_CLIP, plan.clipped_count_stddev)] if plan.clipped_count_stddev else []
    for group in measured.groups:
        noised = [name for name in group.uploads if values[name].noised]
        if not noised:
            continue
        names = ", ".join(noised)
        unclaimed = update if any(dataflow.WEIGHTS in values[name].reaches for name in noised) else count
        if not unclaimed:
            yield f"{names} is a further noisy sum, which the accountant has not counted"
            continue
        bound, stddev = unclaimed.pop()
        if not group.bound <= bound * (1 + _ROUNDING):
            yield f"{names} is clipped to a norm of {group.bound:.6g}, not {bound:.6g}"
        size = sum(measured.noise[name].size for name in noised)
        found = probes.l2_norm([measured.noise[name] for name in noised]) / math.sqrt(size)
        if not _is_plausible(found / stddev, size):
            yield f"{names} gets noise with a standard deviation of {found:.3g}, not {stddev:.3g}"


def _is_plausible(ratio: float, size: int) -> bool:
    """Laurent and Massart's bounds on a χ² variable. Below 100 draws, the lower one only rules out zero."""
    spread = 2 * math.sqrt(_LOG_FALSE_ALARM / size)
    return max(1 - spread, 0) < ratio**2 < 1 + spread + 2 * _LOG_FALSE_ALARM / size
