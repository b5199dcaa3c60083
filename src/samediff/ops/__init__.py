"""The ops, a folder per family. Importing this package registers all of them.

The names in `__all__` are public. Every other op is reached through a namespace or `make_op`.
"""

import importlib
import pkgutil

from samediff.ops.nn.im2col import Col2im, Im2col
from samediff.ops.nn.lrn import LocalResponseNormalization
from samediff.ops.nn.pooling import Pooling2DType
from samediff.ops.nn.pooling2d import AvgPooling2D, LegacyPooling2D, MaxPooling2D, PNormPooling2D
from samediff.ops.nn.upsampling import Upsampling3d
from samediff.ops.primitives.shapes import SizeAt

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)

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
