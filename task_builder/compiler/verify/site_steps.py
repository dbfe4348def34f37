"""Fails a round that protects a record or a person unless each step at a site is the mechanism that was accounted for.

Lowering has shown that records enter nothing but the step's sums: it cannot cut the graphs otherwise.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from task_builder.compiler.graph.internals import GraphDef
from task_builder.compiler.graph.nodes import node_name
from task_builder.compiler.graph.pool import NodePool
from task_builder.compiler.lowering.rounds import Lowered, RecordSum
from task_builder.compiler.processes.record_gradients import each_alone
from task_builder.compiler.verify import dataflow, mixing, probes
from task_builder.compiler.verify.traffic import Traffic
from task_builder.compiler.verify.verifier import NoisySumClaim, audit_failure, verify, wrong_noise
from task_builder.runtime.data import encode_examples
from task_builder.runtime.round import graphs
from task_builder.runtime.round.graphs import CLIP_MARGIN, CLIP_SHARE, PERSON, Port, Role, with_role
from task_builder.runtime.round.noise import NoiseStream
from task_builder.runtime.round.runner import MISFITS, Program, Values
from task_builder.runtime.round.seeding import is_random

_SEED = (0,)
_ROUNDING = 1e-6


def verify_steps(lowered: Lowered, claims: Mapping[str, NoisySumClaim]) -> Traffic:
    """`claims` are by the name of a step's sum."""
    if faults := list(_faults(lowered, claims)):
        raise audit_failure(faults)
    # All that a site sends is computed from the broadcast and from those sums, once they are noised.
    traffic = verify(lowered)
    protected = (
        dataclasses.replace(value, clipped=True, noised=True)
        if value.role is not Role.DEVICE_COUNT
        else value
        for value in traffic.aggregations
    )
    return Traffic(traffic.broadcasts, tuple(protected))


def _faults(lowered: Lowered, claims: Mapping[str, NoisySumClaim]) -> Iterator[str]:
    steps, pool = lowered.round.steps, lowered.pool
    if steps is None or {each.total.name for each in lowered.record_sums} != claims.keys():
        yield "a site's step does not have exactly the sums that the accountant has counted"
        return
    draws = {port.name: port for port in with_role(steps.step.inputs, Role.NOISE)}
    totals = [each.total for each in lowered.record_sums]
    flow = dataflow.trace_step(pool, totals, list(draws.values()), steps.step.outputs)
    used = [draw for additions in flow.additions.values() for each in additions for draw in each.draws]
    for each in lowered.record_sums:
        name, node, claim = each.total.name, node_name(each.total.tensor), claims[each.total.name]
        additions = flow.additions.get(node, [])
        own = [(used.count(draw), draws[draw].shape) for addition in additions for draw in addition.draws]
        if node in flow.raw or not additions:
            yield f"{name} leaves a site without noise"
        elif own != [(1, each.total.shape)] or not additions[0].is_float64:
            yield f"{name} does not get exactly one float64 draw of noise, of its own, on each element"
        elif node in flow.unrounded or node not in flow.releases:
            yield f"{name} is not rounded after it gets its noise"
        elif fault := _noise_fault(pool, each.total, draws[min(additions[0].draws)], flow, claim.stddev):
            yield f"{name} {fault}"
        if fault := _clip_fault(pool, each, claim.bound):
            yield f"{name} {fault}"
        if lowered.round.schema.person and not _knows_people(lowered, steps, each):
            yield f"{name} is not clipped by the person that each example names"
    if is_random(GraphDef.FromString(steps.step.graph_def)):
        yield "a site's step draws numbers that our runtime could not feed it"
    if _rows_mix(lowered, steps):
        yield "one record's gradient or statistics depend on the other records in its batch"


def _noise_fault(pool: NodePool, total: Port, draw: Port, flow: dataflow.StepFlow, stddev: float) -> str:
    node = node_name(total.tensor)
    outputs = [
        Port("noise", flow.additions[node][0].noise, "", ()),
        Port("release", flow.releases[node], "", ()),
    ]
    try:
        graph = pool.cut([total, draw], outputs)
    except ValueError:
        return "gets noise whose size the server or the data could change"
    drawn = NoiseStream(_SEED).draw(draw.fixed_shape)
    with contextlib.closing(Program(graph)) as program:
        found = program.run({total.name: np.zeros(total.fixed_shape), draw.name: drawn})
    norm = probes.l2_norm([drawn])
    sample = probes.NoiseSample(
        drawn.size, norm**2, probes.l2_norm([found["noise"]]) / norm, found["release"]
    )
    return wrong_noise(sample, stddev)


def _clip_fault(pool: NodePool, summed: RecordSum, bound: float) -> str:
    """Feeds made-up rows in place of the records', and holds the sum to the same thing in NumPy."""
    try:
        graph = pool.cut([*summed.rows, *summed.beside], [summed.total])
    except ValueError:
        return "depends on more than its records' rows, so the server or the data could change its clip"
    random, limit = np.random.default_rng(0), bound * (1 - CLIP_MARGIN)
    with contextlib.closing(Program(graph)) as program:

        def total(*records: Values, **beside: np.ndarray) -> np.ndarray:
            stacked = {name: np.stack([record[name] for record in records]) for name in records[0]}
            return program.run(stacked | each_alone(len(records)) | beside)[summed.total.name]

        within, over, huge = (_rows(summed.parts, norm, random) for norm in (bound / 2, 1.5 * bound, 1e33))
        for record in (over, huge):
            if not (norm := probes.l2_norm([total(record)])) <= bound:
                return f"lets one record add a norm of {norm:.6g}, and the clip norm is {bound:.6g}"
        broken = {name: row.copy() for name, row in within.items()}
        broken[summed.parts[0].ports[-1].name][0] = np.nan

        def clipped(vector: np.ndarray) -> np.ndarray:
            return vector * min(1, limit / probes.l2_norm([vector]))

        small, large = (_written_out(summed.parts, record) for record in (within, over))
        expected = clipped(small) + clipped(large)
        if not probes.l2_norm([total(within, broken, over) - expected]) <= _ROUNDING * bound:
            return "is not the sum of its records, each clipped alone, with zero for one that is not finite"
        for share in (5, -5, np.nan):
            if not probes.l2_norm([total(over, **{CLIP_SHARE: np.full(1, share)})]) <= bound:
                return "lets a record's weight raise its clip norm"
        if PERSON in [port.name for port in summed.beside]:
            people = {PERSON: np.array([b"a", b"b", b"a", b"a", b"b"], object)}
            expected = clipped(large) + clipped((small + large) / 2)
            if (
                not probes.l2_norm([total(over, within, over, over, over, **people) - expected])
                <= _ROUNDING * bound
            ):
                return "is not the sum of its people's means, each clipped as one"
            lasts = [part.ports[-1].name for part in summed.parts]
            opposite = huge | {name: -np.nextafter(huge[name], 0, dtype=huge[name].dtype) for name in lasts}
            if not probes.l2_norm([total(huge, opposite, **{PERSON: np.array([b"a"] * 2, object)})]) <= bound:
                return "lets a person whose records nearly cancel add more than the clip norm"
    return ""


def _knows_people(lowered: Lowered, steps: graphs.Steps, summed: RecordSum) -> bool:
    schema, people = lowered.round.schema, np.array([b"a", b"b", b"a", b"c"], object)
    assert schema.person
    graph = lowered.pool.cut(steps.clip.inputs, [port for port in summed.beside if port.name == PERSON])
    examples = encode_examples(schema, next(mixing.crossed_batches(schema)) | {schema.person.name: people})
    with contextlib.closing(Program(graph)) as program:
        found = program.run({graphs.EXAMPLES: np.array(examples, object)})
    return np.array_equal(found.get(PERSON, ()), people)


def _rows(parts: Sequence[graphs.Part], norm: float, random: np.random.Generator) -> Values:
    """One record's. Each part has the same share of the norm, so that none can be left out unseen."""
    record: Values = {}
    share = norm / math.sqrt(len(parts))
    for part in parts:
        rows = [random.normal(size=width) for width in part.widths]
        if part.table_rows:
            # From few ids, so that they repeat within a record and between records.
            rows[0] = part.table_rows - 1 - random.integers(0, 1 + len(rows[0]) // 2, len(rows[0]))
            rows[1] *= share / probes.l2_norm([_part_written_out(part, rows)])
        else:
            rows = [row * share ** (1 / len(rows)) / probes.l2_norm([row]) for row in rows]
        record |= {port.name: row.astype(port.dtype) for port, row in zip(part.ports, rows, strict=True)}
    return record


def _part_written_out(part: graphs.Part, rows: Sequence[np.ndarray]) -> np.ndarray:
    if not part.table_rows:
        return functools.reduce(np.outer, [row.astype(np.float64) for row in rows]).ravel()
    table, (ids, values) = np.zeros(part.shape), rows
    np.add.at(table, ids, values.reshape(len(ids), -1))
    return table.ravel()


def _written_out(parts: Sequence[graphs.Part], record: Values) -> np.ndarray:
    return np.concatenate([_part_written_out(each, [record[p.name] for p in each.ports]) for each in parts])


def _rows_mix(lowered: Lowered, steps: graphs.Steps) -> bool:
    rows = [port for each in lowered.record_sums for port in each.rows]
    rows += [port for each in lowered.record_sums for port in each.beside if port.name == CLIP_SHARE]
    graph, schema = lowered.pool.cut(steps.clip.inputs, rows), lowered.round.schema
    random = np.random.default_rng(0)
    kept = {
        p.name: random.uniform(0, 0.1, p.fixed_shape).astype(p.dtype)
        for p in with_role(graph.inputs, Role.LOCAL)
    }
    made, other, *_ = mixing.crossed_batches(schema)
    for label in (each for each in schema.labels if each.stored_as != "bytes_list"):
        for batch, last in ((made, 0), (other, 1)):
            batch[label.name] = labels = batch[label.name].copy()
            labels[mixing.HALF :] = 0
            labels.reshape(len(labels), -1)[mixing.HALF :, -1] = last
    batches = [np.array(encode_examples(schema, batch), object) for batch in (made, other)]
    with contextlib.closing(Program(graph)) as program:
        try:
            first, second = (program.run(kept | {graphs.EXAMPLES: batch}, _SEED) for batch in batches)
        except MISFITS:  # The model checks its inputs, and these are not real ones.
            return False
    return any(mixing.differ(first[name][: mixing.HALF], second[name][: mixing.HALF]) for name in first)
