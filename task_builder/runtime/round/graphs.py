"""A round as plain TensorFlow graphs, and how it is stored.

    state ─prepare→ broadcast ─client→ uploads ─(added up outside)→ sums ─result→ next state, metrics

`result` also takes standard normal draws. A value has the same port name in every graph that makes or takes it, and
in every checkpoint.

Where each site adds the noise, `client` takes no examples. It starts from what a site keeps after its private steps:

    broadcast ─begin→ kept;  for each step:  kept, drawn examples ─clip→ sums;  kept, sums, draws ─step→ kept
"""

import dataclasses
import enum
import json
import pathlib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from ..schema import ExampleSchema
from ..stored import from_plain

TRAINING, EVALUATION = "training", "evaluation"  # The phases, each with a round of its own.

# The prefixes of port names.
STATE = "server/"
WEIGHTS = "server/global_model_weights/"
BROADCAST = "broadcast/"
UPLOAD = "upload/"
STATISTICS = "upload/metrics/"
METRIC = "metric/"
RAW_UPDATE = "raw_update/"
NOISE = "noise/"
LOCAL = "local/"

# Of a site whose size is listed, over the largest size. It is among what the site keeps, and the runner sets it.
SITE_SHARE = "local/share"
# What a clip may take for each record beside its rows: whose it is, and the share of the clip norm that it may use.
PERSON, CLIP_SHARE = "person", "clip_share"
# Each record's or person's norm over its limit, before the clip. Only a simulation reads it.
EXCESS = "excess"

BY_SITE = "site/"  # Starts the name of one site's metric, and the site's name follows.

# Three of the statistics.
LOSS, NUM_EXAMPLES, NON_FINITE = (STATISTICS + n for n in ("loss", "num_examples", "non_finite_devices"))

# With noised metrics: what ends the name of a metric's standard error, and the name of the noised count of devices.
STANDARD_ERROR, PARTICIPANTS = "_standard_error", "participants"

# The client graph's port for serialized tf.train.Examples, and the one node that reads it.
EXAMPLES = "examples"
EXAMPLES_DATASET = "examples_dataset"

# Whatever clips does so to this share below the clip norm, since float32 overshoots by up to 7.4e-6.
CLIP_MARGIN = 2.0**-15

_INDEX = "round.json"

T = TypeVar("T")


class Role(enum.StrEnum):
    """What a port carries. Lowering gives it, and the values are written into bundles."""

    WEIGHTS = enum.auto()  # Trainable.
    FROZEN_WEIGHTS = enum.auto()
    STATE = enum.auto()  # The rest of the server's state, and what is broadcast of it.
    SECRET = enum.auto()  # State from which a graph that cannot be fed draws its noise.
    NOISE = enum.auto()  # Standard normal draws.
    STATISTICS_BOUND = enum.auto()  # The broadcast that bounds BOUNDED_STATISTICS.
    CLIP_NORM = enum.auto()  # The broadcast that bounds the update.
    EXAMPLES = enum.auto()
    UPDATE = enum.auto()  # One of the flat vectors of an update.
    # For an adaptive clip: ½ if the update was not clipped, else -½; 0 if it is zero.
    UNCLIPPED_COUNT = enum.auto()
    DEVICE_COUNT = enum.auto()
    ZEROED_COUNT = enum.auto()
    STATISTIC = enum.auto()  # What a device measured, to be summed.
    BOUNDED_STATISTICS = enum.auto()  # The same as one clipped vector, whose sum is noised.
    LOCAL = enum.auto()  # What a site keeps from one private step to the next.
    RECORD_SUM = enum.auto()  # Of clipped records, in one such step.
    NOISED_STATISTICS = enum.auto()  # The sum of records' bounded statistics, which the site has noised.
    DEVICE_METRIC = enum.auto()  # Computed from the statistics.
    SERVER_METRIC = enum.auto()
    OTHER = enum.auto()


MODEL_ROLES = (Role.WEIGHTS, Role.FROZEN_WEIGHTS)
STATE_ROLES = (*MODEL_ROLES, Role.STATE, Role.SECRET)

# A bundle of format 1 stores no roles. The first pattern that fits a port's name gives it.
_ROLES_IN_FORMAT_1 = {
    r"\w+/global_model_weights/trainable/": Role.WEIGHTS,
    r"\w+/global_model_weights/": Role.FROZEN_WEIGHTS,
    r"broadcast/(?!.*quantile_estimator).*/(l2_norm_clip|clip_value|clip_norm)$": Role.CLIP_NORM,
    r"server/|broadcast/": Role.STATE,
    r"examples": Role.EXAMPLES,
    r"upload/metrics/": Role.STATISTIC,
    r"raw_update/|upload/(sum_state/)?model_update/": Role.UPDATE,
    r"upload/quantile_estimator_state": Role.UNCLIPPED_COUNT,
    r"upload/devices": Role.DEVICE_COUNT,
    r"upload/zeroed_updates": Role.ZEROED_COUNT,
    r"metric/(client_work|eval)/": Role.DEVICE_METRIC,
    r"metric/": Role.SERVER_METRIC,
}


@dataclasses.dataclass(frozen=True)
class Port:
    name: str
    tensor: str
    dtype: str
    shape: tuple[int | None, ...]
    role: Role = Role.OTHER

    @property
    def fixed_shape(self) -> tuple[int, ...]:
        """For a port that has one: only the examples, and the memory of correlated noise, change in size."""
        sizes = tuple(size for size in self.shape if size is not None)
        if sizes != self.shape:
            raise ValueError(f"{self.name} has no fixed size")
        return sizes


@dataclasses.dataclass(frozen=True)
class Part:
    """Of a record's vector, as it enters the clip: one row, or two whose outer product it is.

    With `table_rows` it is an embedding's: a row of ids, and the values that are added to those rows of the table.
    """

    ports: tuple[Port, ...]
    table_rows: int = 0

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(port.shape[1] or 0 for port in self.ports)

    @property
    def shape(self) -> tuple[int, ...]:
        """Once it is written out."""
        return (self.table_rows, self.widths[1] // self.widths[0]) if self.table_rows else self.widths


def with_role(ports: Iterable[Port], *roles: Role) -> tuple[Port, ...]:
    return tuple(port for port in ports if port.role in roles)


@dataclasses.dataclass(frozen=True)
class Graph:
    graph_def: bytes
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]


@dataclasses.dataclass(frozen=True)
class Steps:
    """A site's private steps."""

    begin: Graph
    clip: Graph  # Its sums may be added up over several calls.
    step: Graph  # Gives only what changes.
    count: int
    odds: tuple[int, int]  # A step draws each record or person with a chance of the first in the second.
    records_at_once: int  # In a call of `clip`, unless one person has more. It bounds the memory.
    most_rows: int = 1  # Of one person, in a step.
    sizes: Mapping[str, int] = dataclasses.field(default_factory=dict)  # By site, if the task lists them.
    report_goal: int = 1  # The metrics' standard errors are for the noise of so many sites.

    def share_of(self, site: str) -> float:
        """What a site's update weighs. It is 1 where sites are not listed, or where they send sums."""
        is_weighed = any(port.name == SITE_SHARE for port in self.begin.outputs)
        return self.sizes[site] / max(self.sizes.values()) if is_weighed else 1.0


@dataclasses.dataclass(frozen=True)
class Round:
    schema: ExampleSchema
    initialize: Graph  # Makes the initial state, less the model's weights.
    prepare: Graph
    client: Graph
    result: Graph
    # The tail of `client`, for training: it screens and clips an update that was computed elsewhere.
    protect: Graph | None
    # `result` for a server that cannot feed it noise. None if `result` takes none: it adds no noise, or it is
    # from a bundle of format 1, and draws its own.
    drawing_result: Graph | None = None
    steps: Steps | None = None  # Where each site adds the noise.
    # For the canaries: the noised update as it enters the optimizer, in `result` or else in `steps.step`; and a
    # record's gradient as it enters `steps.clip`.
    released: tuple[Port, ...] = ()
    gradient_parts: tuple[Part, ...] = ()
    beside_rows: tuple[Port, ...] = ()  # PERSON and CLIP_SHARE, where that clip takes them.
    excess: tuple[Port, ...] = ()  # EXCESS, in that clip.

    @property
    def estimates(self) -> Graph:
        """The part of `result` that turns sites' noised statistics into metrics."""
        inputs = with_role(self.result.inputs, Role.NOISED_STATISTICS)
        return Graph(self.result.graph_def, inputs, with_role(self.result.outputs, Role.DEVICE_METRIC))

    def graph(self, name: str) -> Graph | None:
        return getattr(self.steps if name in _STEP_GRAPHS else self, name, None)

    def self_drawing(self) -> "Round":
        """The round as such a server runs it. Its state has the secrets too."""
        return dataclasses.replace(self, result=self.drawing_result or self.result, drawing_result=None)

    @property
    def state(self) -> tuple[Port, ...]:
        return with_role(self.result.outputs, *STATE_ROLES)

    @property
    def metrics(self) -> tuple[Port, ...]:
        return with_role(self.result.outputs, Role.DEVICE_METRIC, Role.SERVER_METRIC)


_GRAPHS = ("initialize", "prepare", "client", "result", "protect", "drawing_result")
_STEP_GRAPHS = ("begin", "clip", "step")
_TAPS = ("released", "beside_rows", "excess")


def named_weights(trainable: Sequence[T], non_trainable: Sequence[T]) -> dict[str, T]:
    """A model's weights under the names that they have in the state."""
    kinds = {"trainable": trainable, "non_trainable": non_trainable}
    return {
        f"{WEIGHTS}{kind}/{i}": weight for kind, weights in kinds.items() for i, weight in enumerate(weights)
    }


def save_round(round_: Round, folder: pathlib.Path) -> None:
    folder.mkdir(parents=True)
    index: dict[str, Any] = {"schema": dataclasses.asdict(round_.schema)}
    index |= {name: [vars(port) for port in getattr(round_, name)] for name in _TAPS}
    index["gradient_rows"] = [[vars(port) for port in part.ports] for part in round_.gradient_parts]
    index["table_rows"] = [part.table_rows for part in round_.gradient_parts]
    if round_.steps:
        index["steps"] = {
            name: value for name, value in vars(round_.steps).items() if name not in _STEP_GRAPHS
        }
    for name in (*_GRAPHS, *_STEP_GRAPHS):
        if graph := round_.graph(name):
            (folder / f"{name}.pb").write_bytes(graph.graph_def)
            index[name] = {
                side: [vars(port) for port in getattr(graph, side)] for side in ("inputs", "outputs")
            }
    (folder / _INDEX).write_text(json.dumps(index), encoding="utf-8")


def _stored_port(name: str, shape: list, role: str = "", **fields: Any) -> Port:
    role = role or next(each for pattern, each in _ROLES_IN_FORMAT_1.items() if re.match(pattern, name))
    return Port(name, shape=tuple(shape), role=Role(role), **fields)


def load_round(folder: pathlib.Path) -> Round:
    index = json.loads((folder / _INDEX).read_bytes())

    def ports(listed: Iterable[dict]) -> tuple[Port, ...]:
        return tuple(_stored_port(**port) for port in listed)

    def graph(name: str) -> Graph:
        return Graph(
            (folder / f"{name}.pb").read_bytes(), ports(index[name]["inputs"]), ports(index[name]["outputs"])
        )

    steps, rows = None, [ports(part) for part in index.get("gradient_rows", ())]
    if rules := index.get("steps"):
        begin, clip, step = map(graph, _STEP_GRAPHS)
        steps = Steps(begin, clip, step, **rules | {"odds": tuple(rules["odds"])})
    return Round(
        schema=from_plain(ExampleSchema, index["schema"]),
        initialize=graph("initialize"),
        prepare=graph("prepare"),
        client=graph("client"),
        result=graph("result"),
        protect=graph("protect") if "protect" in index else None,
        drawing_result=graph("drawing_result") if "drawing_result" in index else None,
        steps=steps,
        gradient_parts=tuple(map(Part, rows, index.get("table_rows", [0] * len(rows)))),
        **{name: ports(index.get(name, ())) for name in _TAPS},
    )
