"""The ops, a file per family. Importing this package registers all of them.

The names in `__all__` are public. Every other op is reached through a namespace or `make_op`.
"""

import importlib
import pkgutil

from samediff.ops.im2col import Col2im, Im2col
from samediff.ops.lrn import LocalResponseNormalization
from samediff.ops.pooling import Pooling2DType
from samediff.ops.pooling2d import AvgPooling2D, LegacyPooling2D, MaxPooling2D, PNormPooling2D
from samediff.ops.shapes import SizeAt
from samediff.ops.upsampling import Upsampling3d

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = [
    "AvgPooling2D",
    "Col2im",
    "Im2col",
    "LegacyPooling2D",
    "LocalResponseNormalization",
    "MaxPooling2D",
    "PNormPooling2D",
    "Pooling2DType",
    "SizeAt",
    "Upsampling3d",
]
