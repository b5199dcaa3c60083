"""Ops as a user writes them, with public names only."""

from dataclasses import dataclass

import numpy as np

from samediff import CompositeOp, DynamicCustomOp, Input, Onnx, TensorFlow, i_arg, t_arg


@dataclass(frozen=True)
class Snake(CompositeOp):
    """x + sin(a x) ** 2 / a."""

    op_name = "users_snake"
    onnx_name = "com.example.Snake"
    tensorflow_names = ("Snake", "SnakeV2")
    mappings_for_function = (
        Onnx(frequency="alpha"),
        TensorFlow("Snake", frequency=lambda attrs: 1 / attrs.period),
        TensorFlow("SnakeV2", frequency=Input(1)),
    )

    frequency: float = t_arg(0, default=1.0)

    def decompose(self, x):
        return x + x.graph.math.sin(x * self.frequency) ** 2 / self.frequency


@dataclass(frozen=True)
class Roll(DynamicCustomOp):
    """Moves elements along the last axis, and wraps around."""

    op_name = "users_roll"
    onnx_name = "com.example.Roll"

    shift: int = i_arg(0)

    def reference(self, x):
        return [np.roll(x, self.shift, -1)]

    def do_diff(self, node, grad):
        return [Roll(-self.shift)(grad)]


class Positives(DynamicCustomOp):
    """The positive elements, and how many they are."""

    op_name = "users_positives"

    def calculate_output_data_types(self, x):
        return [x, "int64"]

    def calculate_output_shape(self, x):
        return [(None,), ()]

    def reference(self, x):
        return [x[x > 0], np.sum(x > 0)]
