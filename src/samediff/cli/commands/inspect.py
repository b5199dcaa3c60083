"""`samediff inspect`"""

import json
import textwrap
from collections.abc import Mapping
from typing import Annotated, Any

import typer

from samediff.cli.arguments import Model, Outputs, Shapes, TrustShapes, parsed_shapes
from samediff.cli.terminal import counted, print_table, show
from samediff.loading import load
from samediff.viewing.report import report


def inspect(
    model: Model,
    outputs: Outputs = None,
    shapes: Shapes = None,
    trust_shapes: TrustShapes = False,
    weights: Annotated[
        bool, typer.Option("--weights", help="List the weights that would be trained.")
    ] = False,
    nodes: Annotated[bool, typer.Option("--nodes", help="List the nodes.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print all of it as JSON.")] = False,
) -> None:
    """Show a model's inputs, outputs, ops, multiply-adds and weights."""
    graph = load(model, outputs=outputs, shapes=parsed_shapes(shapes), trust_shapes=trust_shapes)
    facts = report(graph)
    if config := graph.training_config:
        state, updater = graph.training_state, str(config.updater)
        facts["training"] = {"epochs": state.epoch, "updates": state.iteration, "updater": updater}
    if as_json:
        print(json.dumps(facts, indent=2))
    else:
        _print_graph(facts, nodes)
        _print_stored(facts, weights)


def _print_graph(facts: Mapping[str, Any], lists_nodes: bool) -> None:
    for side in ("inputs", "outputs"):
        show(side.title())
        print_table((x["name"], x["type"]) for x in facts[side])
    show(f"Ops: {counted(len(facts['nodes']), 'node')}")
    print_table((op["op"], op["count"], _aside(op)) for op in facts["ops"])
    if lists_nodes:
        show("Nodes")
        for node in facts["nodes"]:
            results = ", ".join(f"{y['name']} {y['type']}" for y in node["outputs"])
            print_table([(f"{results} = {node['op']}({', '.join(node['inputs'])})", _aside(node))])
    print_table([[f"Multiply-adds: {_multiply_adds(facts)}"]], indent="")
    is_open = any(x["shape"] is None or not _is_fixed(x["shape"]) for x in facts["inputs"])
    if is_open and not isinstance(facts["multiply_adds"], int):
        show("  For a number, fix the inputs' sizes with --shape.")


def _print_stored(facts: Mapping[str, Any], lists_weights: bool) -> None:
    show(f"Weights that would be trained: {_totals(facts['weights'], 'parameter')}")
    if lists_weights:
        print_table((w["name"], w["type"]) for w in facts["weights"]["tensors"])
    if facts["constants"]["tensors"]:
        show(f"Other stored values: {_totals(facts['constants'], 'number')}")
    if metadata := facts["metadata"]:
        show("Metadata")
        print_table((key, textwrap.shorten(text, 200)) for key, text in metadata.items())
    if done := facts.get("training"):
        show(f"Training: {counted(done['epochs'], 'epoch')}, {counted(done['updates'], 'update')}")
        show(f"  {done['updater']}")


def _is_fixed(shape: list[int | str | None]) -> bool:
    return all(isinstance(size, int) for size in shape)


def _multiply_adds(entry: Mapping[str, Any]) -> str:
    total = entry["multiply_adds"]
    known = entry.get("multiply_adds_at_least") or total
    if known is None:
        return "depends on sizes"
    text = f"{known:,}" if isinstance(known, int) else str(known)
    return f"at least {text}" if total is None else text


def _aside(entry: Mapping[str, Any]) -> str:
    return "" if entry["multiply_adds"] == 0 else f"multiply-adds: {_multiply_adds(entry)}"


def _totals(stored: Mapping[str, Any], noun: str) -> str:
    size = stored["bytes"]
    space = f"{size / 1e6:,.1f} MB" if size >= 1e5 else f"{size / 1e3:.1f} kB"
    tensors = counted(len(stored["tensors"]), "tensor")
    return f"{counted(stored['elements'], noun)} in {tensors}, {space}"
