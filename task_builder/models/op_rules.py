"""Which TensorFlow ops a model may use: those that compute on their inputs, and nothing else."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from task_builder.compiler.graph.internals import op_definition
from task_builder.compiler.graph.nodes import CALLS, function_references, with_callees
from task_builder.runtime.round.seeding import RANDOM_OPS
from task_builder.support.diagnostics import InputError, error

WEIGHT_READS = frozenset({"ReadVariableOp", "ResourceGather"})

# Any other op that TensorFlow marks as stateful is refused.
_HARMLESS_STATEFUL = CALLS | RANDOM_OPS | WEIGHT_READS | {"Assert", "Case", "CheckNumerics", "If", "While"}
# These reach outside the graph, or write over their input, although TensorFlow does not mark them as stateful.
_STATELESS_WITH_EFFECTS = re.compile(
    r"^_|^Abort$|^Copy|^Debug|^ImmutableConst$|^Xla|^TPU|^Nccl|^Collective|^Remote|^Batch(Function)?$"
    r"|^Inplace|File|PyFunc|Dataset|Reader|Remap|Checkpoint|Save|Restore|Send|Recv|Rpc|Table|Proto|Unbatch"
    r"|TensorArray"
)
_KEEPS_STATE = re.compile(r"^Assign|^Inplace|^Resource|Variable|^Var[A-Z]|^Rng|^Stateful")


class StateError(InputError):
    """The model changes something other than its output when it is called."""


def is_pure(op: str) -> bool:
    definition = op_definition(op)
    if definition is None:
        return False
    if op in _HARMLESS_STATEFUL:
        return True
    takes_references = any(argument.is_ref for argument in definition.input_arg)
    return not (definition.is_stateful or takes_references or _STATELESS_WITH_EFFECTS.search(op))


def only_keeps_state(op: str) -> bool:
    """Whether an op that is not pure touches nothing but variables, tables and iterators in memory."""
    in_memory = _KEEPS_STATE.search(op) or op in ("DisableCopyOnRead", "IteratorGetNext") or "Table" in op
    return bool(in_memory) and op_definition(op) is not None and not re.search("File|Dataset|TPU|Xla|^_", op)


def ops_named_by(node: Any, functions: Mapping[str, Any]) -> list[str]:
    """A node's op may be a function, and its function attributes may be ops."""
    named = (node.op, *(reference.name for reference in function_references(node)))
    return [op for op in named if op not in functions or op_definition(op)]


def refuse_impure_ops(nodes: Sequence[Any], functions: Mapping[str, Any]) -> None:
    """Checks the nodes and every function that they can reach."""
    for node in with_callees(nodes, functions):
        for op in ops_named_by(node, functions):
            if not is_pure(op):
                raise refusal_of(op, node.name)


def refusal_of(op: str, node_name: str) -> InputError:
    found = f"the model uses the op {op!r} (at {node_name!r})"
    if op_definition(op) is None:
        return InputError.of(
            f"{found}, which TensorFlow {tf.__version__} does not have", "use TensorFlow's own ops only"
        )
    if only_keeps_state(op) and "Table" in op:
        return lookup_table_refusal(found)
    if only_keeps_state(op):
        return StateError(
            error(
                f"{found}, which keeps state from one batch to the next",
                "only gradients may change a model on a device: remove that layer, or use a form without state",
            )
        )
    return InputError.of(
        f"{found}, which can read or write files, call Python or otherwise reach outside the model",
        "a device runs only ops that compute on their inputs: do that work before the examples are stored",
    )


def lookup_table_refusal(found: str) -> InputError:
    return InputError.of(
        f"{found}: a lookup table is state, which a task cannot hold",
        "give a Keras model with a StringLookup, IntegerLookup or TextVectorization layer in the table's place",
    )
