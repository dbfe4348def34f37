"""What noised metrics would be without their noise. Only a simulation, whose data is local, can know."""

import dataclasses

import numpy as np

from task_builder.graph.internals import GraphDef
from task_builder.graph.nodes import needed_nodes, node_name
from task_builder.report.simulation_section import EXACT
from task_builder.runtime import graphs
from task_builder.runtime.graphs import Role, with_role
from task_builder.runtime.runner import Program, Values
from task_builder.simulation.metric_names import is_score, short_name

# Each metric is a quotient of sums. Scaling them up leaves it as it is, and puts the server's rounding out of sight.
_MAGNIFIER = 2.0**30


class ExactMetrics:
    """Runs the round's own estimates on the same sum, with draws of zero."""

    def __init__(self, result: graphs.Graph) -> None:
        named = {
            short_name(p.name.removeprefix(graphs.METRIC)): p
            for p in with_role(result.outputs, Role.DEVICE_METRIC)
        }
        outputs = tuple(
            dataclasses.replace(p, name=name + EXACT) for name, p in named.items() if is_score(name)
        )
        nodes = {node.name: node for node in GraphDef.FromString(result.graph_def).node}
        needed = set(needed_nodes([port.tensor for port in outputs], lambda name: nodes[name].input))
        self._inputs = tuple(port for port in result.inputs if node_name(port.tensor) in needed)
        self._program = Program(graphs.Graph(result.graph_def, self._inputs, outputs))
        self.names = [port.name for port in outputs]

    def of(self, state: Values, sums: Values) -> dict[str, float]:
        draws = {port.name: np.zeros(port.fixed_shape) for port in with_role(self._inputs, Role.NOISE)}
        totals = {p.name: sums[p.name] * _MAGNIFIER for p in with_role(self._inputs, Role.BOUNDED_STATISTICS)}
        found = self._program.run(state | draws | totals)
        has_data = all(total[0] > 0 for total in totals.values())
        return {name: float(value) if has_data else np.nan for name, value in found.items()}

    def close(self) -> None:
        self._program.close()
