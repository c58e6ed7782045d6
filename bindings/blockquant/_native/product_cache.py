"""Repeats a `matmul` on arrays like the last ones, without checking and building everything again.

A small model makes hundreds of products for each token, and most of their time would go on
arguments that have not changed. So packed weights keep the structs of their last call. Those are
used again only if nothing has changed but the arrays' addresses and the current stream.
"""

from collections.abc import Sequence
from operator import is_

from blockquant_spec._support.arrays import Array
from blockquant_spec._support.matmul_arguments import Product

from .._arrays import backend_of
from .call import NUMPY, Call, overrides
from .library import CData, check, lib

DEFAULT_OPTIONS = (None, None, False, None)  # of dtype, recipe, cumulative and threads
_X_ALIGNMENT = 16  # Whether a GPU needs a workspace depends on x's address modulo this.
_MOST_KEPT_BYTES = 1 << 13  # Beside a product with a larger workspace, allocating is cheap.


class LastProduct:
    """A call that succeeded, and all that its structs were made from.

    `arrays` are x, bias and out, of which the last two may be None, and `matrices` are theirs. It
    keeps no array, and no workspace on a GPU, where a captured graph could outlive them.
    """

    def __init__(
        self,
        call: Call,
        args: CData,
        product: Product,
        arrays: Sequence[Array],
        matrices: Sequence[CData],
        options: tuple[object, ...],
    ) -> None:
        self.backend, self.overrides, self.context = call.backend, call.overrides, call.context
        self.args, self.matrices = args, matrices
        self.options = DEFAULT_OPTIONS if all(map(is_, options, DEFAULT_OPTIONS)) else options
        self.new_result = call.backend.allocator(product.shape, product.dtype)
        self.types = tuple(map(type, arrays))
        self.layouts = [None if a is None else call.backend.layout(a) for a in arrays]
        self.misalignment = matrices[0].data % _X_ALIGNMENT
        self.allocator = call.backend if call.backend.on_gpu else NUMPY
        self.workspace_shape = (-(-args.workspace_bytes // 8),) if args.workspace_bytes else None
        is_kept = not call.backend.on_gpu and args.workspace_bytes <= _MOST_KEPT_BYTES
        if self.workspace_shape and is_kept:
            self.workspace, self.workspace_shape = NUMPY.empty(self.workspace_shape, "int64"), None
            args.workspace = NUMPY.address(self.workspace)

    def repeat(self, x: Array, bias: Array, out: Array, options: tuple[object, ...]) -> Array:
        """Return the product. If the call differs, do nothing and return None."""
        backend, (x_matrix, bias_matrix, out_matrix) = self.backend, self.matrices
        layout, address, layouts = backend.layout, backend.address, self.layouts
        if not (
            (type(x), type(bias), type(out)) == self.types
            and (options is self.options or all(map(is_, options, self.options)))
            and overrides.get() is self.overrides
            and layout(x) == layouts[0]
            and (bias is None or layout(bias) == layouts[1])
            and (out is None or layout(out) == layouts[2])
            and (x_address := address(x)) % _X_ALIGNMENT == self.misalignment
        ):
            return None
        result = self.new_result() if out is None else out
        x_matrix.data, out_matrix.data = x_address, address(result)
        if bias is not None:
            bias_matrix.data = address(bias)
        if backend.on_gpu:
            self.context.stream = backend.stream()
        if self.workspace_shape:
            workspace = self.allocator.empty(self.workspace_shape, "int64")
            self.args.workspace = self.allocator.address(workspace)
        if status := lib.bq_matmul(self.context, self.args):
            check(status)
        if out is not None:
            backend.mark_written([out])
        return result


def can_repeat(call: Call, arrays: Sequence[Array]) -> bool:
    """Tell whether a kernel ran on these very arrays, which are all of one framework."""
    inputs = {id(array) for array in arrays[:2] if array is not None}
    return (
        not call.overrides.card
        and {*map(id, call.inputs)} == inputs
        and all(a is None or backend_of(a) is type(call.backend) for a in arrays)
    )


def repeat(
    last_calls: list[LastProduct], x: Array, bias: Array, out: Array, options: tuple[object, ...]
) -> Array:
    """Do `LastProduct.repeat`. The call is taken off its list meanwhile, so no threads share it."""
    try:
        last = last_calls.pop()
    except IndexError:
        return None
    result = last.repeat(x, bias, out, options)
    last_calls.append(last)
    return result
