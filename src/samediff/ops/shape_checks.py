"""What ops ask of the shapes of their inputs. What cannot be proved is checked at run time."""

from collections.abc import Sequence

from samediff.core.checks import may_be_equal, may_stretch, shape_text, simplest
from samediff.core.errors import ShapeError
from samediff.core.sizes import Shape, Size
from samediff.graph.variable import SDVariable


def may_match(a: Sequence[Size], b: Sequence[Size]) -> bool:
    """False if the shapes certainly differ."""
    return len(a) == len(b) and all(map(may_be_equal, a, b))


def may_broadcast(shape: Sequence[Size], target: Sequence[Size]) -> bool:
    """False if `shape` certainly cannot be repeated to fill `target`."""
    return len(shape) <= len(target) and all(map(may_stretch, shape[::-1], target[::-1]))


def require_shape(role: str, x: SDVariable | None, *sizes: Size, layout: str = "") -> None:
    """An input, if it is given, has these sizes. `layout` says in words what they are."""
    if x is not None and not may_match(x.dims, sizes):
        meaning = f" ([{layout}])" if layout else ""
        raise ShapeError(f"{role} must be {shape_text(sizes)}{meaning}, not {shape_text(x.dims)}.")


def require_leading(name: str, leading: Shape, shape: Shape) -> None:
    if not may_match(leading, shape[: len(leading)]):
        raise ShapeError(
            f"the shape of the {name}, {shape_text(leading)}, must be the start of that of the "
            f"data, {shape_text(shape)}."
        )


def require_matrices(shape: Shape) -> None:
    if len(shape) < 2:
        raise ShapeError(f"it needs matrices, [..., rows, columns], not {shape_text(shape)}.")


def side_of_squares(shape: Shape) -> Size:
    require_matrices(shape)
    if not may_be_equal(*shape[-2:]):
        raise ShapeError(f"it needs square matrices, not {shape_text(shape)}.")
    return simplest(*shape[-2:])
