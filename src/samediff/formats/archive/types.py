"""The types of placeholders as JSON. Sizes that were one symbol are one symbol again."""

from __future__ import annotations

from typing import Any

from samediff.core.dtypes import as_dtype, dtype_name
from samediff.core.sizes import Size, SizeExpr, as_symbol, fresh_size
from samediff.core.text import printable
from samediff.core.types import ListType, MapType, OptionalType, TensorType, ValueType
from samediff.graph.graph import Graph


class TypeWriter:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._numbers: dict[SizeExpr, int] = {}

    def record(self, kind: ValueType) -> dict[str, Any]:
        if isinstance(kind, OptionalType):
            return {"optional": kind.element and self.record(kind.element)}
        if isinstance(kind, MapType):
            keys, values = dtype_name(kind.key_dtype), dtype_name(kind.dtype)
            return {"keys": keys, "dtype": values, "is_list": kind.is_list}
        shape = kind.shape if isinstance(kind, TensorType) else kind.element_shape
        record = {"dtype": dtype_name(kind.dtype), "shape": shape and list(map(self._size, shape))}
        return record if isinstance(kind, TensorType) else record | {"list_depth": kind.depth}

    def _size(self, size: Size | None) -> Any:
        """A name that the graph knows the size by, or else a number for it within the file."""
        if not isinstance(size, SizeExpr):
            return size
        name = symbol.name if (symbol := as_symbol(size)) else "?"
        if name != "?" and self._graph.declared_shape([name]) == (size,):
            return name
        return {"symbol": self._numbers.setdefault(size, len(self._numbers)), "name": name}


class TypeReader:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._symbols: dict[int, SizeExpr] = {}

    def type(self, record: dict[str, Any]) -> ValueType:
        if "optional" in record:
            return OptionalType(record["optional"] and self._present(record["optional"]))
        if "keys" in record:
            keys, values = (as_dtype(str(record[part])) for part in ("keys", "dtype"))
            return MapType(keys, values, bool(record["is_list"]))
        return self._present(record)

    def _present(self, record: dict[str, Any]) -> TensorType | ListType:
        dtype, sizes = as_dtype(str(record["dtype"])), record["shape"]
        if "list_depth" in record:
            shape = None if sizes is None else tuple(size and self._size(size) for size in sizes)
            return ListType(dtype, shape, depth=int(record["list_depth"]))
        return TensorType(dtype, None if sizes is None else tuple(map(self._size, sizes)))

    def _size(self, record: Any) -> Size:
        if isinstance(record, dict):
            return self._symbols.setdefault(record["symbol"], fresh_size(printable(record["name"])))
        (size,) = self._graph.declared_shape([record]) or ()
        return size
