"""The cases of prepacking and of `matmul`."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import blockquant_spec as spec
from blockquant_spec._support import matmul_arguments
from blockquant_spec.products.matmul_recipes import MATMUL_RECIPES

from ..plans import MatmulPlan
from .cases import Case, OpCases, member_sizes, normal

# One format for each of the GPU's decoders, and each width of code.
FORMATS = ("nvfp4", "mxfp4", "mxfp8", "int4", "fp8_128x128:fp32", "mxfp6_e2m3", "mxint8")

_DIVISIONS: list[dict[str, Any]] = [
    {"teams": 1, "cluster": "none"},
    {"teams": 1, "cluster": "multicast"},
    {"teams": 2, "cluster": "none"},
    {"teams": 1, "cluster": "split_k"},
    {"teams": 2, "cluster": "split_k"},
]

# Each compiled kernel, with each way of dividing its work.
_PLANS_FOR_EXPERTS = (
    *(
        MatmulPlan(kernel="mma", x_rows=rows, weight_rows=weight_rows, teams=teams)
        for rows in (8, 16, 32)
        for weight_rows, teams in ((32, 1), (96, 1), (32, 3), (64, 2))
    ),
    MatmulPlan(kernel="mma", x_rows=8, weight_rows=32, teams=8),
    MatmulPlan(kernel="mma", x_rows=32, weight_rows=256, teams=1),
    *(
        MatmulPlan(kernel="wgmma", x_rows=rows, **division)
        for rows in (8, 16, 32, 64, 128)
        for division in _DIVISIONS
    ),
    *(MatmulPlan(kernel="wgmma", x_rows=176, **division) for division in _DIVISIONS[:2]),
)
MATMUL_PLANS = (
    *_PLANS_FOR_EXPERTS,
    *(
        MatmulPlan(kernel="skinny", x_rows=rows, weight_rows=weight_rows, teams=teams)
        for rows, weight_rows, teams in (
            (1, 16, 1),
            (1, 16, 8),
            (2, 32, 8),
            (3, 48, 3),
            (4, 112, 2),
            (8, 16, 4),
            (8, 256, 1),
        )
    ),
)
_CLUSTERS = (
    MatmulPlan(cluster="split_k", kernel="wgmma"),
    MatmulPlan(cluster="multicast", kernel="wgmma"),
)

_HALF_TYPES = "bfloat16", "float16"
_N = 136  # a panel of 128 and a tail
_K = 4 * 1024 + 104  # four whole segments, and a tail that ends inside a block of 16


def _quantized(x: NDArray[Any], name: str, **options: Any) -> Any:
    return spec.quantize_int4(x) if name == "int4" else spec.quantize(x, name, **options)


def _weights(name: str, outputs: int = _N, inputs: int = _K, size: float = 1 / 64) -> Any:
    return _quantized(normal((outputs, inputs), "float32", seed=1) * np.float32(size), name)


def _bias(shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
    return np.linspace(-1, 1, np.prod(shape)).reshape(shape).astype(dtype)


def _experts(x: NDArray[Any], w: NDArray[Any], name: str, counts: Any, **options: Any) -> Case:
    """Make a product whose experts are w with its rows rotated, so that no two are the same."""
    stack = np.stack([np.roll(w, expert, 0) for expert in range(len(counts))])
    weights, bias = spec.quantize_grouped(stack, name), _bias(stack.shape[:2], "float32")
    return Case("matmul", x, weights, bias, group_rows=counts, **options)


def _prepack_paths(function: str) -> Iterator[Case]:
    for name, shape in itertools.product(FORMATS, ((128, 1024), (45, 603))):
        yield Case(function, _weights(name, *shape))
    x = normal((259, 131), "float32")
    for name, direction, layout in [
        ("nvfp4", "transpose", "128x4"),
        ("mxfp4", "col", "8x4"),
        ("mxfp6_e3m2", "col", "amd"),
        ("mxfp8_2d", "row", "128x4"),
        ("fp8_1x128", "col", "mn_major"),
    ]:
        options: dict[str, Any] = {"direction": direction, "scale_layout": layout}
        yield Case(function, spec.quantize(x, name, **options))
        yield Case(function, spec.quantize_grouped(x.reshape(7, 37, 131), name, **options))
    for group_size in (32, 256):
        yield Case(function, spec.quantize_int4(x, group_size=group_size))


def _matmul_paths() -> Iterator[Case]:
    # Each plan meets each 16-bit type once.
    for (index, name), dtype in itertools.product(enumerate(FORMATS), _HALF_TYPES):
        x, plans = normal((19, _K), dtype), MATMUL_PLANS[index :: len(FORMATS)]
        yield Case("matmul", x, _weights(name), _bias((_N,), dtype), plans=plans)
    yield Case("matmul", normal((1, _K), "bfloat16"), _weights("nvfp4"))
    # Several tiles of the widest kernel, and an x whose odd pitch has to be staged.
    x, weights = normal((181, 1101), "bfloat16"), _weights("nvfp4", 275, 1101)
    yield Case("matmul", x, weights, plans=MATMUL_PLANS[::-3])
    # More items than a persistent grid has thread blocks.
    x, weights = normal((1100, 40), "bfloat16"), _weights("mxfp4", 300, 40)
    yield Case("matmul", x, weights, plans=[plan.replace(x_rows=8) for plan in _CLUSTERS])

    x = normal((21, 1101), "float32")
    yield Case("matmul", x, _weights("int4", 45, 1101), _bias((45,), "float32"))
    x, w = normal((1104, 70), "bfloat16"), normal((1104, 45), "bfloat16", seed=1)
    for name, direction, hadamard in ("nvfp4", "transpose", "transpose"), ("mxfp8", "col", None):
        options = {"direction": direction, "scale_layout": "128x4", "hadamard": hadamard}
        yield Case("matmul", _quantized(x, name, **options), _quantized(w, name, **options))

    # The members leave the last rows of x unused.
    counts, w = np.array([0, 33, 1, 0, 140, 8]), normal((45, 1104), "bfloat16", seed=1)
    x = normal((190, 1104), "bfloat16")
    yield _experts(x, w, "nvfp4", counts, plans=_PLANS_FOR_EXPERTS[::3])
    ends = np.cumsum(counts, dtype=np.int32)
    yield _experts(normal((190, 1104), "float16"), w, "mxfp8", ends, cumulative=True)


def _matmul_sweep() -> Iterator[Case]:
    # These weights are large enough to need the slower form of each decoder that has one.
    for name, dtype, size in itertools.product(FORMATS, _HALF_TYPES, (1 / 64, 4096)):
        x, weights = normal((11, 2200), dtype), _weights(name, 40, 2200, size)
        x[3, 1500], x[7, -1] = np.inf, np.nan
        plans = MATMUL_PLANS if size < 1 else MATMUL_PLANS[::5]
        yield Case("matmul", x, weights, dtype="float32", plans=plans)

    x, bias = normal((13, 2200), "float32"), _bias((45,), "float32")
    activations: list[Any] = [x, x[:1].astype("bfloat16"), x[:6].astype("float16")]
    activations += [spec.quantize(x, name) for name in ("nvfp4", "mxfp8", "fp8_1x128")]
    for name in FORMATS:
        weights = _weights(name, 45, 2200)
        for operand, recipe in itertools.product(activations, MATMUL_RECIPES):
            if _can_take(recipe, operand, weights):
                yield Case("matmul", operand, weights, bias, recipe=recipe, only_on="cpu")


def _can_take(recipe: str, x: Any, weights: Any) -> bool:
    operands = matmul_arguments.describe_x(x), matmul_arguments.describe_weights(weights)
    try:
        matmul_arguments.product(*operands, None, None, recipe, None)
    except ValueError:
        return False
    return True


def _linear_layer(x: NDArray[Any]) -> Case:
    w = x[:40]
    return Case(
        "matmul", x, spec.quantize(w, "nvfp4"), _bias(w.shape[:1], x.dtype), plans=_CLUSTERS
    )


CASES = {
    "prepack": OpCases(
        {"prepack": lambda x: Case("prepack", spec.quantize(x, "nvfp4", scale_layout="128x4"))},
        partial(_prepack_paths, "prepack"),
    ),
    "unprepack": OpCases(
        {"unprepack": lambda x: Case("unprepack", spec.quantize(x, "mxfp6_e2m3", direction="col"))},
        partial(_prepack_paths, "unprepack"),
    ),
    "matmul": OpCases(
        {
            "matmul": _linear_layer,
            "matmul a quantized x": lambda x: Case(
                "matmul", spec.quantize(x, "nvfp4"), spec.quantize(x[:40], "mxfp8"), dtype="float32"
            ),
            "matmul experts": lambda x: _experts(x, x[:40], "mxfp4", member_sizes(x)),
        },
        _matmul_paths,
        _matmul_sweep,
    ),
}
