"""Resizing and cropping photographs in the way of `tf.image`, which ND4J follows."""

from __future__ import annotations

from typing import Literal, TypeAlias

from samediff.core.checks import may_be_nonnegative, shape_text
from samediff.core.dtypes import FLOAT32, FLOAT64, INT64, DataType, is_float
from samediff.core.errors import ShapeError
from samediff.graph.contract.arguments import b_arg, i_arg
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import SDVariable
from samediff.ops.image.resizing import Resize
from samediff.ops.math.randomness import RandomUniform, Seeded
from samediff.ops.primitives.arithmetic import Round, maximum
from samediff.ops.primitives.shapes import shape_of
from samediff.ops.primitives.slicing import Slice
from samediff.ops.shape_checks import require_shape

ImageResizeMethod: TypeAlias = Literal[
    "bilinear", "nearest", "bicubic", "area", "gaussian", "lanczos3", "lanczos5", "mitchell"
]


@op_dataclass
class ImageResize(CompositeOp):
    """Resizes [..., H, W, C] to `size` or, with `preserve_aspect_ratio`, to fit inside that.

    Pixel centres lie at half-integers. Unless the method is "nearest", integers become float32.
    """

    op_name = "image_resize"
    same_type_inputs = (0,)

    method: ImageResizeMethod = i_arg(0, default="bilinear")
    preserve_aspect_ratio: bool = b_arg(0, default=False)
    antialias: bool = b_arg(1, default=False)

    def calculate_output_data_types(self, x: DataType, *_: DataType) -> list[DataType]:
        return [x if is_float(x) or self.method == "nearest" else FLOAT32]

    def decompose(self, x: SDVariable, size: SDVariable) -> SDVariable:
        self.require_axis(-3, x.dims)
        require_shape("the size", size, 2, layout="height and width")
        if self.preserve_aspect_ratio:
            self.require_integer(size.dtype)
            old = shape_of(x)[-3:-1].cast_to(FLOAT64)
            size = maximum(Round()(old * (size.cast_to(FLOAT64) / old).min()), 1).cast_to(INT64)
        if self.method == "nearest":
            return Resize((-3, -2), "nearest", "tf_half_pixel_for_nn", "floor")(x, size)
        resize = Resize((-3, -2), cubic_a=-0.5, antialias=self.antialias, exclude_outside=True)
        resize = resize.replace(method=self.method.removeprefix("bi"))
        (dtype,) = self.calculate_output_data_types(x.dtype, size.dtype)
        return resize(x.cast_to(dtype), size)


class RandomCrop(Seeded):
    """A block of the given shape, from a uniformly random place."""

    op_name = "random_crop"
    same_type_inputs = (0,)

    def decompose(self, x: SDVariable, shape: SDVariable) -> SDVariable:
        require_shape("the shape", shape, x.ndim, layout="a size for each axis")
        sizes = shape.tensor_type.as_sizes()
        if not all(may_be_nonnegative(old - new) for old, new in zip(x.dims, sizes)):
            raise ShapeError(f"a crop of {shape_text(sizes)} does not fit in {shape_text(x.dims)}.")
        places = (shape_of(x) - shape.cast_to(INT64) + 1).cast_to(FLOAT64)
        starts = (RandomUniform(self.seed, FLOAT64)(shape_of(places)) * places).cast_to(INT64)
        return Slice((1,) * x.ndim)(x, starts, shape.cast_to(INT64))
