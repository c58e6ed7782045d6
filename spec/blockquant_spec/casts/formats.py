"""Element formats as data, and the rounding of float32 values to their codes."""

from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType

import numpy as np

from .._support.float_mode import in_default_float_mode
from .._support.floats import EXPONENT_FIELD, Bytes, Floats


@dataclass(frozen=True)
class ElementFormat:
    """A small number format. Codes count up through the magnitudes, subnormals first."""

    name: str
    bits: int
    mantissa_bits: int
    min_exponent: int  # of the least normal value
    max_value: float
    has_nan: bool = False
    has_infinity: bool = False
    twos_complement: bool = False  # otherwise the top bit is a sign

    def __repr__(self) -> str:
        return self.name.upper()

    @property
    def max_exponent(self) -> int:
        return int(np.frexp(self.max_value)[1]) - 1

    @property
    def sign_bit(self) -> int:
        return 1 << (self.bits - 1)

    @cached_property
    def values(self) -> Floats:
        """The value of every code."""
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

    def decode(self, codes: Bytes) -> Floats:
        return self.values[codes]

    @in_default_float_mode
    def encode(self, values: Floats, ties: str = "even", random: Bytes | None = None) -> Bytes:
        """Round to codes: to the nearest, or stochastically if `random` has a byte per value.

        Anything too large saturates, Inf included. A value that rounds to zero keeps its sign.
        NaN becomes the positive NaN code, or the positive maximum in a format without one.
        """
        values = np.asarray(values, np.float32)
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


def _round_to_integer(steps: Floats, ties: str, random: Bytes | None) -> Floats:
    if random is None and ties == "even":
        return np.rint(steps)
    whole = np.floor(steps)
    fraction = steps - whole
    if random is not None:
        # fraction + (r + 1/2) / 256 >= 1, arranged so that no operation rounds.
        return whole + (fraction >= (255.5 - random.astype(np.float32)) / 256)
    return whole + (fraction >= 0.5 if ties == "away" else fraction > 0.5)


# In the order of the C enum bq_element.
E4M3 = ElementFormat("e4m3", 8, 3, -6, 448.0, has_nan=True)
E5M2 = ElementFormat("e5m2", 8, 2, -14, 57344.0, has_nan=True, has_infinity=True)
E2M3 = ElementFormat("e2m3", 6, 3, 0, 7.5)
E3M2 = ElementFormat("e3m2", 6, 2, -2, 28.0)
E2M1 = ElementFormat("e2m1", 4, 1, 0, 6.0)
INT8 = ElementFormat("int8", 8, 6, 0, 127 / 64, twos_complement=True)

FORMATS = MappingProxyType(
    {element.name: element for element in globals().values() if isinstance(element, ElementFormat)}
)
