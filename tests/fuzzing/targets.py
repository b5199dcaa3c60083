"""For each reader: how to take a seed apart, change it, and write it with its checksums right."""

import contextlib
import io
import json
import math
import shutil
import struct
import zipfile

import flatbuffers
import numpy as np
import onnx
from formats.nd4j.writer import write_value
from formats.tensorflow.graphs import write_table
from fuzzing.mutations import MessageMutator, TreeMutator, changed_bytes
from google.protobuf import text_format

import samediff
from samediff.core.dtypes import STRING
from samediff.formats.nd4j.flatbuffer import Table
from samediff.formats.tensorflow import checkpoint, protos


def sometimes_damaged(data, random, chance=0.15):
    return changed_bytes(data, random) if random.random() < chance else data


class Target:
    """`write` puts a changed seed at `path`, for `load` to read."""

    load = staticmethod(samediff.load)

    def __init__(self, paths):
        self.seeds = list(map(self.read, paths))


class Onnx(Target):
    pattern = "*.onnx"

    def __init__(self, paths):
        super().__init__(paths)
        ignored = ("output", "value_info", "doc_string", "producer_name", "ir_version")
        self.mutators = [MessageMutator(self.seeds), *[MessageMutator(self.seeds, ignored)] * 3]

    def read(self, path):
        return onnx.load(path, load_external_data=False)

    def write(self, path, random):
        model = random.choice(self.mutators).changed(random.choice(self.seeds), random)
        path.write_bytes(sometimes_damaged(model.SerializeToString(deterministic=True), random))


class GraphDef(Target):
    pattern = "graph.pb"

    def __init__(self, paths):
        super().__init__(paths)
        self.mutator = MessageMutator(self.seeds, ["experimental_debug_info", "device"])

    def read(self, path):
        return protos.GraphDef.FromString(path.read_bytes())

    def write(self, path, random):
        graph = self.mutator.changed(random.choice(self.seeds), random)
        is_text = random.random() < 0.03
        data = (
            text_format.MessageToString(graph).encode()
            if is_text
            else graph.SerializeToString(deterministic=True)
        )
        path.write_bytes(sometimes_damaged(data, random))


class Checkpoint(Target):
    """A SavedModel: its graph, the entries of its index, the index's blocks, or a shard."""

    pattern = "variables.index"

    def __init__(self, paths):
        super().__init__(paths)
        self.graphs = MessageMutator(model for _, model, _ in self.seeds)
        self.entries = MessageMutator(x for *_, entries in self.seeds for x in entries.values())

    def read(self, path):
        model = protos.SavedModel.FromString((path.parents[1] / "saved_model.pb").read_bytes())
        entries = {
            key: (protos.BundleEntry if key else protos.BundleHeader).FromString(value)
            for key, value in checkpoint._table(path.read_bytes())
        }
        return path.parent, model, entries

    def write(self, path, random):
        variables, model, entries = random.choice(self.seeds)
        shutil.rmtree(path, ignore_errors=True)
        shutil.copytree(variables, path / "variables", copy_function=shutil.copyfile)
        part, entries = random.choice(["graph", "entry", "entry", "block", "shard"]), dict(entries)
        key = random.choice(list(entries))
        if part == "graph":
            model = self.graphs.changed(model, random)
        elif part == "entry":
            entries[key] = self.entries.changed(entries[key], random)
        elif part == "shard" and key:
            entries[key] = self.moved(entries[key], next(path.glob("*/*.data-*")), random)
        (path / "saved_model.pb").write_bytes(model.SerializeToString(deterministic=True))
        records = {
            key.encode(errors="surrogateescape"): entry.SerializeToString(deterministic=True)
            for key, entry in entries.items()
        }
        chance = (part == "block") / len(records)
        index = path / "variables/variables.index"
        write_table(index, records, lambda block: sometimes_damaged(block, random, chance))
        index.write_bytes(sometimes_damaged(index.read_bytes(), random, 0.05))

    def moved(self, entry, shard, random):
        """The entry for a changed copy of its data, at the end of the shard."""
        old = shard.read_bytes()
        data = changed_bytes(old[entry.offset :][: entry.size], random)
        shard.write_bytes(old + data)
        is_string = protos.dtype_of(entry.dtype) == STRING
        summed, stream = data, io.BytesIO(data)
        with contextlib.suppress(samediff.SameDiffError):  # the lengths themselves may be spoilt
            count = math.prod(protos.full_shape(entry.shape)) * is_string
            lengths = (struct.pack("<I", n % 2**32) for n in protos.string_lengths(stream, count))
            summed = b"".join(lengths) + stream.read()
        changes = {"offset": len(old), "size": len(data), "crc32c": protos.checksum(summed)}
        return protos.BundleEntry(dtype=entry.dtype, shape=entry.shape, **changes)


# The slots of ND4J's tables. A letter is a number's layout, and a list a vector.
PAIR = {0: "i", 1: "i"}
ARRAY = {0: ["q"], 1: ["B"], 2: "b", 3: "b"}
PROPERTY = {0: str, 1: ["i"], 2: ["q"], 3: ["d"], 4: [ARRAY], 5: ["B"], 6: [str], 7: ["i"]}
VARIABLE = {0: PAIR, 1: str, 2: "b", 3: ["q"], 4: ARRAY, 6: "b", 7: [str]}
NODE = {1: str, 2: "b", 3: "q", 4: [PROPERTY], 6: [PAIR], 8: ["d"], 9: ["q"], 10: ["B"], 11: ["i"]}
NODE |= {15: [str], 16: str, 18: ARRAY, 19: [str], 20: [str], 22: ["b"]}
GRAPH = {1: [VARIABLE], 2: [NODE], 6: [str], 7: str, 8: [{0: str, 1: [str], 2: [ARRAY]}]}


def tree_of(table, slots):
    def field(slot, kind):
        match kind:
            case dict():
                return tree_of(table.table(slot), kind)
            case [dict() as inner]:
                return [tree_of(item, inner) for item in table.tables(slot)]
            case [str() as layout]:
                return np.array(table.numbers(slot, layout), layout)
            case str():
                return np.dtype(kind).type(table.number(slot, kind))
        return table.text(slot) if kind is str else table.texts(slot)

    return {slot: field(slot, kind) for slot, kind in slots.items() if table.has(slot)}


class FlatGraph(Target):
    pattern = "*.fb"

    def __init__(self, paths):
        super().__init__(paths)
        self.mutator = TreeMutator(self.seeds, is_typed=True)
        self.configs = TreeMutator([json.loads(x[7]) for x in self.seeds if x.get(7)], False)

    def read(self, path):
        return tree_of(Table.root(path.read_bytes()), GRAPH)

    def write(self, path, random):
        tree = random.choice(self.seeds)
        if tree.get(7) and random.random() < 0.3:
            tree = tree | {7: json.dumps(self.configs.changed(json.loads(tree[7]), random))}
        else:
            tree = self.mutator.changed(tree, random)
        builder = flatbuffers.Builder()
        builder.Finish(write_value(builder, tree))
        path.write_bytes(sometimes_damaged(builder.Output(), random))


class ArrayFile(Target):
    pattern = "*.bin"
    load = staticmethod(samediff.load_array)

    def read(self, path):
        return path.read_bytes()

    def write(self, path, random):
        data = random.choice(self.seeds)
        if random.random() < 0.3:  # the shape of one array, and the elements of another
            other = random.choice(self.seeds)
            data = data[: data.rfind(data[:6])] + other[other.rfind(other[:6]) :]
        for _ in range(random.choice([1, 1, 2, 4])):
            data = changed_bytes(data[:200], random) + data[200:]
        path.write_bytes(data)


class Archive(Target):
    pattern = "*.samediff"

    def __init__(self, paths):
        super().__init__(paths)
        self.mutator = TreeMutator((index for index, _ in self.seeds), is_typed=False)

    def read(self, path):
        with zipfile.ZipFile(path) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        return json.loads(members.pop("samediff.json")), members

    def write(self, path, random):
        index, members = random.choice(self.seeds)
        index = self.mutator.changed(index, random) if random.random() < 0.9 else index
        method = random.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
        with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
            for name, data in {"samediff.json": json.dumps(index).encode(), **members}.items():
                archive.writestr(
                    zipfile.ZipInfo(name), sometimes_damaged(data, random, 0.05), method
                )
        path.write_bytes(sometimes_damaged(buffer.getvalue(), random, 0.05))


TARGETS = {
    "onnx": Onnx,
    "graph_def": GraphDef,
    "checkpoint": Checkpoint,
    "fb": FlatGraph,
    "bin": ArrayFile,
    "samediff": Archive,
}
