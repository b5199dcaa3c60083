"""Gives a tree ensemble its tables and its kernel."""

from __future__ import annotations

from collections.abc import Sequence

from samediff.compiler.cpu.trees.emitter import TreesSpec
from samediff.compiler.cpu.trees.tables import Tables, tables_of
from samediff.compiler.ir.buffers import Buffer
from samediff.compiler.ir.ops import RowMajor, Standalone
from samediff.compiler.ir.specs import KernelSpec, Operands
from samediff.core.dtypes import FLOAT64
from samediff.core.types import TensorType, ValueType
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import SDVariable
from samediff.ops.ml.trees import Combine, TreeEnsemble
from samediff.transforms.rewriting import rewrite


@op_dataclass
class WalkTrees(Standalone):
    """A `TreeEnsemble`'s totals, from the rows and then its `Tables`. A row takes up to `steps`."""

    target_count: int
    combine: Combine
    steps: int

    def infer(self, x: TensorType, *tables: TensorType) -> Sequence[ValueType]:
        return [TensorType(FLOAT64, (x.dims[0], self.target_count))]

    def spec(
        self, operands: Operands, result: Buffer, x: SDVariable, *tables: SDVariable
    ) -> KernelSpec:
        buffers = Tables(*map(operands.row_major, tables))
        return TreesSpec(self.combine, self.steps, operands.row_major(x), buffers, result)


@rewrite(TreeEnsemble)
def lower_trees(op: TreeEnsemble, x: SDVariable) -> SDVariable:
    x.graph.infer_node(op, [x], None)  # so that a run checks that the rows have every feature
    tables, compared = tables_of(op, x.dtype)
    walk = WalkTrees(op.target_count, op.combine, int(op.depths.sum()))
    return walk(RowMajor()(x.cast_to(compared)), *map(x.graph.literal, tables)).cast_to(x.dtype)
