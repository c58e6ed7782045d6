"""Codes of 4 or 6 bits in bytes: each row is one bit stream, low bits first."""

import math

import numpy as np

from .._support.arrays import Array
from .._support.floats import Bytes


def packed_width(count: int, bits: int) -> int:
    """Return how many bytes hold `count` codes."""
    return -(-count * bits // 8)


def pack_codes(codes: Bytes, bits: int) -> Bytes:
    """Pack [rows, count] codes into [rows, packed_width] bytes, padded with zero bits."""
    rows, count = codes.shape
    period, period_bytes = _period(bits)
    data = np.zeros((rows, packed_width(count, bits)), np.uint8)
    for index in range(period):
        byte, shift = divmod(index * bits, 8)
        these = codes[:, index::period]
        data[:, byte::period_bytes][:, : these.shape[1]] |= these << shift
        if shift + bits > 8:
            data[:, byte + 1 :: period_bytes][:, : these.shape[1]] |= these >> (8 - shift)
    return data


def unpack_codes(data: Array, bits: int, count: int) -> Array:
    """Undo `pack_codes`. It only indexes and shifts, so that it serves torch and CuPy too."""
    period, period_bytes = _period(bits)
    rows, width = data.shape
    # Repeating each byte makes an array of data's kind that is wide enough for the codes.
    copies = -(-8 // bits)
    codes = data.reshape(rows, width, 1)[:, :, [0] * copies].reshape(rows, width * copies)
    codes = codes[:, :count]
    for index in range(period):
        byte, shift = divmod(index * bits, 8)
        these = data[:, byte::period_bytes][:, : len(range(index, count, period))] >> shift
        if shift + bits > 8:
            these |= data[:, byte + 1 :: period_bytes][:, : these.shape[1]] << (8 - shift)
        codes[:, index::period] = these
    return codes & ((1 << bits) - 1)


def _period(bits: int) -> tuple[int, int]:
    """Return how many codes fill a whole number of bytes, and that number."""
    codes = 8 // math.gcd(bits, 8)
    return codes, codes * bits // 8
