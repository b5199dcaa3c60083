"""Writes small files in ND4J's formats, with the flatbuffers library and not the product."""

import json
import struct

import flatbuffers
import numpy as np

VARIABLE, CONSTANT, ARRAY, PLACEHOLDER = range(4)
CUSTOM, LOGIC = 21, 119
CODES = {
    "bool": 1,
    "float16": 3,
    "float32": 5,
    "float64": 6,
    "int8": 7,
    "int16": 8,
    "int32": 9,
    "int64": 10,
    "uint8": 11,
    "uint16": 12,
    "uint32": 13,
    "uint64": 14,
    "bfloat16": 17,
}


def shape_info(shape, order="c", flags=0):
    return [len(shape), *shape, *[1] * len(shape), flags, 1, ord(order)]


def big_endian(array, order="c"):
    return np.ravel(array, order.upper()).view(f"u{array.itemsize}").byteswap().tobytes()


def array_file(array, name, order="c", old=False):
    """What `Nd4j.write` gives, where `name` is Java's for the data type."""

    def text(string):
        return struct.pack(">H", len(string)) + string.encode()

    def buffer(values, name, order):
        mode, count = ("JAVACPP", ">i") if old else ("MIXED_DATA_TYPES", ">q")
        return text(mode) + struct.pack(count, values.size) + text(name) + big_endian(values, order)

    info = np.array(shape_info(array.shape, order), np.int32 if old else np.int64)
    return buffer(info, "INT" if old else "LONG", "c") + buffer(array, name, order)


def write_value(builder, value):
    """A dictionary of slots is a table, and a NumPy scalar is a field that is stored in place."""
    if isinstance(value, str):
        return builder.CreateString(value)
    if isinstance(value, np.ndarray):
        return builder.CreateNumpyVector(value)
    if isinstance(value, list):
        offsets = [write_value(builder, item) for item in value]
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()
    inline = {slot: field for slot, field in value.items() if isinstance(field, np.integer)}
    offsets = {
        k: write_value(builder, v) for k, v in value.items() if v is not None and k not in inline
    }
    builder.StartObject(max(value, default=0) + 1)
    for slot, offset in offsets.items():
        builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
    for slot, field in inline.items():
        getattr(builder, f"PrependInt{8 * field.itemsize}Slot")(slot, int(field), 0)
    return builder.EndObject()


def _array(array):
    data = np.frombuffer(big_endian(array), np.uint8)
    code = np.int8(CODES[array.dtype.name])
    return {0: np.array(shape_info(array.shape), np.int64), 1: data, 2: code, 3: np.int8(1)}


class GraphFile:
    def __init__(self):
        self.variables, self.nodes = {}, []
        self.losses, self.config, self.state = [], None, {}

    def _pair(self, name):
        return {0: np.int32(list(self.variables).index(name) + 1)}

    def placeholder(self, name, shape, dtype="float32"):
        self.variables[name] = {
            2: np.int8(CODES[dtype]),
            3: np.array(shape, np.int64),
            6: np.int8(PLACEHOLDER),
        }

    def stored(self, name, array, kind=CONSTANT):
        self.variables[name] = {4: _array(np.asarray(array)), 6: np.int8(kind)}

    def node(
        self, op, inputs, outputs, i=(), t=(), b=(), axes=(), scalar=None, dtype=None, **named
    ):
        """`op` is a custom op's name, or a family and a number. `named` are the properties."""
        name, (family, number) = (op, (CUSTOM, 0)) if isinstance(op, str) else ("legacy", op)
        outputs = outputs.split()
        for output in outputs:
            self.variables[output] = {2: np.int8(CODES.get(dtype, 0)), 6: np.int8(ARRAY)}
        properties = [
            {0: key, 6: [value]} if isinstance(value, str) else {0: key, 5: np.array([value], "u1")}
            for key, value in named.items()
        ]
        fields = {1: outputs[0], 2: np.int8(family), 3: np.int64(number), 4: properties}
        fields |= {8: np.array(t, np.float64), 9: np.array(i, np.int64), 10: np.array(b, np.uint8)}
        fields |= {11: np.array(axes, np.int32), 15: outputs, 16: name}
        fields[18] = None if scalar is None else _array(np.array(scalar, np.float32))
        self.nodes.append((fields, inputs.split()))

    def save(self, path):
        root = {
            1: [{0: self._pair(name), 1: name, **rest} for name, rest in self.variables.items()],
            2: [{6: list(map(self._pair, inputs)), **fields} for fields, inputs in self.nodes],
            6: self.losses,
            7: self.config and json.dumps(self.config),
            8: [
                {0: name, 1: list(arrays), 2: list(map(_array, arrays.values()))}
                for name, arrays in self.state.items()
            ],
        }
        builder = flatbuffers.Builder()
        builder.Finish(write_value(builder, root))
        path.write_bytes(builder.Output())
        return path
