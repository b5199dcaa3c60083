"""Finds the stored values that a model reads as codes, with their scales and zero points."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from samediff.core.dtypes import INT32, UINT8, Array, is_float
from samediff.core.errors import SameDiffError
from samediff.core.types import ABSENT
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.graph import Graph, sources_of
from samediff.graph.relaxation import may_hold_codes
from samediff.graph.subgraph import Subgraph
from samediff.graph.variable import Node, SDVariable
from samediff.ops.nn.quantization import Quantize, QuantizedInput, ReadsCodes
from samediff.ops.primitives.arithmetic import Multiply
from samediff.ops.primitives.logic import Cast
from samediff.ops.primitives.shapes import Identity, Reshape
from samediff.transforms.walking import bodies_of, steps_within

# The position of `g_idx` among the inputs of `MatMulNBits`.
_GROUP_INDEX = 4


class Place(NamedTuple):
    """One input of one node."""

    node: Node
    position: int

    @property
    def value(self) -> SDVariable:
        return self.node.inputs[self.position]


class Reading(NamedTuple):
    """One use of codes, and where its other operands come in."""

    form: QuantizedInput
    codes: Place
    scale: Place
    zero: Place | None
    # An int32 bias without a scale of its own, and the scale of the layer's input.
    bias: tuple[Place, Place] | None


class QuantizedWeight(NamedTuple):
    """Stored codes, or a stored float that is quantised before it is used."""

    readings: list[Reading]
    # Whether those are all its uses, and nothing else depends on the scale that they are given.
    may_be_rescaled: bool


def quantized_weights(graph: Graph) -> dict[SDVariable, QuantizedWeight]:
    search, found, owners = _Search(), {}, dict[Place, set[SDVariable]]()
    for x in graph.variables:
        if x.weight is None or x.weight.array.size == 0:
            continue
        uses = list(search.uses(x) if may_hold_codes(x.type) else search.uses_once_quantized(x))
        if readings := [use for use in uses if use and _is_fixed(use)]:
            found[x] = readings, len(readings) == len(uses)
            for reading in readings:
                owners.setdefault(reading.scale, set()).add(x)
    return {
        x: QuantizedWeight(readings, is_whole and _have_own_grid(readings, owners))
        for x, (readings, is_whole) in found.items()
    }


def quantized_inputs(op: DynamicCustomOp) -> Sequence[QuantizedInput]:
    return op.quantized_inputs if isinstance(op, ReadsCodes) else ()


def place_in(node: Node, position: int | None) -> Place | None:
    """None for an input that is left out."""
    if position is None or position >= len(node.inputs) or node.inputs[position].type == ABSENT:
        return None
    return Place(node, position)


def is_stored(x: SDVariable) -> bool:
    """Whether it is made of stored values alone."""
    return all(source.weight is not None for source in sources_of([x]))


def is_own_bias(bias: SDVariable, input_scale: SDVariable) -> bool:
    """Whether its integers count steps of one fixed size, and so stand for floats."""
    is_codes = bias.weight is not None and bias.dtype == INT32
    return is_codes and len(bias.consumers) == 1 and is_stored(input_scale)


def stored_value(x: SDVariable) -> Array:
    sources = sources_of([x])
    arrays = [source.weight.array for source in sources if source.weight is not None]
    value: Array = Subgraph.between(sources, [x]).evaluate(arrays)[0]
    return value


def _is_fixed(reading: Reading) -> bool:
    return all(is_stored(place.value) for place in (reading.scale, reading.zero) if place)


def _have_own_grid(readings: list[Reading], owners: dict[Place, set[SDVariable]]) -> bool:
    def grid(reading: Reading) -> list[bytes]:
        return [stored_value(p.value).tobytes() for p in (reading.scale, reading.zero) if p]

    is_one = all(grid(other) == grid(readings[0]) for other in readings[1:])
    return is_one and all(len(owners[reading.scale]) == 1 for reading in readings)


class _Search:
    """Follows a value to the ops that read it as codes. None stands for any other use."""

    def __init__(self) -> None:
        self._bodies = functools.cache(_bodies)

    def uses(self, x: SDVariable, is_moved: bool = False) -> Iterator[Reading | None]:
        for place in _places_of(x):
            node = place.node
            forms = [form for form in quantized_inputs(node.op) if form.codes == place.position]
            if forms:
                yield _reading(forms[0], place, is_moved)
            elif scale := _factor_of_cast(place):
                form = QuantizedInput(0, 1, 2, axis=-1)
                yield None if is_moved else Reading(form, place, scale, None, None)
            elif bodies := self._bodies(node):
                for parameters in bodies:
                    offset = len(node.inputs) - len(parameters)
                    if place.position >= offset:
                        outer = {p: Place(node, offset + i) for i, p in enumerate(parameters)}
                        inner = self.uses(parameters[place.position - offset], is_moved)
                        yield from (use and _seen_from_outside(use, place, outer) for use in inner)
            elif _passes_codes_on(place):
                yield from self.uses(node.outputs[0], is_moved or type(node.op) is not Identity)
            else:
                yield None

    def uses_once_quantized(self, x: SDVariable) -> Iterator[Reading | None]:
        for place in _places_of(x):
            forms = quantized_inputs(place.node.op)
            if place.position == 0 and forms and _holds(place.node, Quantize):
                yield _reading(forms[0], place, False)
                yield from self.uses(place.node.outputs[0])
            else:
                yield None


def _places_of(x: SDVariable) -> list[Place]:
    return [Place(node, i) for node in x.consumers for i, v in enumerate(node.inputs) if v is x]


def _passes_codes_on(place: Place) -> bool:
    """As a lookup or a reshape does. An int32 that is treated so may as well be an index."""
    dtype, results = place.value.dtype, [y.dtype for y in place.node.outputs]
    return place.position == 0 and results == [dtype] and dtype != INT32


def _holds(node: Node, op_class: type) -> bool:
    steps = steps_within(node.op, [x.type for x in node.inputs])
    return isinstance(node.op, op_class) or any(isinstance(step.op, op_class) for step in steps)


def _reading(form: QuantizedInput, codes: Place, is_moved: bool) -> Reading | None:
    node = codes.node
    scale = _factor_after(node, codes.value) if form.scale is None else place_in(node, form.scale)
    if scale is None or (is_moved and scale.value.shape not in ((), (1,))):
        return None
    if form.packed and place_in(node, _GROUP_INDEX):
        return None  # its blocks are not in order
    if form.block_size and not form.packed and codes.value.dtype == UINT8 and form.scale != 1:
        return None  # a table that is packed into bytes
    bias, factor = (place_in(node, i) for i in form.bias or (None, None))
    return Reading(
        form, codes, scale, place_in(node, form.zero), bias and factor and (bias, factor)
    )


def _factor_of_cast(place: Place) -> Place | None:
    """Codes may be cast and multiplied, which runtimes fold as they do not fold a dequantiser."""
    y = place.node.outputs[0]
    if place.value.dtype != "int8" or not (is_float(y.dtype) and len(y.consumers) == 1):
        return None
    (node,) = y.consumers
    if not (len(node.inputs) == 2 and _is_only(place.node, Cast) and _is_only(node, Multiply)):
        return None
    factor = Place(node, 1 if node.inputs[0] is y else 0)
    return factor if factor.value.weight and node.outputs[0].shape == y.shape else None


def _factor_after(product: Node, codes: SDVariable) -> Place | None:
    """An integer product is cast, and then multiplied by both scales, or by one after the other."""
    y, found = product.outputs[0], list[Place]()
    while len(y.consumers) == 1 and len(found) < 2:
        (node,) = y.consumers
        if len(node.inputs) == 2 and _is_only(node, Multiply) and is_float(y.dtype):
            factor = Place(node, 1 if node.inputs[0] is y else 0)
            found += _stored_factors(factor)
            if factor.value.weight is None and found:
                break
        elif not _is_only(node, Cast):
            break
        y = node.outputs[0]
    # Where the input's scale is stored too, either will serve, but its own is the better.
    stem = codes.name.rpartition("_")[0]
    return max(
        found,
        key=lambda p: (p.value.shape not in ((), (1,)), p.value.name.startswith(stem)),
        default=None,
    )


def _stored_factors(place: Place) -> list[Place]:
    x = place.value
    if (node := x.producer) and len(x.consumers) == 1 and _is_only(node, Multiply):
        return [factor for i in (1, 0) for factor in _stored_factors(Place(node, i))]
    return [place] if is_stored(x) else []


def _is_only(node: Node, op_class: type) -> bool:
    steps = [s.op for s in steps_within(node.op, [x.type for x in node.inputs])] or [node.op]
    return all(isinstance(op, op_class | Reshape) for op in steps) and len(node.outputs) == 1


def _bodies(node: Node) -> list[list[SDVariable]]:
    """The parameters of a copy of each subgraph that a branch, a loop or a function holds."""
    found = []
    with contextlib.suppress(SameDiffError):
        if _has_subgraph(tuple(node.op.properties_for_function().values())):
            for body in bodies_of(node.op, [x.type for x in node.inputs]):
                graph = Graph.scratch()
                given = node.inputs[len(node.inputs) - len(body.inputs) :]
                found.append(
                    [
                        graph.add_stored(x.weight, x.variable_type, graph.unused_name(x.name))
                        if x.weight and x.type == kind
                        else graph.add_input(kind)
                        for x, kind in zip(given, body.inputs)
                    ]
                )
                body.subgraph.inline(graph, found[-1])
    return found


def _has_subgraph(value: object) -> bool:
    return any(map(_has_subgraph, value)) if type(value) is tuple else isinstance(value, Subgraph)


def _seen_from_outside(
    reading: Reading, codes: Place, outer: dict[SDVariable, Place]
) -> Reading | None:
    inner = [reading.scale, reading.zero, *(reading.bias or (None, None))]
    if any(place and place.value not in outer for place in inner):
        return None
    _, zero, bias, factor = (place and outer[place.value] for place in inner)
    scale = outer[reading.scale.value]
    return Reading(reading.form, codes, scale, zero, bias and factor and (bias, factor))
