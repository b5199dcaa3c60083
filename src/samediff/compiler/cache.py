"""Whole programs in the disk cache, so that a graph that was compiled before needs no pass."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import io
import pickle
import sys
from collections.abc import Sequence
from types import FunctionType
from typing import Any, Generic, TypeVar, cast

from samediff.compiler import pickling
from samediff.compiler.ir.buffers import RUN_NUMBER, THREADS
from samediff.compiler.ir.printing import is_dumping
from samediff.compiler.llvm import disk_cache
from samediff.compiler.source import is_source_as_imported, source_digest
from samediff.core.sizes import Atom
from samediff.core.types import TensorType, ValueType
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.editing import weight_type
from samediff.graph.subgraph import Subgraph
from samediff.graph.task import Task
from samediff.graph.variable import Weight

# Those whose code the key accounts for. What a user's op does may change under the same name.
_KNOWN_PACKAGES = ("samediff", "numpy", "ml_dtypes", "builtins")
# Each is spelled out once.
_NUMBERED = (type, Atom, DynamicCustomOp)


Program = TypeVar("Program")


class ProgramEntry(Generic[Program]):
    """The place in the cache of one task, for inputs of these types."""

    def __init__(self, task: Task, kinds: Sequence[ValueType], machine: object) -> None:
        weights = {x: cast(Weight, x.weight) for x in task.stored}
        # What a program refers to but does not own.
        self._outside: list[object] = [THREADS, RUN_NUMBER, *weights.values()]
        self._key: str | None = None
        # All that lowering can see. Of a weight that is its type, with a small constant's elements.
        identity = (
            Subgraph.between([*task.inputs, *weights], [*task.results, *task.new_values]),
            [(x.name, kind) for x, kind in zip(task.inputs, kinds)],
            [(x.name, w, weight_type(w, x.variable_type)) for x, w in weights.items()],
            (len(task.outputs), [len(group) for group in task.updates], task.recompute),
            (machine, task.training),
            # Its schemas define some ops, and it is loaded wherever a graph has one of those.
            getattr(sys.modules.get("onnx"), "__version__", None),
        )
        with contextlib.suppress(pickle.PicklingError, RecursionError, OSError):
            if (compiler := source_digest()) is not None and is_source_as_imported():
                outline = _Outliner.bytes_of(identity, self._outside)
                self._key = hashlib.sha256(compiler + outline).hexdigest()

    def read(self) -> Program | None:
        if self._key is None or is_dumping() or (content := disk_cache.read(self._key)) is None:
            return None
        return cast(Program, pickling.loaded(content, self._outside))

    def write(self, program: Program) -> None:
        if self._key is not None and is_source_as_imported():
            with contextlib.suppress(pickle.PicklingError, RecursionError):
                disk_cache.write(self._key, pickling.dumped(program, self._outside))


class _Outliner(pickling.Pickler):
    """Its output is only hashed. It leaves out what varies between processes with one graph.

    That is what objects have cached, and which equal values are the same object.
    """

    def __init__(self, file: io.BytesIO, outside: list[object]) -> None:
        super().__init__(file, outside)
        self.fast = True  # without pickle's own memo, which goes by identity
        self._met: dict[object, int] = {}

    def persistent_id(self, x: object) -> int | None:
        if (number := super().persistent_id(x)) is not None or not isinstance(x, _NUMBERED):
            return number
        count = len(self._met)
        number = self._met.setdefault(x, count)
        return None if number == count else -1 - number

    def _number_of_seed(self, seed: int) -> int:
        """Each process draws others, so only which of them are equal counts."""
        if seed not in self._outside:
            self._outside.append(seed)
        return super()._number_of_seed(seed)

    def reducer_override(self, x: Any) -> Any:
        """The bulk goes as text, since each object that is pickled costs a call of Python."""
        if isinstance(x, TensorType) and not x.symbols:
            return TensorType, (x.fingerprint(),)
        if isinstance(x, Subgraph):
            ops: dict[DynamicCustomOp, int] = {}
            steps = [
                (ops.setdefault(step.op, len(ops)), step.inputs, step.output_count, step.name)
                for step in x.steps
            ]
            return Subgraph, (ascii((x.input_count, steps, x.outputs)), list(ops))
        if isinstance(x, (type, FunctionType)):
            if x.__module__.partition(".")[0] not in _KNOWN_PACKAGES:
                raise pickle.PicklingError(x.__qualname__)
        elif dataclasses.is_dataclass(x):
            return type(x), tuple(getattr(x, field.name) for field in dataclasses.fields(x))
        return NotImplemented
