"""Constants that an exporter may have worked out from a size that `shapes=` now changes.

A file does not say where a number came from, so all that can be done is to point these out.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from samediff.core.dtypes import STRING, Array
from samediff.core.text import printable
from samediff.formats.onnx.protos import describe
from samediff.formats.onnx.source import Key, NodeSource

# The input of each op type that counts elements or picks one, and those that scale by a count.
_COUNTING = {"Expand": 1, "Tile": 1, "TopK": 1, "Range": 1, "ConstantOfShape": 0}
_PICKING = {"Gather": 1, "Slice": 1}
_SCALING = ("Div", "Mul", "Mod")
_POOLING = ("AveragePool", "MaxPool")
# Smaller numbers are everywhere, and longer constants are no sizes.
_LEAST_SIZE, _MOST_ENTRIES = 3, 8


def leftovers_warning(
    nodes: Sequence[NodeSource], stored: Mapping[Key, tuple[str, Array]], sizes: Sequence[int]
) -> str | None:
    """What to tell a user who changes these `sizes`, if any node holds a number made of them."""
    counts = {n for n in (*sizes, math.prod(sizes)) if n >= _LEAST_SIZE}
    found = [
        f"{describe(node.proto)} has {number:g}"
        for node in nodes
        for number in dict.fromkeys(_derived(node, stored, counts))
    ]
    if not found:
        return None
    return printable(
        f"shapes= changes the sizes {list(sizes)}, but not constants that may have been computed "
        f"from them: {', '.join(found[:3])}{' and more' if found[3:] else ''}. Compare a result "
        "with the original model's, or export it with dynamic axes."
    )


def _derived(
    node: NodeSource, stored: Mapping[Key, tuple[str, Array]], counts: set[int]
) -> Iterator[float]:
    op_type = node.proto.op_type
    if op_type in _POOLING:
        kernels = (a.ints for a in node.proto.attribute if a.name == "kernel_shape")
        yield from (size for kernel in kernels for size in kernel if size in counts)
    for position, key in enumerate(node.reads):
        if (
            key not in stored
            or (array := stored[key][1]).dtype == STRING
            or array.dtype.kind == "c"
        ):
            continue
        if op_type in _SCALING and array.size == 1:
            forms = [form for n in counts for form in (n, 1 / n)]
        elif _COUNTING.get(op_type) == position and array.size <= _MOST_ENTRIES:
            forms = [*counts]
        elif _PICKING.get(op_type) == position and array.size == 1:
            forms = [n - 1 for n in counts]
        else:
            continue
        yield from (x for x in array.astype(float).flat if np.isclose(x, forms, 1e-4, 0).any())
