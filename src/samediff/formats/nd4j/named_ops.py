"""`make_op`, also for the names that have no op class of their own.

One class here serves several of ND4J's ops, as `Convolution` does `conv1d` and `conv2d`. So such a
name is translated as a node of a file would be, or else is handed to the namespace's function.
"""

from __future__ import annotations

import functools
import inspect
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from samediff.core.dtypes import FLOAT32, DataType, DataTypeLike, is_float
from samediff.core.errors import ArgumentError, SameDiffError, UnknownNameError
from samediff.graph.contract.arguments import LIST_NAMES, b_arg, d_arg, i_arg, t_arg
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.contract.registry import OTHER_NAMES, REGISTRY
from samediff.graph.variable import SDVariable
from samediff.ops.namespaces import eager

_NAMESPACES = ("base", "math", "nn", "cnn", "rnn", "loss", "image", "linalg", "random", "bitwise")
# The functions whose op has another name in ND4J, and takes its arguments or inputs otherwise.
_OP_NAMES = {
    "avg_pooling2d": "avgpool2d",
    "avg_pooling3d": "avgpool3dnew",
    "max_pooling2d": "maxpool2d",
    "max_pooling3d": "maxpool3dnew",
    "conv3d": "conv3dnew",
    "separable_conv2d": "sconv2d",
    "local_response_normalization": "lrn",
    "lstm_cell": "lstmBlockCell",
    "absolute_difference": "absolute_difference_loss",
    "log_poisson": "log_poisson_loss",
    "mean_pairwise_squared_error": "mean_pairwssqerr_loss",
    "mean_squared_error": "mean_sqerr_loss",
    "sigmoid_cross_entropy": "sigm_cross_entropy_loss",
    "softmax_cross_entropy": "softmax_cross_entropy_loss",
    "sparse_softmax_cross_entropy": "sparse_softmax_cross_entropy_loss_with_logits",
    "bernoulli": "random_bernoulli",
    "binomial": "random_binomial",
    "categorical": "random_multinomial",
    "exponential": "random_exponential",
    "log_normal": "random_log_normal",
    "normal": "random_normal",
    "normal_truncated": "random_truncated_normal",
    "uniform": "randomuniform",
}
# The list that a function's parameter is read from, by the first word of its annotation.
_LISTS = {
    "int": "i_args",
    "Axes": "i_args",
    "Dim": "i_args",
    "PerAxis": "i_args",
    "Sequence[int]": "i_args",
    "float": "t_args",
    "bool": "b_args",
    "DataTypeLike": "d_args",
}
_LIKE_THE_FIRST = ("y", "b", "weights", "bias", "updates", "value", "factor")


def make_op(
    name: str,
    i_args: Sequence[int] = (),
    t_args: Sequence[float] = (),
    b_args: Sequence[bool] = (),
    d_args: Sequence[DataTypeLike] = (),
) -> DynamicCustomOp:
    """An op from ND4J's four argument lists, and its name or that of a namespace's function."""
    name = _known_as(name)
    lists = [i_args, t_args, b_args, d_args]
    for list_name, values in zip(LIST_NAMES, lists):
        if not isinstance(values, Iterable):
            raise ArgumentError(f"{list_name} must be a list, not {values!r}.", name)
    try:
        if name in REGISTRY:
            return REGISTRY[name].from_arguments(*map(tuple, lists))
        return NamedOp(name, *map(tuple, lists))  # type: ignore[arg-type]
    except SameDiffError as error:
        error.where = name
        raise


def _known_as(name: str) -> str:
    """Case and underscores count only where they tell two names apart."""
    if (name := str(name)) in REGISTRY or name in _translations():
        return name
    names = [*REGISTRY, *_translations(), *_functions(), *OTHER_NAMES]
    for known in names:
        if known.lower().replace("_", "") == name.lower().replace("_", ""):
            return known if known in REGISTRY else (_OP_NAMES | OTHER_NAMES).get(known, known)
    raise UnknownNameError.among("op", name, dict.fromkeys(names))


def _translations() -> Mapping[str, Callable[..., Any]]:
    import samediff.formats.nd4j.translations  # noqa: F401  (which fills the table)
    from samediff.formats.nd4j.table import CUSTOM

    return CUSTOM


@functools.cache
def _functions() -> dict[str, list[Callable[..., Any]]]:
    found: dict[str, list[Callable[..., Any]]] = {}
    for namespace in _NAMESPACES:
        for name, function in inspect.getmembers(getattr(eager, namespace), inspect.ismethod):
            if not name.startswith("_"):
                found.setdefault(name, []).append(function)
    return found


@op_dataclass
class NamedOp(CompositeOp):
    """The op of ND4J's, or the function of a namespace, that has this `name`."""

    op_name = "named_op"

    name: str
    integers: tuple[int, ...] = i_arg(0, default=())
    floats: tuple[float, ...] = t_arg(0, default=())
    flags: tuple[bool, ...] = b_arg(0, default=())
    dtypes: tuple[DataType, ...] = d_arg(0, default=())

    @property
    def same_type_inputs(self) -> tuple[int, ...]:  # type: ignore[override]
        """A number or an array takes the type of the first input, unless it may be an index."""
        functions = _functions().get(self.name, ())
        names = [name for f in functions[-1:] for name in inspect.signature(f).parameters]
        return (0, *(i for i, name in enumerate(names) if i and name in _LIKE_THE_FIRST))

    def validate(self) -> None:
        if self.name not in _translations() and self.name not in _functions():
            raise UnknownNameError.among("op", self.name, [*_translations(), *_functions()])
        object.__setattr__(self, "op_name", self.name)

    def decompose(self, *inputs: SDVariable) -> SDVariable | Sequence[SDVariable]:
        if not inputs:
            self.refuse("it needs an input.")
        if self.name in _translations():
            return self._translated(inputs)
        # `max` of one tensor is a reduction, and of two an elementwise op.
        for function in _functions()[self.name]:
            if (arguments := self._arguments(function, inputs)) is not None:
                outputs: SDVariable | Sequence[SDVariable] = function(**arguments)
                return outputs
        parameters = ", ".join(inspect.signature(function).parameters)
        raise ArgumentError(
            f"these inputs and arguments do not fit {self.name}({parameters}). "
            "Call that function instead."
        )

    def _translated(self, inputs: Sequence[SDVariable]) -> list[SDVariable]:
        from samediff.formats.nd4j.schema import FlatNode, OpType
        from samediff.formats.nd4j.table import OpContext

        parts: dict[str, Any] = {name: list(getattr(self, name)) for name in LIST_NAMES}
        parts.update(inputs=[], outputs=[], dimensions=[], scalar=None, properties={}, after=[])
        node = FlatNode(self.name, self.name, OpType.CUSTOM, 0, **parts)
        first = next(x for x in inputs if x is not None)
        dtype = (*self.dtypes, first.dtype if is_float(first.dtype) else FLOAT32)[0]
        results = OpContext(node, first.graph, dtype).run(_translations()[self.name], inputs)
        if not all(isinstance(y, SDVariable) for y in results):
            self.refuse("it exists only in files. For lists, use graph.tensor_array.")
        return results

    def _arguments(
        self, function: Callable[..., Any], inputs: Sequence[SDVariable]
    ) -> dict[str, Any] | None:
        """Each parameter in turn takes the next of its kind. The last integers take the rest."""
        left: dict[str, deque[Any]] = {name: deque(getattr(self, name)) for name in LIST_NAMES}
        left["inputs"] = deque(inputs)
        parameters = inspect.signature(function).parameters.values()
        sources = {p: _source(p.annotation) for p in parameters}
        last = [p for p, source in sources.items() if source == "i_args"][-1:]
        arguments = {}
        for parameter, source in sources.items():
            if values := left.get(source):
                takes_all = "Sequence[Operand]" in parameter.annotation or (
                    parameter in last and len(values) > 1
                )
                taken = [values.popleft() for _ in range(len(values) if takes_all else 1)]
                arguments[parameter.name] = taken if takes_all else taken[0]
            elif parameter.default is parameter.empty:
                return None
        return None if any(left.values()) else arguments


def _source(annotation: str) -> str:
    return "inputs" if "Operand" in annotation else _LISTS.get(annotation.split()[0], "")
