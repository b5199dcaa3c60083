"""The eigenvalues and eigenvectors of symmetric matrices."""

from __future__ import annotations

import numpy as np

from samediff.core.dtypes import Array, DataType
from samediff.core.sizes import Shape
from samediff.graph.contract.op import Gradients
from samediff.graph.variable import Node, SDVariable
from samediff.ops.linalg.linear_systems import MatrixRoutine, finite
from samediff.ops.linalg.matrices import MatrixDiag, transposed, tril
from samediff.ops.primitives.logic import where
from samediff.ops.shape_checks import side_of_squares


class SymmetricEigen(MatrixRoutine):
    """Ascending e and orthonormal v for which x is (v * e) @ v.T. It reads the lower triangle."""

    op_name = "eigh"

    def calculate_output_data_types(self, x: DataType) -> list[DataType]:
        return [self.require_float(x)] * 2

    def calculate_output_shape(self, x: Shape) -> list[Shape]:
        side = side_of_squares(x)
        return [(*x[:-2], side), (*x[:-2], side, side)]

    def compute(self, x: Array) -> list[Array]:
        return list(np.linalg.eigh(finite(np.tril(x))))

    def do_diff(self, node: Node, for_e: SDVariable, for_v: SDVariable) -> Gradients:
        e, v = node.outputs
        gaps = e.expand_dims(-2) - e.expand_dims(-1)
        turns = where(gaps.eq(0), 0, transposed(v) @ for_v / where(gaps.eq(0), 1, gaps))
        whole = v @ (MatrixDiag()(for_e) + turns) @ transposed(v)
        return [tril(whole) + tril(transposed(whole), -1)]
