"""The integer product of two tiled matrices, as in MLIR's linalg.mmt4d and batch_mmt4d."""

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._support import checks
from .._support.arrays import Array, host_array
from .._support.floats import type_name
from .tiling import MAX_TILE_SIZE, NIBBLE_TYPES, split_nibbles

Mmt4dTypes = Literal["s16u4", "s16s4", "s16s16", "s8s8", "s8s4"]

# The element types of lhs and rhs. The C header's bq_mmt4d_types has the same order.
MMT4D_TYPES = {
    "s16u4": ("int16", "uint4"),
    "s16s4": ("int16", "int4"),
    "s16s16": ("int16", "int16"),
    "s8s8": ("int8", "int8"),
    "s8s4": ("int8", "int4"),
}


class Mmt4dSizes(NamedTuple):
    """The sizes of one call: outer sizes in tiles, then the tile in elements."""

    batch: tuple[int, ...]
    m1: int
    n1: int
    k1: int
    m0: int
    n0: int
    k0: int

    @property
    def out_shape(self) -> tuple[int, ...]:
        return *self.batch, self.m1, self.n1, self.m0, self.n0


def mmt4d(lhs: Array, rhs: Array, types: Mmt4dTypes, *, acc: Array = None) -> NDArray[np.int32]:
    """Multiply two tiled integer matrices. Sums wrap modulo 2^32.

    out[m, n, a, b] = acc[m, n, a, b] + the sum of lhs[m, k, a, c] * rhs[n, k, b, c] over k and c.
    With five axes, the first is a batch axis on every array.

    Args:
        lhs: Tiles of shape [M1, K1, M0, K0], as `pack` makes them.
        rhs: Tiles of shape [N1, K1, N0, K0]. 4-bit elements are packed two to a byte.
        types: The element types of lhs and rhs, such as "s16u4" for int16 and uint4.
        acc: An int32 array of the result's shape to add to, or None. It is not changed.

    Returns:
        int32 tiles of shape [M1, N1, M0, N0].
    """
    lhs, rhs = host_array("lhs", lhs), host_array("rhs", rhs)
    acc = None if acc is None else host_array("acc", acc)
    total = np.zeros(product_of(types, lhs, rhs, acc).out_shape, np.int32)
    if (rhs_type := MMT4D_TYPES[types][1]) in NIBBLE_TYPES:
        rhs = split_nibbles(rhs).view(rhs_type).astype(np.int8)
    # Unsigned arithmetic wraps by definition, and gives the bits of the signed sum.
    out = total.view(np.uint32)
    np.einsum("...mkac,...nkbc->...mnab", lhs, rhs, out=out, dtype=np.uint32, casting="unsafe")
    return total if acc is None else np.add(total, acc, out=total)


def product_of(types: str, lhs: Array, rhs: Array, acc: Array) -> Mmt4dSizes:
    """Check the arguments of `mmt4d`, reading only the arrays' `shape` and `dtype`."""
    lhs_type, rhs_type = checks.lookup("types", types, MMT4D_TYPES)
    per_byte = 2 if rhs_type in NIBBLE_TYPES else 1
    if type_name(lhs.dtype) != lhs_type:
        raise TypeError(f"lhs is {type_name(lhs.dtype)}; {types} takes {lhs_type}")
    if type_name(rhs.dtype) != ("uint8" if per_byte == 2 else rhs_type):
        wanted = f"uint8, as pack makes from {rhs_type}" if per_byte == 2 else rhs_type
        raise TypeError(f"rhs is {type_name(rhs.dtype)}; {types} takes {wanted}")
    left, right = tuple(lhs.shape), tuple(rhs.shape)
    shapes = f"lhs has shape {left} and rhs {right}"
    if len(left) not in (4, 5) or len(right) != len(left):
        raise ValueError(
            f"{shapes}; expected [M1, K1, M0, K0] and [N1, K1, N0, K0], with a batch axis in front "
            "of both or neither"
        )
    (m1, k1, m0, k0), (n1, right_k1, n0, right_k0) = left[-4:], right[-4:]
    for name, ours, theirs in (
        ("batch size", left[:-4], right[:-4]),
        ("K0", (k0,), (right_k0 * per_byte,)),
        ("K1", (k1,), (right_k1,)),
    ):
        if ours != theirs:
            raise ValueError(f"{shapes}; expected the same {name}, not {ours[0]} and {theirs[0]}")
    if not all(1 <= size <= MAX_TILE_SIZE for size in (m0, n0, k0)):
        raise ValueError(f"the tile is {(m0, n0, k0)}; expected sizes from 1 to {MAX_TILE_SIZE}")
    product = Mmt4dSizes(left[:-4], m1, n1, k1, m0, n0, k0)
    for name, shape in (("lhs", left), ("rhs", right), ("the result", product.out_shape)):
        checks.element_count(name, shape)
    if acc is not None:
        if type_name(acc.dtype) != "int32":
            raise TypeError(f"acc is {type_name(acc.dtype)}; expected int32")
        if tuple(acc.shape) != product.out_shape:
            raise ValueError(f"acc has shape {tuple(acc.shape)}; expected {product.out_shape}")
    return product
