"""A flat graph's variables and nodes as the dataflow that conditionals and loops are found in."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from samediff.core.dtypes import DataType
from samediff.core.errors import FileError
from samediff.formats.dataflow import CONTROL_OPS, FlowNode, Port
from samediff.formats.nd4j.schema import FlatGraph, FlatNode, OpType
from samediff.formats.nd4j.translations.lists import CREATING, WRITING

_LOGIC = {
    30: "Switch",
    60: "Merge",
    70: "LoopCond",
    80: "NextIteration",
    90: "Exit",
    100: "Enter",
}


class Wiring:
    """Each flow node is named after its first output, since users know variables and not nodes."""

    def __init__(self, flat: FlatGraph) -> None:
        self.flat = flat
        self.ports: dict[str, Port] = {}
        for node in flat.nodes:
            for slot, name in enumerate(node.outputs):
                if name in self.ports or name not in flat.variables:
                    raise FileError(f"it is damaged: {name!r} has no single source.")
                self.ports[name] = Port(node.outputs[0], slot)
        sources = [x for x in flat.variables.values() if x.name not in self.ports]
        self.ports |= {x.name: Port(x.name) for x in sources}
        self.names = {port: name for name, port in self.ports.items()}

        computing = [node for node in flat.nodes if node.outputs]
        self._known_as = {node.name: node.outputs[0] for node in computing}
        self._known_as |= {name: port.node for name, port in self.ports.items()}
        self.nodes = {
            x.name: FlowNode(x.name, "variable", (), self._controls(x.after), payload=x)
            for x in sources
        }
        self.nodes |= {node.outputs[0]: self._flow_node(node) for node in computing}
        self._restore_branches()

    def _controls(self, names: list[str]) -> tuple[str, ...]:
        return tuple(self._known_as[name] for name in names if name in self._known_as)

    def _flow_node(self, node: FlatNode) -> FlowNode:
        op = "Identity" if node.op_name == "identity" and len(node.inputs) == 1 else node.op_name
        if node.op_type is OpType.LOGIC:
            op = _LOGIC.get(node.op_number, op)
        inputs = tuple(self.ports[name] for name in node.inputs)
        frame = str(node.properties.get("frameName", ""))
        return FlowNode(node.outputs[0], op, inputs, self._controls(node.after), frame, node)

    def _restore_branches(self) -> None:
        """Give back to TensorFlow's conditionals the control edges that ND4J's importer dropped.

        Without them a branch that reads only constants belongs to neither side. TensorFlow merges
        the false side first, and keeps a pivot for each side in the Merge's own scope.
        """
        for merge in [node for node in self.nodes.values() if node.op == "Merge"]:
            scope = merge.name.rpartition("/")[0]
            pivots = [f"{scope}/switch_f", f"{scope}/switch_t"]
            if len(merge.inputs) == 2 and all(pivot in self.nodes for pivot in pivots):
                sides = [
                    FlowNode(f"{merge.name}^{pivot}", "Identity", (port,), (pivot,))
                    for port, pivot in zip(merge.inputs, pivots)
                ]
                self.nodes |= {side.name: side for side in sides}
                self.nodes[merge.name] = replace(merge, inputs=tuple(Port(s.name) for s in sides))

    def tensor_arrays(self) -> tuple[set[str], dict[str, DataType]]:
        """The nodes that give a tensor array, and the type of the elements of each new array.

        The file misstates that type, so it is taken from what is written to the array.
        """
        readers: dict[str, list[FlowNode]] = defaultdict(list)
        for node in self.nodes.values():
            for port in node.inputs:
                readers[port.node].append(node)
        arrays, types = set[str](), {}
        for start in (node.name for node in self.nodes.values() if node.op in CREATING):
            pending, seen = [start], {start}
            while pending:
                for node in readers[pending.pop()]:
                    is_passed_on = node.op in WRITING or node.op in {*CONTROL_OPS, "Identity"}
                    if is_passed_on and node.name not in seen:
                        seen.add(node.name)
                        pending.append(node.name)
                    if node.op in WRITING and len(node.inputs) > WRITING[node.op]:
                        written = self.flat.variables[node.payload.inputs[WRITING[node.op]]]
                        if written.dtype is not None:
                            types[start] = written.dtype
            arrays |= seen
        return arrays, types
