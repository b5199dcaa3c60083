"""Random changes to bytes, to trees such as JSON, and to protocol buffers.

Most values come from the same field of another seed, so that a changed file still looks like one.
"""

import copy
from collections import defaultdict

import numpy as np
from google.protobuf.descriptor import FieldDescriptor

SMALL = [-3, -2, -1, -1, 0, 0, 0, 1, 1, 2, 2, 3, 4, 5, 7, 9, 16, 65, 129, 1000]
LARGE = [2**15, 10**6, 2**31 - 1, -(2**31), 2**32, 2**40, 2**62, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -0.0, -1.0, 0.5, 3.0, 1e-30, 1e9, 1e30, np.inf, -np.inf, np.nan]
TEXTS = ["", ":", "^", "a:b:c", "x:-1", "x:" + "9" * 5000, "../x", "\0", "\x1b[2J", "é²", "%s{0}"]
STRANGERS = [None, True, -1, 2.5, 10**30, "x", [], [[]], [None], {}, {"x": 1}]


def integer(random):
    return random.choice(SMALL if random.random() < 0.8 else LARGE)


def changed_bytes(data, random):
    data = bytearray(data)
    at, width = random.randrange(len(data) + 1), random.choice([1, 2, 4, 8])
    match random.randrange(8):
        case 0:
            del data[at:]
        case 1:
            del data[at : at + width]
        case 2:
            data[at:at] = data[random.randrange(len(data) + 1) :][: width**2]
        case 3 | 4:
            data[at : at + 1] = bytes(byte ^ 1 << random.randrange(8) for byte in data[at : at + 1])
        case _:
            at -= at % width * random.randrange(2)
            order = random.choice(["little", "little", "big"])
            data[at : at + width] = (integer(random) % 256**width).to_bytes(width, order)
    return bytes(data)


def change_list(items, random, fresh):
    """Drop, repeat, move or add an item of a list or of a repeated field."""
    action, at = random.randrange(5) if items else 4, random.randrange(len(items) or 1)
    if action == 0:
        del items[:]
    elif action == 1:
        del items[at]
    elif action == 2:
        items.append(copy.deepcopy(items[at]))
    elif action == 3:
        items.append(copy.deepcopy(items.pop(at)))
    else:
        items.insert(at, copy.deepcopy(fresh()))


def changed_scalar(value, random):
    match value:
        case bool():
            return not value
        case int():
            return integer(random)
        case float():
            return random.choice(FLOATS)
        case str():
            return random.choice(TEXTS)
    return changed_bytes(value, random)


class Mutator:
    """Changes one place of a document. `places` yields (label, holder, key) for each."""

    def __init__(self, seeds):
        self.known = defaultdict(list)
        for seed in seeds:
            for label, holder, key in self.places(seed):
                self.known[label].append(self.get(holder, key))

    def changed(self, document, random):
        document = copy.deepcopy(document)
        for _ in range(random.choice([1, 1, 1, 2, 2, 4])):
            by_label = defaultdict(list)
            for label, *place in self.places(document):
                by_label[label].append(place)
            if by_label:  # a rare field is as likely as a common one
                label = random.choice(list(by_label))
                near = [self.get(*place) for place in by_label[label]]
                others = random.choice([near, self.known[label] or near])
                self.change(*random.choice(by_label[label]), random.choice(others), random)
        return document


class TreeMutator(Mutator):
    """For dictionaries and lists. With `is_typed`, no value is replaced by one of another type."""

    def __init__(self, seeds, is_typed):
        self.is_typed = is_typed
        super().__init__(seeds)

    def places(self, tree, label=()):
        if isinstance(tree, dict | list):
            for key in tree if isinstance(tree, dict) else range(len(tree)):
                inner = (*label, key if isinstance(tree, dict) else "item")[-4:]
                yield inner, tree, key
                yield from self.places(tree[key], inner)

    def get(self, holder, key):
        return holder[key]

    def change(self, holder, key, other, random):
        value, luck = holder[key], random.random()
        if luck < 0.05:
            del holder[key]
        elif luck < 0.15 and not self.is_typed:
            holder[key] = copy.deepcopy(random.choice(STRANGERS))
        elif luck < 0.5 or value is None or isinstance(value, dict):
            holder[key] = copy.deepcopy(other)
        elif isinstance(value, list):
            spare = [*value, *(other if isinstance(other, list) else [])]
            if spare:
                change_list(value, random, lambda: random.choice(spare))
        elif isinstance(value, np.ndarray | np.integer):
            numbers = np.ravel(value).tolist()
            if np.ndim(value) and (not numbers or luck < 0.7):
                change_list(numbers, random, lambda: integer(random))
            else:
                at = random.randrange(len(numbers))
                numbers[at] = changed_scalar(numbers[at], random)
            array = np.array(numbers).astype(value.dtype)
            holder[key] = array if np.ndim(value) else array[0]
        else:
            holder[key] = changed_scalar(value, random)


class MessageMutator(Mutator):
    """For protocol buffers, but for the fields that are `ignored`."""

    def __init__(self, seeds, ignored=()):
        self.ignored = ignored
        super().__init__(seeds)

    def places(self, message):
        for field, value in message.ListFields():
            if field.name in self.ignored:
                continue
            yield field.full_name, message, field
            if is_map(field):
                inner = [value[key] for key in sorted(value)]
            else:
                inner = value if field.is_repeated else [value]
            for item in inner if field.message_type else ():
                if hasattr(item, "ListFields"):
                    yield from self.places(item)

    def get(self, message, field):
        return getattr(message, field.name)

    def change(self, message, field, other, random):
        value, luck = self.get(message, field), random.random()
        if luck < 0.1:
            message.ClearField(field.name)
        elif is_map(field):
            key, source = random.choice(sorted({*value, *other})), random.choice(sorted(other))
            new = copy.deepcopy(other[source])
            value.pop(key, None)
            if luck > 0.4:
                value[key].CopyFrom(new) if hasattr(new, "CopyFrom") else value.update({key: new})
        elif field.is_repeated and (field.message_type or luck < 0.5):
            change_list(value, random, lambda: random.choice(other))
        elif field.message_type:
            value.CopyFrom(copy.deepcopy(other))
        elif field.is_repeated:
            at = random.randrange(len(value))
            value[at] = random.choice(other) if luck < 0.7 else fitted(value[at], field, random)
        else:
            setattr(message, field.name, other if luck < 0.5 else fitted(value, field, random))


def is_map(field):
    return field.message_type is not None and field.message_type.GetOptions().map_entry


def fitted(value, field, random):
    """Another value that the field can hold."""
    if field.enum_type:
        return random.choice(field.enum_type.values).number
    value = changed_scalar(value, random)
    match field.cpp_type:
        case FieldDescriptor.CPPTYPE_INT32:
            return min(max(value, -(2**31)), 2**31 - 1)
        case FieldDescriptor.CPPTYPE_UINT32 | FieldDescriptor.CPPTYPE_UINT64:
            return value % 2**32
    return value
