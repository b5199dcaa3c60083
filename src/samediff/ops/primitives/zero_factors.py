"""What keeps every derivative of a product exact, however many of its factors are zero.

The gradient of a factor that two or more zeros multiply is 0, yet has derivatives of its own. Those
of order k come from a form that takes k zeros out of the product, one after another.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op import DynamicCustomOp, Gradients
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.reverse import Gradient
from samediff.graph.variable import Node, SDVariable
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.shapes import zeros_like


class Product:
    """An op that multiplies groups of the elements of its last input."""

    def first_zeros(self, *inputs: SDVariable) -> tuple[SDVariable, SDVariable]:
        """For each factor, whether it is the first zero of its group, and that zero itself."""
        raise NotImplementedError

    def factor_gradients(self, node: Node, grad: SDVariable, rest: SDVariable) -> SDVariable:
        """The gradient of the factors. Those that several zeros multiply take it from `rest`."""
        raise NotImplementedError

    def exact_factor_gradients(self, node: Node, grad: SDVariable) -> SDVariable:
        rest = ToAnyOrder(BesideZeros(node.op))(*node.inputs, grad)
        return self.factor_gradients(node, grad, rest)


@op_dataclass
class BesideZeros(CompositeOp):
    """From a `product`'s inputs and cotangent, the gradient of factors that several zeros multiply.

    Its derivatives are exact up to `order`.
    """

    op_name = "beside_zeros"
    same_type_inputs = ()

    product: DynamicCustomOp
    order: int = 0

    def decompose(self, *inputs: SDVariable) -> SDVariable:
        *others, factors, grad = inputs
        product = cast(Product, self.product)

        def with_zeros_out(factors: SDVariable, count: int) -> SDVariable:
            if not count:
                return zeros_like(factors)
            is_first, first = product.first_zeros(*others, factors)
            left = where(is_first, 1, factors)
            node = left.graph.add_node(self.product, [*others, left])
            gradient = product.factor_gradients(node, grad, with_zeros_out(left, count - 1))
            return where(is_first, 1, first) * gradient

        # A product of two zeros or more is flat at first.
        return with_zeros_out(factors, self.order if self.order > 1 else 0)


@op_dataclass
class ToAnyOrder(CompositeOp):
    """`op` is `BesideZeros`, or a gradient of it. Each further gradient raises its order."""

    op_name = "to_any_order"
    same_type_inputs = ()

    op: DynamicCustomOp

    def decompose(self, *inputs: SDVariable) -> list[SDVariable]:
        return self.op.outputs(*inputs)

    def do_diff(self, node: Node, *grads: Any, **_: Any) -> Gradients:
        return self.pull_back(node, grads, [x.is_differentiable for x in node.inputs])

    def pull_back(self, node: Node, grads: Gradients, wanted: Sequence[bool]) -> Gradients:
        backward = Gradient(_raised(self.op), tuple(g is not None for g in grads), tuple(wanted))
        cotangents = (grad for grad in grads if grad is not None)
        results = iter(ToAnyOrder(backward).outputs(*node.inputs, *cotangents))
        return [next(results) if is_wanted else None for is_wanted in wanted]


def _raised(op: DynamicCustomOp) -> DynamicCustomOp:
    if isinstance(op, Gradient):
        return op.replace(op=_raised(op.op))
    return op.replace(order=cast(BesideZeros, op).order + 1)
