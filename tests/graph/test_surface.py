"""Pins the public names, signatures, commands and flags, which are kept forever.

After adding to them on purpose, write the list again with:

    python tests/graph/test_surface.py

Until then a new function of a namespace is held by its row in tests/ops, which it must have.
"""

import dataclasses
import enum
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import typer

import samediff
from samediff.backends.plan import Plan, PlanStep
from samediff.cli import app
from samediff.facade.trainers import Trainer
from samediff.graph.contract.arguments import LIST_NAMES, properties_in
from samediff.session.descriptions import ModelMetadata, NodeArg
from samediff.training.listeners.base import Progress
from samediff.training.state import TrainingState

SNAPSHOT = Path(__file__).with_name("surface.txt")
# Users read these, and never make or name them.
HANDED_OUT = [ModelMetadata, NodeArg, Plan, PlanStep, Progress, Trainer, TrainingState]
OPERATORS = {name for name in dir(int) if name.startswith("__") and name not in dir(object)}
OPERATORS |= {"__call__", "__contains__", "__getitem__", "__iter__", "__matmul__", "__rmatmul__"}
OPERATORS |= {"__lt__", "__le__", "__gt__", "__ge__"}


def signature(function):
    """Names, order and defaults. Annotations are left out: Python versions print them apart."""
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return re.sub(r" at 0x\w+", "", str(inspect.Signature(bare)))


def is_ours(thing):
    return (getattr(thing, "__module__", None) or "").startswith("samediff")


def class_lines(path, kind, described):
    """The members of a class, but for those that it has from a public class already described."""
    inherited = {
        base for public in described if issubclass(kind, public) for base in public.__mro__
    }
    own = [base for base in kind.__mro__ if is_ours(base) and base not in inherited]
    parents = {name for base in inherited for name in dir(base)}
    hidden = {*getattr(kind, "_plumbing", ()), *parents}
    if issubclass(kind, samediff.DynamicCustomOp) and hasattr(kind, "op_name"):
        slots = {name: [field.name for field in properties_in(kind, name)] for name in LIST_NAMES}
        yield f"{path}.op_name = {kind.op_name!r}"
        yield from (f"{path}.{name} = {fields}" for name, fields in slots.items() if fields)
        return
    names = {name for base in own for name in vars(base)}
    if dataclasses.is_dataclass(kind):
        names.update(field.name for field in dataclasses.fields(kind))
    for name in names - hidden:
        member = getattr(kind, name, None)
        is_method = inspect.isfunction(member) or inspect.ismethod(member)
        if not name.startswith("_") or (is_method and name in OPERATORS):
            yield f"{path}.{name}{signature(member) if is_method else ''}"


def lines_of(path, thing, public_classes):
    if inspect.ismodule(thing):
        yield path
        for name in getattr(thing, "__all__", ()):
            yield from lines_of(f"{path}.{name}", getattr(thing, name), public_classes)
    elif isinstance(thing, enum.EnumMeta):
        yield from (f"{path}.{member.name} = {member.value!r}" for member in thing)
    elif inspect.isclass(thing):
        is_made_by_users = thing not in (samediff.SDVariable, samediff.Node, samediff.TensorArray)
        has_constructor = is_made_by_users and is_ours(thing.__init__)
        yield path + (signature(thing.__init__) if has_constructor else "")
        yield from class_lines(path, thing, [kind for kind in public_classes if kind is not thing])
    elif inspect.isroutine(thing):
        yield path + signature(thing)
    else:
        yield from class_lines(path, type(thing), [])


def command_lines():
    for name, command in typer.main.get_command(app).commands.items():
        for position, parameter in enumerate(command.params):
            is_option = parameter.param_type_name == "option"
            words = [*parameter.opts, *parameter.secondary_opts] if is_option else [f"#{position}"]
            yield from (f"samediff.(command) {name} {word}" for word in words)


def surface():
    classes = [x for name in samediff.__all__ if inspect.isclass(x := getattr(samediff, name))]
    lines = set(lines_of("samediff", samediff, classes))
    for kind in HANDED_OUT:
        lines.update(class_lines(f"samediff.({kind.__name__})", kind, []))
    lines.update(command_lines())
    graph = samediff.SameDiff()
    for handle in (graph, graph.var("x", 0.0)):  # their constructors set public attributes too
        names = (name for name in vars(handle) if name in dir(handle) and name[0] != "_")
        lines.update(f"samediff.{type(handle).__name__}.{name}" for name in names)
    return sorted(lines)


def has_a_row(line):
    path = re.match(r"samediff\.(?:base\.|SameDiff\.)?([\w.]*)", line)[1]
    tables = importlib.import_module("ops.test_coverage").tables()
    return any(case.target == path for table in tables for case in getattr(table, "CASES", []))


def test_the_public_surface_is_pinned():
    pinned, present = set(SNAPSHOT.read_text().splitlines()), set(surface())
    assert not sorted(pinned - present), "these are gone or changed, which breaks users' code"
    new = [line for line in sorted(present - pinned) if not has_a_row(line)]
    assert not new, f"these are new: if that is meant, run python {__file__}"


def test_plumbing_is_left_out_of_completion():
    graph = samediff.SameDiff()
    assert {"placeholder", "add_node", "mark"} & set(dir(graph)) == {"placeholder"}
    assert {name for name in dir(samediff) if name[0] != "_"} == set(samediff.__all__)


def test_importing_the_package_loads_no_heavy_library():
    heavy = {
        "PIL",
        "google.protobuf",
        "llvmlite",
        "mpi4py",
        "onnx",
        "rich",
        "scipy",
        "tensorboard",
        "typer",
    }
    heavy.add("samediff.training.updaters.optimizers")
    script = f"import sys, samediff; assert not (found := {heavy} & set(sys.modules)), found"
    subprocess.run([sys.executable, "-c", script], check=True)


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(line + "\n" for line in surface()))
