"""Writes small GraphDefs and SavedModels, as TensorFlow would."""

import struct

import numpy as np
from tensorboard.compat.proto import attr_value_pb2, graph_pb2, meta_graph_pb2, node_def_pb2
from tensorboard.compat.proto.tensor_shape_pb2 import TensorShapeProto
from tensorboard.compat.proto.variable_pb2 import VariableDef
from tensorboard.compat.tensorflow_stub.dtypes import as_dtype
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c
from tensorboard.util.tensor_util import make_tensor_proto

import samediff

Attr = attr_value_pb2.AttrValue


def shape_proto(shape):
    if shape is None:
        return TensorShapeProto(unknown_rank=True)
    return TensorShapeProto(dim=[{"size": size} for size in shape])


def attribute(value):
    match value:
        case Attr():
            return value
        case bool() | int() | float():
            return Attr(**{{bool: "b", int: "i", float: "f"}[type(value)]: value})
        case str():
            return Attr(s=value.encode())
        case list():
            return Attr(list={"i": value})
    return Attr(type=as_dtype(np.dtype(value)).as_datatype_enum)


def node(name, op, *inputs, **attributes):
    attr = {key: attribute(value) for key, value in attributes.items()}
    return node_def_pb2.NodeDef(name=name, op=op, input=inputs, attr=attr)


def const(name, value, *controls):
    if isinstance(value, float | int | list):
        value = np.array(value)
        value = value.astype({"f": np.float32, "i": np.int32}.get(value.dtype.kind, value.dtype))
    return node(name, "Const", *controls, value=Attr(tensor=make_tensor_proto(value)))


def placeholder(name, shape=None, dtype=np.float32):
    return node(name, "Placeholder", dtype=dtype, shape=Attr(shape=shape_proto(shape)))


def call(name):
    return Attr(func={"name": name})


def function(name, parameters, nodes, results, effects=()):
    return {
        "signature": {
            "name": name,
            "input_arg": [{"name": parameter} for parameter in parameters.split()],
            "output_arg": [{"name": f"r{i}"} for i in range(len(results))],
        },
        "node_def": nodes,
        "ret": {f"r{i}": result for i, result in enumerate(results)},
        "control_ret": {effect: effect for effect in effects},
    }


def graph_def(nodes, functions=(), **library):
    return graph_pb2.GraphDef(
        node=nodes, library={"function": functions, **library}, versions={"producer": 1000}
    )


def load(folder, nodes, functions=(), **options):
    path = folder / "graph.pb"
    path.write_bytes(graph_def(nodes, functions).SerializeToString())
    return samediff.load(path, **options)


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number, data):
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def write_table(path, records, change=bytes):
    data = bytearray()

    def block(pairs):
        body = b"".join(b"\0" + _varint(len(k)) + _varint(len(v)) + k + v for k, v in pairs)
        body = change(body + struct.pack("<II", 0, 1))
        handle = _varint(len(data)) + _varint(len(body))
        data.extend(body + b"\0" + struct.pack("<I", masked_crc32c(body + b"\0")))
        return handle

    handles = [(key, block([(key, value)])) for key, value in sorted(records.items())]
    footer = (block([]) + block(handles)).ljust(40, b"\0")
    path.write_bytes(data + footer + struct.pack("<Q", 0xDB4775248B80FB57))


def write_saved_model(folder, nodes, variables, trainable, signatures, **version_2):
    """`variables` are float32 arrays by name, and each signature a pair of {key: tensor}.

    TensorFlow 2 adds a `library`, an `object_graph_def`, and the checkpoint's `saved_objects`.
    """
    records, shard = {b"": b"\x08\x01"}, b""
    saver = [const("save/file", "model"), const("save/slices", [""] * len(variables))]
    saver += [const("save/keys", [f"key/{name}" for name in variables])]
    saver += [node("save/read", "RestoreV2", "save/file", "save/keys", "save/slices")]
    saver += [node("save/all", "NoOp", *(f"^save/{name}" for name in variables))]
    for slot, (name, array) in enumerate(variables.items()):
        data = array.tobytes()
        records[f"key/{name}".encode()] = (
            b"\x08\x01"
            + _field(2, shape_proto(array.shape).SerializeToString())
            + b"\x20%b\x28%b\x35" % (_varint(len(shard)), _varint(len(data)))
            + struct.pack("<I", masked_crc32c(data))
        )
        shard += data
        saver += [node(name, "VarHandleOp")]
        saver += [node(f"save/{name}", "AssignVariableOp", name, f"save/read:{slot}")]
    if saved_objects := version_2.pop("saved_objects", None):
        data = saved_objects.SerializeToString()
        length = struct.pack("<I", len(data))
        checked = struct.pack("<I", masked_crc32c(length)) + data
        stored = _varint(len(data)) + checked
        records[b"_CHECKPOINTABLE_OBJECT_GRAPH"] = (
            b"\x08\x07\x20%b\x28%b\x35" % (_varint(len(shard)), _varint(len(stored)))
        ) + struct.pack("<I", masked_crc32c(length + checked))
        shard += stored
    library = version_2.pop("library", {})
    listed = [VariableDef(variable_name=f"{name}:0").SerializeToString() for name in trainable]
    meta = meta_graph_pb2.MetaGraphDef(
        **version_2,
        graph_def=graph_def(nodes + saver, **library),
        saver_def={"restore_op_name": "save/all"},
        collection_def={"trainable_variables": {"bytes_list": {"value": listed}}},
        signature_def={
            name: {
                side: {key: {"name": tensor} for key, tensor in tensors.items()}
                for side, tensors in zip(["inputs", "outputs"], signature)
            }
            for name, signature in signatures.items()
        },
    )
    (folder / "variables").mkdir(parents=True)
    (folder / "saved_model.pb").write_bytes(b"\x08\x01" + _field(2, meta.SerializeToString()))
    (folder / "variables/variables.data-00000-of-00001").write_bytes(shard)
    write_table(folder / "variables/variables.index", records)
    return folder
