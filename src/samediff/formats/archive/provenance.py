"""What importers remember of a file, as JSON, so that a checkpoint exports as its model would."""

from __future__ import annotations

import base64
import dataclasses
import importlib
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from samediff.core.errors import FileError, UnsupportedError
from samediff.core.limits import require_shallow
from samediff.formats.declared import Declared
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.contract.records import op_from_record, op_to_record
from samediff.graph.graph import Graph
from samediff.graph.subgraph import Subgraph
from samediff.graph.variable import SDVariable

# For each format, the module that registers its ops and the one that has its source classes. A
# file can name no other module, and in these only a dataclass or a protobuf message.
_OP_MODULES = {
    "onnx": "samediff.formats.onnx.importing",
    "tensorflow": "samediff.formats.tensorflow.op",
}
_SOURCE_MODULES = {"onnx": "samediff.formats.onnx.source"}


class ProvenanceWriter:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        # The formats whose ops have been met.
        self.formats: set[str] = set()

    def graph_source(self) -> Any:
        """A source that can tell is asked for the part that the graph still holds."""
        source: Any = self._graph.source
        return self.source(source.left_in(self._graph) if hasattr(source, "left_in") else source)

    def op(self, op: DynamicCustomOp, source: object = None) -> dict[str, Any]:
        """An op, its source, and those of the steps of its subgraphs."""
        return _shallow(op_to_record(op)) | self._sources(op, source)

    def _sources(self, op: DynamicCustomOp, source: object) -> dict[str, Any]:
        self.formats.update(_OP_MODULES.keys() & [_format_of(op)])
        within = self._within(op.properties_for_function().items())
        record = {"source": self.source(source, op), "within": within}
        return {key: value for key, value in record.items() if value}

    def _within(self, entries: Iterable[tuple[object, object]]) -> dict[str, Any]:
        """The sources inside these properties or items, by name or position."""
        found: dict[str, Any] = {}
        for key, value in entries:
            if isinstance(value, Subgraph):
                found[str(key)] = [self._sources(step.op, step.source) for step in value.steps]
            elif isinstance(value, DynamicCustomOp):
                found[str(key)] = self._sources(value, None)
            elif isinstance(value, tuple):
                found[str(key)] = self._within(enumerate(value))
        return {key: sources for key, sources in found.items() if any(sources)}

    def source(self, value: Any, owner: DynamicCustomOp | None = None) -> Any:
        match value:
            case None | int() | str():
                return value
            case SDVariable():
                return {"variable": value.name} if value in self._graph else None
            case DynamicCustomOp():
                return {"op": None if value == owner else self.op(value)}
            case list():
                return [self.source(item, owner) for item in value]
            case tuple():
                return {"tuple": self.source(list(value), owner)}
            case frozenset():
                return {"set": sorted(self.source(list(value), owner), key=str)}
            case dict():
                return {"dict": [self.source(list(entry), owner) for entry in value.items()]}
        if (weights := getattr(value, "trainable", None)) is not None:
            return {"trainable": [x.name for x in self._graph.variables if x.weight in weights]}
        kind = type(value)
        if hasattr(value, "SerializeToString"):
            data = base64.b64encode(value.SerializeToString()).decode()
            return {"class": value.DESCRIPTOR.full_name, "protobuf": data}
        if dataclasses.is_dataclass(kind) and kind.__module__ in _SOURCE_MODULES.values():
            names = (field.name for field in dataclasses.fields(kind))
            fields = {name: self.source(getattr(value, name), owner) for name in names}
            return {"class": f"{_format_of(value)}.{kind.__name__}", "fields": fields}
        raise UnsupportedError(f"a source that is a {kind.__name__} cannot be saved.")


class ProvenanceReader:
    def __init__(self, graph: Graph, formats: list[str]) -> None:
        self._graph = graph
        for format in formats:
            _module(_OP_MODULES, format)

    def op(self, record: dict[str, Any]) -> tuple[DynamicCustomOp, object]:
        """An op and its source."""
        return self._with_sources(op_from_record(_shallow(record)), record)

    def _with_sources(
        self, op: DynamicCustomOp, record: dict[str, Any]
    ) -> tuple[DynamicCustomOp, object]:
        for name, sources in record.get("within", {}).items():
            op = op.replace(**{name: self._restored(op.properties_for_function()[name], sources)})
        return op, self.source(record.get("source"), op)

    def _restored(self, value: Any, sources: Any) -> Any:
        """A property, or an item of one, with the sources inside it put back."""
        if isinstance(value, tuple):
            return tuple(
                self._restored(item, sources[str(i)]) if str(i) in sources else item
                for i, item in enumerate(value)
            )
        if not isinstance(value, Subgraph):
            return self._with_sources(value, sources)[0]
        steps = []
        for step, record in zip(value.steps, sources, strict=True):
            op, source = self._with_sources(step.op, record)
            steps.append(dataclasses.replace(step, op=op, source=source))
        return dataclasses.replace(value, steps=tuple(steps))

    def source(self, data: Any, owner: DynamicCustomOp | None = None) -> Any:
        match data:
            case list():
                return [self.source(item, owner) for item in data]
            case {"variable": name}:
                return self._graph[name] if name in self._graph else None  # noqa: SIM401
            case {"trainable": names}:
                weights = (self._graph[name].weight for name in names if name in self._graph)
                return Declared(frozenset(filter(None, weights)))
            case {"op": record}:
                return owner if record is None else self.op(record)[0]
            case {"tuple": items}:
                return tuple(self.source(items, owner))
            case {"set": items}:
                return frozenset(self.source(items, owner))
            case {"dict": entries}:
                # A variable that is gone leaves a gap in a list, and no entry in a dictionary.
                return {k: v for k, v in self.source(entries, owner) if v is not None}
            case {"class": name, "protobuf": text}:
                return _message(_source_class(name), base64.b64decode(text, validate=True))
            case {"class": name, "fields": fields} if dataclasses.is_dataclass(_source_class(name)):
                fields = {key: self.source(value, owner) for key, value in fields.items()}
                return _source_class(name)(**fields)
            case dict():
                raise ValueError(f"the keys {list(data)} describe no source")
        return data


def _shallow(record: dict[str, Any]) -> dict[str, Any]:
    """An op's record, if its subgraphs are within the limits. No other is written or read."""
    pending: list[tuple[Any, int, int, bool]] = [(record["properties"], 0, 0, _is_loop(record))]
    while pending:
        data, depth, loops, is_loop = pending.pop()
        if isinstance(data, dict):
            if "steps" in data and "input_count" in data:
                require_shallow(depth := depth + 1, loops := loops + is_loop)
            is_loop = _is_loop(data) if "op_name" in data else is_loop
            data = list(data.values())
        if isinstance(data, list):
            pending += [(x, depth, loops, is_loop) for x in data if isinstance(x, dict | list)]
    return record


def _is_loop(record: dict[str, Any]) -> bool:
    """Of the ops that hold subgraphs."""
    return record["op_name"] not in ("if", "onnx_function")


def _format_of(value: object) -> str:
    return type(value).__module__.removeprefix("samediff.formats.").partition(".")[0]


def _module(modules: dict[str, str], format: str) -> ModuleType:
    if format not in modules:
        raise FileError(f"it needs the format {format!r:.40}. Upgrade samediff.")
    return importlib.import_module(modules[format])


def _source_class(name: str) -> Any:
    format, _, class_name = name.partition(".")
    return getattr(_module(_SOURCE_MODULES, format), class_name)


def _message(kind: Any, data: bytes) -> Any:
    from google.protobuf.message import DecodeError

    try:
        return kind.FromString(data)
    except DecodeError as error:
        raise ValueError(error) from None
