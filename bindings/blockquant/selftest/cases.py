"""A call to make of a kernel and of the spec, an op's list of them, and inputs for them."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import blockquant as bq
import blockquant_spec as spec
from blockquant_spec._support.floats import FLOAT_TYPES

TILES_WITHOUT_TMA = bq.Plan(kernel="tiles", tma_load=False, tma_store=False)

# A GPU has one row for each of these ops. With these plans, which suit every call, a case reaches
# the kernels that the planner would not have picked for it.
PLANS: Mapping[str, Sequence[bq.Plan]] = {
    "transpose": (bq.Plan(kernel="tiles"), TILES_WITHOUT_TMA, bq.Plan(kernel="gather")),
    "transpose_fused": (bq.Plan(kernel="tiles"), TILES_WITHOUT_TMA),
    "quantize_fused": (bq.Plan(kernel="tiles"), TILES_WITHOUT_TMA),
}

# Members that are empty, thin, and just past a tile. They have 432 rows or columns together.
RAGGED_ROWS: dict[str, Any] = {"group_rows": [0, 130, 1, 0, 256, 45]}
RAGGED_COLS: dict[str, Any] = {"group_cols": [0, 130, 1, 0, 256, 45]}
RAGGED_BOTH_WAYS = RAGGED_ROWS | {"group_cols": [8, 129, 9, 3, 136, 64]}

# The functions that another op's kernels serve.
_OPS = {"quantize_grouped": "quantize", "pack_int4": "pack", "unpack_int4": "unpack"}
_WITHOUT_OUT = ("quantize_int4", "pack_int4", "unpack_int4", "prepack", "unprepack")


class Case:
    """A call that `blockquant` and `blockquant_spec` both take.

    The spec has no prepacked weights. So "prepack" and "unprepack" are judged by whether their
    weights come back, and "unprepack" stands for `prepack(q).unpack()`.
    """

    def __init__(
        self,
        function: str,
        *arguments: Any,
        note: str = "",
        plans: Sequence[bq.Plan | bq.MatmulPlan] | None = None,
        only_on: str | None = None,
        **options: Any,
    ) -> None:
        """`plans` replace those of the op, and `only_on` names the one backend that takes it."""
        self.function, self.op = function, _OPS.get(function, function)
        self.inputs = arguments, options
        self.note, self.only_on = note, only_on
        self.plans = PLANS.get(self.op, ()) if plans is None else plans
        self.takes_out = function not in _WITHOUT_OUT
        self._expected_by_recipe: dict[str, Any] = {}

    def __repr__(self) -> str:
        arguments, options = self.inputs
        shown = [self.note, *map(_shown, arguments)]
        shown += [f"{name}={_shown(value)}" for name, value in options.items()]
        return f"{self.function}({', '.join(filter(None, shown))})"

    def __call__(self, inputs: Any = None, library: Any = bq, **more: Any) -> Any:
        """Make the call, on the case's own inputs or on what `placed` has made of them."""
        arguments, options = inputs or self.inputs
        if library is spec and self.op in ("prepack", "unprepack"):
            return self.inputs[0][0]
        if self.op == "unprepack":
            return library.prepack(*arguments, **more).unpack(**more)
        return getattr(library, self.function)(*arguments, **options, **more)

    def placed(self, place: Callable[[Any], Any]) -> Any:
        """Return the inputs, with `place` applied to each array."""
        return with_each_array(self.inputs, place)

    @cached_property
    def expected(self) -> Any:
        """The spec's result, which a CPU must give."""
        with np.errstate(all="ignore"):
            return self(library=spec)

    def expected_like(self, result: Any) -> Any:
        """Return what the result's device must give, since a product's default recipe varies."""
        if self.op != "matmul" or "recipe" in self.inputs[1]:
            return self.expected
        recipe = bq.matmul_recipe(result)
        if recipe not in self._expected_by_recipe:
            self._expected_by_recipe[recipe] = self(library=spec, recipe=recipe)
        return self._expected_by_recipe[recipe]


class OpCases(NamedTuple):
    """All the cases of one op, which the selftest runs. Other checks each take a part.

    Attributes:
        templates: By name, each makes a typical case from any float matrix. The conformance suite
            gives them matrices that are misaligned, strided, empty and so on.
        paths: Shapes and options that, with the templates, take each way through memory. These are
            what compute-sanitizer runs.
        sweep: Hard values and combinations of options, which test the arithmetic.
    """

    templates: Mapping[str, Callable[[NDArray[Any]], Case]]
    paths: Callable[[], Iterable[Case]] = tuple
    sweep: Callable[[], Iterable[Case]] = tuple

    def cases(self, with_sweep: bool = True) -> Iterator[Case]:
        """Yield the templates' cases for one matrix, then the others."""
        x = normal((144, 160), "bfloat16")
        yield from (template(x) for template in self.templates.values())
        yield from self.paths()
        if with_sweep:
            yield from self.sweep()


def is_declined(error: Exception, kernel: bq.Kernel | None, plan: Any) -> bool:
    """Say whether an error only means that a call is not for this kernel, or a plan this card."""
    limits = kernel.limits if kernel and isinstance(error, bq.UnsupportedError) else ""
    if limits and limits in str(error):
        return True
    reasons = "which is forced", "needs a card", "has no TMA", "shared memory"
    return plan is not None and any(reason in str(error) for reason in reasons)


def with_each_array(value: Any, change: Callable[[Any], Any]) -> Any:
    """Copy arguments or a result, changing each array. One that stands twice is changed once."""
    changed: dict[int, Any] = {}

    def visit(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: visit(item) for key, item in value.items()}
        if type(value) is tuple:
            return tuple(map(visit, value))
        if isinstance(value, spec.Quantized):
            twin = copy.copy(value)
            vars(twin).update(visit(vars(value)))
            return twin
        if isinstance(value, spec.Grouped):
            return dataclasses.replace(value, **visit(vars(value)))
        if isinstance(value, spec.Int4Weights):
            return value.of(**visit(vars(value)))
        if not hasattr(value, "__dlpack__"):
            return value
        if id(value) not in changed:
            changed[id(value)] = change(value)
        return changed[id(value)]

    return visit(value)


def _shown(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)}"
    if type(value) is tuple:
        return f"({', '.join(map(_shown, value))})"
    return getattr(value, "__name__", repr(value))


def member_sizes(x: NDArray[Any]) -> NDArray[Any]:
    """Divide a matrix's rows among three members, of which one is empty."""
    return np.array([len(x) // 3, 0, len(x) - len(x) // 3], np.int32)


def normal(shape: tuple[int, ...], dtype: Any, seed: int = 0) -> NDArray[Any]:
    """Draw normal values whose size changes from row to row."""
    random = np.random.default_rng(seed)
    sizes = 2.0 ** random.integers(-6, 6, (*shape[:-1], 1))
    return (random.standard_normal(shape, np.float32) * sizes).astype(FLOAT_TYPES[dtype])


def any_bits(shape: tuple[int, ...], dtype: Any, seed: int = 0) -> NDArray[Any]:
    """Draw every bit at random."""
    dtype = np.dtype(dtype)
    raw = np.random.default_rng(seed).integers(256, size=(*shape, dtype.itemsize), dtype=np.uint8)
    return raw.view(dtype).reshape(shape)
