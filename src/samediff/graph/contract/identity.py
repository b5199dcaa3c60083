"""How ND4J tells ops apart: families, hashes and descriptors."""

import enum
import functools
from typing import NamedTuple

_MASK = 2**64 - 1
_MULTIPLIER = 7664345821815920749


class OpType(enum.Enum):
    """A custom op is found by its name; a legacy one by its family and number."""

    CUSTOM = "custom"
    TRANSFORM = "transform"


class Descriptor(NamedTuple):
    """An op's record in the registry. Each count is the least that it needs; -1 means any."""

    hash: int | None
    num_inputs: int
    num_outputs: int
    num_i_args: int
    num_t_args: int
    allows_in_place: bool


def signed(value: int, bits: int) -> int:
    """The low `bits` of `value`, read as two's complement."""
    half = 1 << (bits - 1)
    return (value + half) % (2 * half) - half


@functools.cache
def name_hash(name: str) -> int:
    """The signed 64-bit hash under which ND4J's files record a custom op."""
    table, result = _table(), 0xBB40E64DA205B064
    for byte in name.encode():
        # ND4J hashes 16-bit characters, and the high byte of each is zero.
        for part in (byte, 0):
            result = (result * _MULTIPLIER & _MASK) ^ table[part]
    return signed(result, 64)


@functools.cache
def _table() -> list[int]:
    state, table = 0x544B2FBACAAF1684, []
    for _ in range(256):
        for _ in range(31):
            state ^= state >> 7
            state ^= state << 11 & _MASK
            state ^= state >> 10
        table.append(state)
    return table
