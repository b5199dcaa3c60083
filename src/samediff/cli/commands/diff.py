"""`samediff diff`"""

from __future__ import annotations

import typing
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from samediff.backends.options import BackendName, Precision
from samediff.cli.arguments import Inputs, Outputs, Shapes, Threads, TrustShapes, parsed_shapes
from samediff.cli.feeds import feeds_from, made_up
from samediff.cli.terminal import print_table, show, working
from samediff.comparing.divergence import Pair
from samediff.comparing.models import Comparison, compare, has_narrow_floats
from samediff.comparing.signatures import feeds_for
from samediff.comparing.values import Gap, Tolerance
from samediff.core.dtypes import FLOAT64
from samediff.core.errors import (
    ArgumentError,
    UnknownNameError,
    UnsupportedError,
    quoted,
    some_quoted,
)
from samediff.core.text import printable
from samediff.facade.samediff import SameDiff
from samediff.graph.variable import SDVariable
from samediff.loading import load
from samediff.transforms.retyping import float_sources
from samediff.viewing.facts import op_label

_RELATIVE, _NARROW_RELATIVE = 1e-4, 2e-2
_MOST_NAMES_SHOWN = 4


def diff(
    first: Annotated[Path, typer.Argument(metavar="A", help="A model, in any format.")],
    second: Annotated[
        Path | None, typer.Argument(metavar="B", help="Another one; by default, A again.")
    ] = None,
    inputs: Inputs = None,
    outputs: Outputs = None,
    shapes: Shapes = None,
    trust_shapes: TrustShapes = False,
    backend: Annotated[
        str | None,
        typer.Option(
            metavar="A,B", help="compiled or reference. For one model, by default each in turn."
        ),
    ] = None,
    precision: Annotated[
        str | None, typer.Option(metavar="A,B", help="float64 or float32.")
    ] = None,
    rtol: Annotated[
        float | None,
        typer.Option(
            min=0,
            help=f"The relative tolerance: by default {_RELATIVE:g}, or {_NARROW_RELATIVE:g} "
            "with 16-bit floats.",
        ),
    ] = None,
    atol: Annotated[float, typer.Option(min=0, help="The absolute tolerance.")] = 1e-8,
    threads: Threads = None,
) -> int:
    """Find the first tensor where two models or back ends part.

    Inputs that are not given are made up. The exit status is 0 if the outputs agree, 1 if they
    differ, and 2 after an error.
    """
    backend = backend or ("compiled" if second or precision else "reference,compiled")
    backends = _for_each("--backend", backend, typing.get_args(BackendName))
    choices = ("float64", *typing.get_args(Precision))
    precisions = _for_each("--precision", precision or "float32", choices)
    for name in sorted(set(precisions) - {"float64", "float32"}):
        raise UnsupportedError(
            f"no kernel computes in {name}, so float32 would run in its place. Compare "
            "--precision float64,float32, or two files of which one holds the narrower type."
        )
    sides = list(zip((first, second or first), backends, precisions))
    if second is None and sides[0] == sides[1]:
        raise ArgumentError(
            "there is nothing to compare. Name a second model, or two settings, as in "
            "--backend reference,compiled or --precision float64,float32."
        )
    declared = parsed_shapes(shapes)
    a, b = (
        _loaded(path, name, outputs, declared, trust_shapes, threads) for path, name, _ in sides
    )
    if precision:
        for graph, name in zip((a, b), precisions):
            _set_precision(graph, name, is_compared=len(set(precisions)) > 1)
    for name in (name for name in declared if name not in a and name not in b):
        raise UnknownNameError.among("input", name, (x.name for x in (*a.inputs, *b.inputs)))
    if rtol is None:
        is_narrow = has_narrow_floats(a) or has_narrow_floats(b)
        rtol = _NARROW_RELATIVE if is_narrow else _RELATIVE
    with working("Comparing"):
        feeds = feeds_for(a, b, feeds_from(a, inputs or []), made_up)
        found = compare(a, b, feeds, Tolerance(rtol, atol), any_type="float64" in precisions)
    for letter, (path, *settings) in zip("AB", sides):
        show(f"{letter}: {printable(path)} ({', '.join(settings)})")
    _report(found, f"rtol {rtol:g}, atol {atol:g}")
    return 0 if found.agrees else 1


def _for_each(option: str, text: str, choices: Sequence[str]) -> list[str]:
    words = [word.strip() for word in text.split(",")]
    if len(words) > 2 or not set(words) <= set(choices):
        raise ArgumentError(
            f"{option} cannot be {text!r}. Use one of {quoted(choices)}, or two between a comma."
        )
    return words * (2 // len(words))


def _loaded(
    path: Path,
    backend: Any,
    outputs: Sequence[str] | None,
    shapes: Mapping[str, Any],
    trust_shapes: bool,
    threads: int | None,
) -> SameDiff:
    """With those of the `shapes` that name its inputs."""
    settings: dict[str, Any] = {"outputs": outputs, "backend": backend, "threads": threads}
    with working(f"Loading {path}"):
        graph = load(path, **settings)
        if own := {name: shape for name, shape in shapes.items() if name in graph}:
            graph = load(path, shapes=own, trust_shapes=trust_shapes, **settings)
    return graph


def _set_precision(graph: SameDiff, name: str, is_compared: bool) -> None:
    """16-bit floats stay as they are under float32, in which they are computed anyway."""
    sources = [x for x in float_sources(graph) if name == "float64" or x.dtype == FLOAT64]
    graph.convert_data_types(dict.fromkeys(sources, name))
    if not is_compared:
        return
    # A cast in the model names its own type, whatever the weights and the inputs are.
    kinds = {x.dtype == FLOAT64 for x in graph.variables if x.producer and x.is_differentiable}
    if (name == "float64") not in kinds:
        raise UnsupportedError(
            f"nothing in the model would be computed in {name}, since its own casts set the "
            "types, or it has no floats. Compare --backend reference,compiled."
        )


def _report(found: Comparison, tolerance: str) -> None:
    if divergence := found.divergence:
        pair = divergence.pair
        if any(not output.gap.agrees for output in found.outputs):
            show(f"\nThey first diverge at {_names(pair)}")
        else:
            show(f"\nInside, they diverge at {_names(pair)}, but with these inputs that dies out")
        rows = [
            ("A", f"{divergence.kinds[0]} = {_formula(pair.a)}"),
            ("B", f"{divergence.kinds[1]} = {_formula(pair.b)}"),
            *_changed_properties(pair),
            *_details(pair.gap),
        ]
        rows += [("Weight", f"{_names(w)}: {_summary(w.gap)}") for w in found.weights]
        for letter, before in zip("AB", divergence.unpaired):
            if before:
                listed = some_quoted((x.name for x in before), _MOST_NAMES_SHOWN)
                rows.append((f"Before, in {letter}", f"{listed}, with no counterpart"))
        print_table(rows)
    for letter, x in zip("AB", found.not_finite):
        if x is not None:
            show(f"\nIn {letter}, NaN or infinity begins at {x.name!r} = {printable(_formula(x))}")
    show("\nOutputs")
    rows = [(_names(pair), _summary(pair.gap)) for pair in found.outputs]
    for letter, lone in zip("AB", found.lone_outputs):
        rows += [(repr(y.name), f"only in {letter}") for y in lone]
    print_table(rows)
    show(f"\nThe models {'agree' if found.agrees else 'differ'} ({tolerance}).")


def _names(pair: Pair) -> str:
    return repr(pair.a.name) + ("" if pair.a.name == pair.b.name else f" (B's {pair.b.name!r})")


def _formula(x: SDVariable) -> str:
    if (node := x.producer) is None:
        return x.name
    return f"{op_label(node)}({', '.join(y.name for y in node.inputs)})"


def _changed_properties(pair: Pair) -> Iterator[tuple[str, str]]:
    nodes = [x.producer for x in (pair.a, pair.b) if x.producer]
    if len(nodes) == 2 and len({(type(node.op), op_label(node)) for node in nodes}) == 1:
        ours, theirs = (node.op.properties_for_function() for node in nodes)
        for properties in (ours, theirs):
            properties.update(properties.pop("attributes", ()))
        for name in ours | theirs:
            if (a := ours.get(name)) != (b := theirs.get(name)):
                yield "Property", f"{name}: {a!r:.60} against {b!r:.60}"


def _summary(gap: Gap) -> str:
    return "; ".join(text for title, text in _details(gap) if title != "Worst")


def _details(gap: Gap) -> list[tuple[str, str]]:
    rows = [("Types", gap.mismatch)] if gap.mismatch else []
    if gap.size or not gap.mismatch:
        verdict = f"{gap.count:,} of {gap.size:,} differ" if gap.count else "all agree"
        rows.append(("Values", verdict))
    if gap.largest:
        rows.append(("Error", f"up to {gap.largest:.3g}, and {gap.relative:.3g} of the norm"))
    counts = zip(gap.not_finite, ("in A", "in B"))
    odd = [f"{count:,} NaN or infinite {where}" for count, where in counts if count]
    if odd := odd + ([f"{gap.shared_nans:,} NaN in both"] if gap.shared_nans else []):
        rows.append(("Not finite", ", ".join(odd)))
    if gap.worst:
        index, ours, theirs = gap.worst
        rows.append(("Worst", f"at {list(index)}, {ours!s} against {theirs!s}"))
    return rows
