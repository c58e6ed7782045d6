"""The weights of a product as what an operator can take: three arrays and a `FlatStorage`.

The storage's shape has two axes for a matrix, and three for experts. Its recipe is "int4:128" for
int4 weights in groups of 128.
"""

from blockquant_spec import Grouped, Int4Weights, Quantized
from blockquant_spec._support import matmul_arguments
from blockquant_spec._support.arrays import Array
from blockquant_spec.casts.partition import Partition
from blockquant_spec.records.description import Description, Record, put_together
from blockquant_spec.records.int4_weights import GROUP_SIZES

from .arguments import FlatStorage, flatten_storage

_INT4 = "int4:"


def weights_storage(w: Record) -> FlatStorage:
    """Check weights, and say how they are stored."""
    weights = matmul_arguments.describe_weights(w)
    shape = [weights.outputs, weights.inputs]
    if isinstance(w, Int4Weights):
        # A compiler may make the size symbolic, and can then compare it but not spell it.
        size = next(size for size in GROUP_SIZES if size == w.group_size)
        return FlatStorage(tuple(shape), f"{_INT4}{size}", "row", "linear", None)
    shape = shape if w.direction == "row" else shape[::-1]
    shape = shape if weights.experts is None else [weights.experts, *shape]
    return flatten_storage(shape, w)._replace(shape=tuple(shape))


def weights_arrays(w: Record) -> tuple[Array, Array, Array]:
    """Return the codes, the scales, and the zero points or any tensor scale."""
    return w.data, w.scales, w.zeros if isinstance(w, Int4Weights) else w.tensor_scale


def weights_from(
    storage: FlatStorage, data: Array = None, scales: Array = None, third: Array = None
) -> Record:
    """Undo those two. Without arrays, the result only describes the weights."""
    shape = tuple(storage.shape)
    if storage.recipe.startswith(_INT4):
        size = int(storage.recipe.removeprefix(_INT4))
        description = Description("Int4Weights", shape, Int4Weights._ARRAYS, group_size=size)
        w = put_together(description, [data, scales, third])
        return w if data is None else w.to(w.device)
    if len(shape) == 2:
        return Quantized.of(storage.geometry(), shape, data, scales, third)
    (experts, rows, cols), geometry = shape, storage.geometry(is_group=True)
    parts = Partition("stacked", experts, rows, cols, experts * rows)
    third = None if third is None else third[: parts.tensor_scale_count(geometry)]
    # The table of members follows from their one shape, so no product reads it.
    return Grouped(geometry, shape, parts, data, scales, third, None, None, None, None, None)


def product_shape(storage: FlatStorage) -> tuple[int, ...]:
    """Return (N, K), or (experts, N, K)."""
    *experts, rows, cols = storage.shape
    return (*experts, rows, cols) if storage.direction == "row" else (*experts, cols, rows)
