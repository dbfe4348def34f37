"""The back ends: a Target record for each."""

from collections.abc import Iterable

from task_builder.privacy.plan import Condition, Unit
from task_builder.targets.target import NoiseSource, Target, deferred

_TFF = Target(name="tff", title="TFF", server="", emit=deferred(f"{__name__}.tff:emit"))
_LITERT = Target(
    name="litert",
    title="LiteRT",
    server="",
    noise=NoiseSource.NONE,
    keeps_frozen_weights=True,
    runs_loops=False,
    refusals=deferred(f"{__name__}.litert:refusals"),
    emit=deferred(f"{__name__}.litert:emit"),
)
_ODP = Target(
    name="odp",
    title="ODP",
    server="ODP's server",
    provides=frozenset({Condition.ONCE_A_ROUND, Condition.ROUND_BUDGET}),
    remarks={
        Condition.SEPARATION: "ODP's phones forget the separation, by default after 7 days.",
        Condition.FIXED_COHORT: "ODP does replace a phone that is late or has too few examples, and ε leaves that out.",
    },
    runs_loops=False,
    refusals=deferred(f"{__name__}.odp.android:refusals"),
    limits=deferred(f"{__name__}.odp.limits:check"),
    emit=deferred(f"{__name__}.odp.emitter:emit"),
)
_NVFLARE = Target(
    name="nvflare",
    title="NVFlare",
    server="the NVFlare server",
    unit="site",
    protects=frozenset(Unit),
    enforces=frozenset(Condition) - {Condition.NO_REPLAY},
    remarks={
        Condition.NO_REPLAY: "The NVFlare server keeps a population within one total, if its ledger folder is kept."
    },
    noise=NoiseSource.RUNTIME,
    clips_again=True,
    over_selects=False,
    evaluates_once=True,
    limits=deferred(f"{__name__}.nvflare.limits:check"),
    emit=deferred(f"{__name__}.nvflare.emitter:emit"),
)
_EDGE = Target(
    name="edge",
    title="NVFlare's edge system",
    server="the edge server",
    enforces=_NVFLARE.enforces,
    remarks={Condition.NO_REPLAY: _NVFLARE.remarks[Condition.NO_REPLAY].replace("NVFlare", "edge")},
    noise=NoiseSource.RUNTIME,
    clips_again=True,
    evaluates_once=True,
    keeps_frozen_weights=True,
    trust="That server is NVFlare's root and its leaves, with whatever ends TLS in front of them. The operator's "
    "sign-in service is trusted to give each device one identity, for the whole task.",
    aggregates_securely=True,
    device_limits="Whatever the server asks, the browser and Python clients keep the separation, the caps and the "
    "clip themselves, and a total ε that the app sets over all tasks.",
    needs=(_LITERT.name,),
    limits=deferred(f"{__name__}.nvflare.limits:check_edge"),
    emit=deferred(f"{__name__}.nvflare.emitter:emit_edge"),
)

TARGETS = {target.name: target for target in (_TFF, _LITERT, _ODP, _NVFLARE, _EDGE)}
DEFAULT_TARGETS = (_TFF.name, _EDGE.name)


def targets_named(names: Iterable[str]) -> list[Target]:
    """A stored report may name a target of a later release, which is taken to keep no condition."""
    return [
        TARGETS.get(n) or Target(name=n, title=n, server=f"the {n} server", emit=_TFF.emit) for n in names
    ]
