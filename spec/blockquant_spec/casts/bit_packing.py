"""Codes of 4 or 6 bits in bytes: each row is one bit stream, low bits first."""

import math
from typing import Any

import numpy as np

from .._support.floats import Bytes


def packed_width(count: int, bits: int) -> int:
    """The bytes that hold `count` codes."""
    return -(-count * bits // 8)


def pack_codes(codes: Bytes, bits: int) -> Bytes:
    """[rows, count] codes to [rows, packed_width] bytes, padded with zero bits."""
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


def unpack_codes(data: Any, bits: int, count: int) -> Any:
    """The inverse of `pack_codes`. Indexing and shifts only, so it serves torch and CuPy too."""
    period, period_bytes = _period(bits)
    codes = data[:, np.arange(count) * bits // 8]
    for index in range(period):
        byte, shift = divmod(index * bits, 8)
        these = codes[:, index::period] >> shift
        if shift + bits > 8:
            these |= data[:, byte + 1 :: period_bytes][:, : these.shape[1]] << (8 - shift)
        codes[:, index::period] = these & ((1 << bits) - 1)
    return codes


def _period(bits: int) -> tuple[int, int]:
    """How many codes fill a whole number of bytes, and that number."""
    codes = 8 // math.gcd(bits, 8)
    return codes, codes * bits // 8
