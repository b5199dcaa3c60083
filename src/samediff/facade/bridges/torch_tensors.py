"""Arrays and weights that share their memory with PyTorch's tensors."""

from __future__ import annotations

import itertools
from typing import Any

import ml_dtypes
import numpy as np
import torch

from samediff.core.dtypes import Array, DataType
from samediff.core.errors import DataTypeError, FeedError
from samediff.graph.variable import Weight

_versions = itertools.count(2**62)


def array_of(tensor: Any) -> Array:
    if not tensor.is_cpu:
        raise FeedError(
            f"a tensor is on {tensor.device}, but the model runs on the CPU. Use cpu()."
        )
    if tensor.dtype == torch.bfloat16:  # which NumPy lacks
        return np.asarray(tensor.detach().view(torch.int16).numpy().view(ml_dtypes.bfloat16))
    return np.asarray(tensor.numpy(force=True))


def tensor_of(array: Array) -> Any:
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    try:
        return torch.from_numpy(array)
    except TypeError:
        raise DataTypeError(f"PyTorch takes no array of {array.dtype}. Cast it first.") from None


class LentWeight(Weight):
    """A weight whose value is a tensor's, whatever is done to either.

    PyTorch counts no change that is made through `tensor.data`. So the version is new each time it
    is asked for, and no run uses a packed form from an earlier one.
    """

    tensor: Any
    _view: Array
    _dtype: DataType

    @classmethod
    def tensor_for(cls, weight: Weight, tensor: Any) -> Any:
        """The tensor that `weight` is lent to: `tensor`, which takes its value, if it has none."""
        if not isinstance(weight, cls):
            tensor_of(np.empty(0, weight.array.dtype))  # a refusal must leave the weight whole
            array = vars(weight).pop("array")
            weight.__class__ = cls  # programs and trainers know a weight by its identity
            assert isinstance(weight, cls)
            weight.tensor, weight.array = tensor, array
        return weight.tensor

    @property
    def array(self) -> Array:
        # Within a transform of `torch.func` no new view can be had, so the last one is kept.
        if self.tensor.data_ptr() != self._view.ctypes.data:
            self._view = array_of(self.tensor)
        return self._view.astype(self._dtype, copy=False)

    @array.setter
    def array(self, array: Array) -> None:
        self._view, self._dtype = np.require(array, requirements=["C", "A", "W"]), array.dtype
        if self.tensor.shape != array.shape:
            self.tensor.grad = None
        self.tensor.data = tensor_of(self._view)

    @property
    def version(self) -> int:
        return next(_versions)

    @version.setter
    def version(self, _: int) -> None:
        pass
