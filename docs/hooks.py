"""What MkDocs adds to this folder's pages: three from the root, and tables made from the code."""

import inspect
import itertools
import re
from pathlib import Path

import onnx
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File

import samediff
from samediff.formats.onnx import overrides, translations  # noqa: F401  (fills the tables)
from samediff.formats.onnx.table import equivalent, translation
from samediff.formats.tensorflow.flattening import FLATTENED_OPS
from samediff.formats.tensorflow.importing import STRUCTURAL_OPS
from samediff.formats.tensorflow.table import IMPORTERS
from samediff.graph.contract.registry import REGISTRY
from samediff.ops.namespaces.namespace import Namespace

ROOT = Path(__file__).parents[1]
FETCH = re.compile(r'<(?:img|script|link|iframe)\b[^>]*\b(?:src|href)="((?:https?:)?//[^"]*)')


def on_files(files, config):
    pages = {
        "index.md": from_root("README.md"),
        "changelog.md": from_root("CHANGELOG.md"),
        "contributing.md": from_root("CONTRIBUTING.md"),
        "op-table.md": "\n\n".join(op_table()),
        "onnx-coverage.md": "\n\n".join(onnx_coverage()),
        "tensorflow-coverage.md": "\n\n".join(tensorflow_coverage()),
    }
    for name, text in pages.items():
        files.append(File.generated(config, name, content=text))


def on_post_page(output, page, config):
    if addresses := FETCH.findall(output):
        raise PluginError(f"{page.file.src_uri} would fetch {addresses}. Keep a copy in docs/.")


def from_root(name):
    text = (ROOT / name).read_text(encoding="utf-8")
    return re.sub(r"\]\([A-Z]+\.md", lambda link: link[0].lower(), text.replace("](docs/", "]("))


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def listed(names):
    return ", ".join(f"`{name}`" for name in sorted(names))


def summary(thing):
    """A docstring's first paragraph, with its formulas kept from being read as Markdown."""
    paragraph = " ".join((inspect.getdoc(thing) or "").split("\n\n")[0].split())
    return re.sub(r"(`.*?`)|([*_|\[\]])", lambda found: found[1] or f"\\{found[2]}", paragraph)


def call(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "name"]
    return str(inspect.Signature(bare))


def op_table():
    yield "# Table of ops"
    yield "Each function also takes `name=`, and `help` shows the rest of its description."
    for title, namespace in inspect.getmembers(samediff, lambda x: isinstance(x, Namespace)):
        functions = inspect.getmembers(namespace, inspect.ismethod)
        rows = [(f"`{name}{call(f)}`", summary(f)) for name, f in functions if name[0] != "_"]
        yield f"## {title}"
        yield table(["Function", "Gives"], rows)


def onnx_coverage():
    newest = {(s.domain, s.name): s for s in onnx.defs.get_all_schemas()}
    yield "# ONNX coverage"
    yield (
        f"Each op type of onnx {onnx.__version__} at its newest version, and ONNX Runtime's that "
        "load. [Loading ONNX](onnx.md#what-is-supported) lists the forms that are refused."
    )
    domains = {}
    for domain, name in {*newest, *equivalent, *translation}:
        state = onnx_state(domain, name, newest.get((domain, name)))
        domains.setdefault(domain or "ai.onnx", {}).setdefault(state, []).append(name)
    for domain, states in sorted(domains.items()):
        rows = [
            (state, str(len(x)), listed(x)) for state, x in sorted(states.items(), reverse=True)
        ]
        yield f"## {domain}"
        yield table(["Loads", "Count", "Op types"], rows)


def onnx_state(domain, name, schema):
    opset = schema.since_version if schema else 1
    importer = equivalent.find(domain, name, opset) or translation.find(domain, name, opset)
    if schema is None or importer or overrides.overriding_class(domain, name):
        return "Yes"
    has_body = schema.has_function or schema.has_context_dependent_function
    return "Through its function body" if has_body else "No"


def tensorflow_coverage():
    overridden = {name for op in REGISTRY.values() for name in op.tensorflow_names}
    known = {*STRUCTURAL_OPS, *FLATTENED_OPS, *overridden, *IMPORTERS}
    # The importer's own nodes begin with @.
    names = sorted(name for name in known if name[0] != "@")
    yield "# TensorFlow coverage"
    yield (
        f"These {len(names)} op types load. "
        "[TensorFlow models](tensorflow.md#limits) lists the forms that are refused."
    )
    groups = itertools.groupby(names, key=lambda name: name[0])
    yield table(["", "Op types"], [(letter, listed(group)) for letter, group in groups])
