"""Element formats as data, and the rounding of float32 values to their codes."""

import math
from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import Literal, get_args

import numpy as np

from .._support import checks
from .._support.arrays import Array, host_array
from .._support.float_mode import in_default_float_mode
from .._support.floats import EXPONENT_FIELD, Bytes, Floats

Ties = Literal["even", "away", "toward_zero"]


@dataclass(frozen=True)
class ElementFormat:
    """A small number format. Codes count up through the magnitudes, subnormals first.

    Attributes:
        name: The format's key in `FORMATS`.
        bits: The width of a code, sign included.
        mantissa_bits: The fraction bits of a normal value.
        min_exponent: The exponent of the least normal value.
        max_value: The largest finite value.
        has_nan: Whether the codes above `max_value` include NaN.
        has_infinity: Whether the first code above `max_value` is Inf.
        twos_complement: Whether negative codes are in two's complement, not sign and magnitude.
    """

    name: str
    bits: int
    mantissa_bits: int
    min_exponent: int
    max_value: float
    has_nan: bool = False
    has_infinity: bool = False
    twos_complement: bool = False

    def __repr__(self) -> str:
        return self.name.upper()

    @property
    def max_exponent(self) -> int:
        """The exponent of the largest value: emax in OCP MX v1.0."""
        return math.frexp(self.max_value)[1] - 1

    @property
    def sign_bit(self) -> int:
        """The mask of a code's top bit."""
        return 1 << (self.bits - 1)

    @cached_property
    def values(self) -> Floats:
        """The value of every code, as a read-only float32 array."""
        codes = np.arange(1 << self.bits)
        least_step = 2.0 ** (self.min_exponent - self.mantissa_bits)
        negative = codes >= self.sign_bit
        if self.twos_complement:
            table = np.where(negative, codes - 2 * self.sign_bit, codes) * least_step
        else:
            binade, fraction = np.divmod(codes % self.sign_bit, 1 << self.mantissa_bits)
            normal = (fraction + (1 << self.mantissa_bits)) * 2.0 ** (binade - 1)
            table = np.where(binade == 0, fraction, normal) * least_step
            special = np.where(self.has_infinity & (fraction == 0), np.inf, np.nan)
            table = np.where(table > self.max_value, special, table)
            table = np.where(negative, -table, table)
        values: Floats = table.astype(np.float32)
        values.flags.writeable = False
        return values

    def decode(self, codes: Array) -> Floats:
        """Return the float32 value of each of `codes`, which are integers, one to an element."""
        return self.values[host_array("codes", codes)]

    @in_default_float_mode
    def encode_scalar(self, value: float, ties: Ties = "even", random: int | None = None) -> int:
        """Round one number to a code. This is the definition, and `encode` is its form for arrays.

        Anything too large saturates, Inf included. A value that rounds to zero keeps its sign.
        NaN becomes the positive NaN code, or the positive maximum in a format without one.

        Args:
            value: The number.
            ties: Where a value halfway between two codes goes.
            random: A byte for stochastic rounding, or None to round to the nearest.

        Returns:
            The code.
        """
        checks.choice("ties", ties, get_args(Ties))
        if math.isnan(value):
            return self.sign_bit - 1
        is_negative = math.copysign(1, value) < 0
        grid = [size for size in self.values[: self.sign_bit].tolist() if size <= self.max_value]
        if is_negative and self.twos_complement:
            grid.append(2.0)
        magnitude = min(abs(float(value)), grid[-1])
        code = bisect_right(grid[:-1], magnitude) - 1
        way = (magnitude - grid[code]) / (grid[code + 1] - grid[code])
        if random is not None:
            code += way + (random + 1 / 2) / 256 >= 1
        elif way == 1 / 2:
            code += {"even": code % 2, "away": 1, "toward_zero": 0}[ties]
        else:
            code += way > 1 / 2
        if not is_negative:
            return code
        return -code % (1 << self.bits) if self.twos_complement else code | self.sign_bit

    @in_default_float_mode
    def encode(self, values: Array, ties: Ties = "even", random: Array | None = None) -> Bytes:
        """Round an array to codes, as `encode_scalar` does each element.

        Args:
            values: The numbers, which are first converted to float32.
            ties: Where a value halfway between two codes goes.
            random: A byte for each value for stochastic rounding, or None to round to the nearest.

        Returns:
            One uint8 code for each value.
        """
        checks.choice("ties", ties, get_args(Ties))
        values = host_array("values", values).astype(np.float32, copy=False)
        is_nan = np.isnan(values)
        lowest = -2.0 if self.twos_complement else -self.max_value
        clamped = np.clip(np.where(is_nan, self.max_value, values), lowest, self.max_value)
        magnitude = np.abs(clamped)

        # The grid is even within a binade, and the subnormals continue the lowest binade's grid.
        binade = np.maximum(magnitude, np.float32(2.0**self.min_exponent)).view(np.uint32)
        binade &= EXPONENT_FIELD
        step = binade.view(np.float32) * np.float32(2.0**-self.mantissa_bits)
        steps = _round_to_integer(magnitude / step, ties, random)  # the division is exact
        binades_below = ((binade >> 23) - (127 + self.min_exponent)).astype(np.uint8)
        codes = (binades_below << self.mantissa_bits) + steps.astype(np.uint8)

        negative = np.signbit(clamped).astype(np.uint8)
        if self.twos_complement:
            return (codes.astype(np.int16) * (1 - 2 * negative.astype(np.int16))).astype(np.uint8)
        codes |= negative << (self.bits - 1)
        return np.where(is_nan, np.uint8(self.sign_bit - 1), codes)


def _round_to_integer(steps: Floats, ties: Ties, random: Array | None) -> Floats:
    if random is None and ties == "even":
        return np.rint(steps)
    whole = np.floor(steps)
    fraction = steps - whole
    if random is not None:
        # This is fraction + (r + 1/2) / 256 >= 1, arranged so that no operation rounds.
        random = host_array("random", random)
        return whole + (fraction >= (255.5 - random.astype(np.float32)) / 256)
    return whole + (fraction >= 0.5 if ties == "away" else fraction > 0.5)


E4M3 = ElementFormat("e4m3", 8, 3, -6, 448.0, has_nan=True)
E5M2 = ElementFormat("e5m2", 8, 2, -14, 57344.0, has_nan=True, has_infinity=True)
E2M3 = ElementFormat("e2m3", 6, 3, 0, 7.5)
E3M2 = ElementFormat("e3m2", 6, 2, -2, 28.0)
E2M1 = ElementFormat("e2m1", 4, 1, 0, 6.0)
INT8 = ElementFormat("int8", 8, 6, 0, 127 / 64, twos_complement=True)

# The C enum bq_element has the same order.
FORMATS = MappingProxyType({row.name: row for row in (E4M3, E5M2, E2M3, E3M2, E2M1, INT8)})
