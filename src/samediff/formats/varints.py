"""Integers of seven bits to a byte, as protobuf and LevelDB write them."""

from typing import BinaryIO

from samediff.core.errors import FileError


def read_varint(stream: BinaryIO) -> int:
    value = 0
    for shift in range(0, 64, 7):
        if not (byte := stream.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise FileError("it is truncated or damaged: a number has no end. Copy or export it again.")


def varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + varint(value >> 7)
