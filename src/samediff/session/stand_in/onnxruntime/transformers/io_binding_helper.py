"""The one tool that Optimum cannot start without.

This folder has no `__init__.py`, so that the real package's takes its place if that is installed.
"""

import importlib
from typing import Any

import numpy as np
from onnx import TensorProto

from samediff.formats.onnx.datatypes import dtype_from_onnx
from samediff.session import InferenceSession


class TypeHelper:
    """Converts among NumPy's types, PyTorch's, and texts such as "tensor(float)"."""

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        name = ort_type.removeprefix("tensor(").removesuffix(")")
        return int(TensorProto.DataType.Value(name.upper()))

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        return dtype_from_onnx(TypeHelper.ort_type_to_onnx_type(ort_type)).type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return TypeHelper.numpy_type_to_torch_type(TypeHelper.ort_type_to_numpy_type(ort_type))

    @staticmethod
    def numpy_type_to_torch_type(numpy_type: Any) -> Any:
        name = np.dtype(numpy_type).name
        if (dtype := getattr(importlib.import_module("torch"), name, None)) is None:
            raise ValueError(f"PyTorch has no type {name}.")
        return dtype

    @staticmethod
    def torch_type_to_numpy_type(torch_type: Any) -> Any:
        return np.dtype(str(torch_type).removeprefix("torch.")).type

    @staticmethod
    def get_io_numpy_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        described = (*ort_session.get_inputs(), *ort_session.get_outputs())
        return {x.name: TypeHelper.ort_type_to_numpy_type(x.type) for x in described}
