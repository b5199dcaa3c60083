"""Puts a diagram, its styles and its scripts into one page, which needs nothing else."""

from __future__ import annotations

import base64
import hashlib
import html
import json
from collections.abc import Mapping
from importlib import resources
from string import Template
from typing import Any, NamedTuple

from samediff.backends.plan import Plan
from samediff.core.text import printable
from samediff.graph.graph import Graph
from samediff.viewing.branches import BodyPath
from samediff.viewing.diagram import Diagram, count_entry
from samediff.viewing.facts import element_count
from samediff.viewing.timing import node_times

_SCRIPTS = "dagre/dagre.min", "model", "search", "layout", "drawing", "panel", "history", "main"
# A notebook keeps the page, at about 400 bytes a node, and draws it again whenever it is opened.
_MOST_NODES_IN_NOTEBOOK = 10_000


class Run(NamedTuple):
    """What was measured, and on what."""

    feeds: Mapping[str, Any]
    plan: Plan
    # Whether each branch of a conditional ran.
    ran: Mapping[BodyPath, bool]


def page(graph: Graph, title: str, run: Run | None = None, remark: str = "") -> str:
    diagram = Diagram(graph, run.feeds, run.ran) if run else Diagram(graph)
    stored = (x for x in graph.variables if x.weight is not None)
    facts = {
        "title": printable(title),
        "remark": printable(remark),
        "constants": sum(element_count(x) for x in stored if x not in diagram.weights),
        "multiplyAdds": count_entry(diagram.multiply_adds),
        "metadata": [[printable(k), printable(text[:300])] for k, text in graph.metadata.items()],
        "seconds": run.plan.seconds if run else None,
    }
    if run:
        _add_times(diagram, run.plan)
    data = facts | {"tensors": diagram.tensors, "boxes": diagram.boxes, "top": diagram.top}
    licence = f"/* dagre\n{_text('dagre/LICENSE')}*/"
    script = "\n".join([licence, *(_text(f"{name}.js") for name in _SCRIPTS)])
    return Template(_text("page.html")).substitute(
        title=html.escape(printable(title)),
        style=_text("page.css"),
        # Without "<", no name can end the element that holds it.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def notebook_frame(graph: Graph) -> str:
    """The page in a frame of its own, out of reach of the notebook's styles, and it of ours."""
    if not 0 < len(graph.nodes) <= _MOST_NODES_IN_NOTEBOOK:
        advice = "\nThat is too many to draw here. Save it, and use `samediff view`."
        return f"<pre>{html.escape(repr(graph))}{advice if graph.nodes else ''}</pre>"
    return (
        '<iframe sandbox="allow-scripts" title="graph" '
        'style="width: 100%; height: 560px; border: 1px solid #8884; border-radius: 6px" '
        f'srcdoc="{html.escape(page(graph, "Graph"))}"></iframe>'
    )


def _add_times(diagram: Diagram, plan: Plan) -> None:
    numbers = {id(box): number for number, box in enumerate(diagram.boxes)}
    products = {name for name, box in diagram.nodes.items() if "multiplyAdds" in box}
    for name, time in node_times(plan, products).items():
        if box := diagram.nodes.get(name):
            others = (diagram.nodes[other] for other in time.fused_with if other in diagram.nodes)
            box["seconds"], box["kernels"] = time.seconds, list(time.kinds)
            box["fusedWith"] = [numbers[id(other)] for other in others]


def _text(name: str) -> str:
    return (resources.files(__package__) / "web" / name).read_text(encoding="utf-8")
