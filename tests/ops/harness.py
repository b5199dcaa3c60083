"""Checks an op from one row of a table.

    CASES = [
        case("math.log", [positive(3, 5)], np.log),
        case("sum", [normal(3, 5)], lambda x: x.sum(1), axis=1),
        case(CumSum(axis=1), [normal(3, 5)], lambda x: x.cumsum(1)),
        case(lambda g, x: g.math.exp(x[1:]), [normal(4)], lambda x: np.exp(x[1:]), id="exp-tail"),
    ]
    TestCases = checks(CASES)

The list must be named CASES: test_coverage.py finds it by that name.
"""

import collections
import inspect
import operator
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import samediff
from samediff import CompositeOp, DynamicCustomOp, SameDiff, SDVariable
from samediff.graph.contract.arguments import properties_of
from samediff.graph.subgraph import Subgraph

STEP = 1e-6
_draws = collections.Counter()


def _generator(*shape):
    """Seeded by the calling file and its count of draws, so no table depends on the others."""
    frames = traceback.walk_stack(inspect.currentframe())
    callers = (Path(frame.f_code.co_filename).name for frame, _ in frames)
    table = next((name for name in callers if name.startswith("test_")), "")
    _draws[table] += 1
    return np.random.default_rng([_draws[table], *shape])


def normal(*shape):
    return np.asarray(_generator(*shape).standard_normal(shape))


def uniform(low, high, *shape):
    return np.asarray(_generator(*shape).uniform(low, high, shape))


def positive(*shape):
    return uniform(0.5, 2.0, *shape)


def integers(low, high, *shape, dtype="int64"):
    return np.asarray(_generator(*shape).integers(low, high, shape, dtype))


def booleans(*shape):
    return uniform(0, 1, *shape) < 0.5


class Eager(type(samediff.base)):
    """Stands in for a graph, with the namespaces that compute at once."""

    def __getattr__(self, namespace):
        return getattr(samediff, namespace)


@dataclass(frozen=True)
class Case:
    target: Any
    inputs: list
    oracle: Any
    keywords: dict
    id: str
    tolerance: float
    derivatives: int
    symbolic: bool

    @property
    def arrays(self):
        found = []
        _with_arrays(self.inputs, found.append)
        return found

    def apply(self, graph, values):
        """The outputs, with `values` in the places of the arrays."""
        supply = iter(values)
        inputs = _with_arrays(self.inputs, lambda _: next(supply))
        if isinstance(self.target, DynamicCustomOp):
            return _as_list(self.target(*inputs))
        if isinstance(self.target, str):
            return _as_list(operator.attrgetter(self.target)(graph)(*inputs, **self.keywords))
        return _as_list(self.target(graph, *inputs, **self.keywords))

    def build(self, backend="reference", sizes="fixed", floats=np.float64):
        """A graph, its feeds and its outputs."""
        graph, feeds = SameDiff(backend=backend), {}
        for number, array in enumerate(self.arrays):
            array = _narrowed(array, floats)
            shape = {"fixed": array.shape, "symbolic": [None] * array.ndim, "unranked": None}[sizes]
            feeds[graph.placeholder(f"x{number}", shape, array.dtype)] = array
        return graph, feeds, self.apply(graph, feeds)

    def expected(self, floats=np.float64):
        """What the oracle says, in float64, of the inputs as `floats` holds them."""
        inputs = _with_arrays(self.inputs, lambda x: _narrowed(x, floats).astype(x.dtype))
        with np.errstate(all="ignore"):
            return [np.asarray(y) for y in _as_list(self.oracle(*inputs))]


def case(
    target, inputs, oracle, *, id=None, tolerance=1e-5, derivatives=2, symbolic=True, **keywords
):
    """One row.

    target:      an op, the path of a namespace's function, or `function(graph, *inputs)`
    inputs:      arrays (also inside lists) become placeholders; anything else is passed as it is.
                 Give floats as float64: graphs are run on them as float32 too.
    oracle:      outside code that takes the same inputs, and returns an array or a tuple of them
    tolerance:   for float32, relative and absolute; float64 is held to a thousandth of it
    derivatives: how many times the op can be differentiated at these inputs
    symbolic:    False if the op needs fixed sizes, as to know how many outputs it has
    keywords:    for the target
    """
    name = id or getattr(target, "op_name", target)
    assert isinstance(name, str), "a case whose target is a function needs an id"
    return Case(target, list(inputs), oracle, keywords, name, tolerance, derivatives, symbolic)


def checks(cases):
    """A test class that puts each of the cases through every check."""

    def over(selected):
        return pytest.mark.parametrize("case", selected, ids=[case.id for case in selected])

    class TestCases:
        @over([case for case in cases if not callable(case.target) or _is_op(case)])
        def test_eagerly(self, case):
            _compare(case.apply(Eager(), case.arrays), case.expected(), case.tolerance / 1000)

        @over(cases)
        def test_values(self, case, backend):
            _check_values(case, backend, "fixed")

        @over(cases)
        def test_derivatives_and_properties(self, case):
            graph, feeds, outputs = case.build()
            for node in graph.nodes:
                check_round_trip(node.op)
            is_primitive = any(not isinstance(y.producer.op, CompositeOp) for y in outputs)
            _check_derivatives(graph, feeds, outputs, min(case.derivatives, 1 + is_primitive))

        @pytest.mark.slow
        @over([case for case in cases if case.symbolic and case.arrays])
        def test_dynamic_dims(self, case):
            _check_values(case, "compiled", "symbolic")
            _check_values(case, "reference", "unranked")
            _check_derivatives(*case.build(sizes="symbolic"), case.derivatives)

        @pytest.mark.slow
        @over([case for case in cases if case.derivatives and any(map(_is_float, case.arrays))])
        def test_compiled_gradient(self, case):
            sizes = "symbolic" if case.symbolic else "fixed"
            gradients = []
            for backend in ("compiled", "reference"):
                graph, feeds, outputs = case.build(backend, sizes)
                if (loss := _loss(outputs)) is not None:
                    wrt = [x for x in feeds if _is_float(x)]
                    gradients.append(list(graph.calculate_gradients(feeds, wrt, loss).values()))
            if gradients:
                _compare(*gradients, case.tolerance / 100)

    return TestCases


def refusal(target, inputs, message, **keywords):
    """A call of a namespace's function that is an error, which the pattern `message` finds."""
    return pytest.param(target, inputs, keywords, message, id=f"{target}-{message}")


def refusals(rows):
    """A test that each row is refused, eagerly and in a graph, which it leaves as it was."""

    @pytest.mark.parametrize(("target", "inputs", "keywords", "message"), rows)
    def test(target, inputs, keywords, message):
        graph = SameDiff()
        for owner in (Eager(), graph):
            with pytest.raises(samediff.SameDiffError, match=message):
                operator.attrgetter(target)(owner)(*inputs, **keywords)
        assert graph.variables == []

    return test


def check_round_trip(op):
    if all(field.list_name for field in properties_of(type(op))):
        assert samediff.make_op(op.op_name, op.i_args, op.t_args, op.b_args, op.d_args) == op
    else:
        assert _holds_subgraph(op), f"{op.op_name} has a field without a slot"


def _holds_subgraph(value):
    if isinstance(value, DynamicCustomOp):
        return any(map(_holds_subgraph, value.properties_for_function().values()))
    return isinstance(value, Subgraph)


def _check_values(case, backend, sizes):
    graph, feeds, outputs = case.build(backend, sizes, np.float32)
    results, expected = graph.output(feeds, outputs), case.expected(np.float32)
    # Results may stay float64 only where the case names that type, or has no floats to follow.
    follows_inputs = any(x.dtype == np.float64 for x in case.arrays)
    if follows_inputs and "dtype" not in case.keywords:
        expected = [_narrowed(y, np.float32) for y in expected]
    _compare([results[y.name] for y in outputs], expected, case.tolerance)
    for y, array in zip(outputs, expected):
        assert y.dtype == array.dtype
        if y.shape is not None:
            declared = [a if isinstance(a, int) else b for a, b in zip(y.shape, array.shape)]
            assert (len(y.shape), tuple(declared)) == (array.ndim, array.shape)


def _check_derivatives(graph, feeds, outputs, count):
    """Central differences along a random direction per input: any wrong element shows in one."""
    generator = np.random.default_rng(0)
    wrt = [x for x in feeds if _is_float(x)]
    for _ in range(count if wrt else 0):
        if (loss := _loss(outputs)) is None:
            return
        outputs = graph.grad(loss, wrt)
        gradients = graph.output(feeds, outputs)
        for x, gradient in zip(wrt, outputs):
            assert gradients[gradient.name].shape == feeds[x].shape
            direction = generator.standard_normal(feeds[x].shape)
            up, down = (loss.eval(feeds | {x: feeds[x] + h * direction}) for h in (STEP, -STEP))
            derivative = (gradients[gradient.name] * direction).sum()
            noise = 1e-7 * (1 + abs(up))
            np.testing.assert_allclose(
                derivative, (up - down) / (2 * STEP), 1e-5, noise, equal_nan=False, err_msg=x.name
            )


def _loss(outputs):
    """Weighs each element differently, and curves, so that linear ops have second derivatives."""
    terms = []
    for number, y in enumerate(filter(_is_float, outputs)):
        flat = y.reshape(-1).cast_to("float64")
        positions = samediff.make_op("iota")(flat.dim(0) + flat.graph.literal(0))
        shifted = flat + samediff.make_op("sin")(positions.cast_to("float64") + (number + 1.0))
        terms.append((shifted * shifted).sum())
    return sum(terms[1:], terms[0]) if terms else None


def _compare(actual, expected, tolerance):
    assert len(actual) == len(expected)
    for found, wanted in zip(actual, expected):
        assert isinstance(found, np.ndarray)
        if _is_float(wanted):
            allowed = max(tolerance, 8 * float(np.finfo(wanted.dtype).eps))
            np.testing.assert_allclose(found, wanted, allowed, allowed, strict=True)
        else:
            np.testing.assert_array_equal(found, wanted, strict=True)


def _is_op(case):
    return isinstance(case.target, DynamicCustomOp) and bool(case.inputs)


def _is_float(x):
    return x.dtype.kind == "f"


def _narrowed(array, floats):
    return array.astype(floats) if array.dtype == np.float64 else array


def _with_arrays(value, replace):
    if isinstance(value, list):
        return [_with_arrays(item, replace) for item in value]
    return replace(value) if isinstance(value, np.ndarray) else value


def _as_list(outputs):
    is_one = isinstance(outputs, SDVariable) or not isinstance(outputs, list | tuple)
    return [outputs] if is_one else list(outputs)
