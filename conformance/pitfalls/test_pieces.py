"""The spec casts a large matrix piece by piece, which must save memory and change no byte."""

import tracemalloc

import numpy as np
import pytest

import blockquant_spec as spec
from blockquant_spec._support import pieces
from blockquant_spec.casts.quantize import quantize_one
from blockquant_spec.casts.stochastic import RandomStream
from support import cases
from support.devices import Host, assert_same_bits
from support.harness import assert_same_result

RANDOM = {"seed": 5, "offset": 9, "origin": (32, 48), "member": 2}


@pytest.mark.parametrize("direction", ["row", "col", "transpose"])
@pytest.mark.parametrize(
    ("recipe", "layout"),
    [("nvfp4", "128x4"), ("nvfp4_2d", "linear"), ("mxfp6_e2m3", "amd"), ("fp8_128x128", "linear")],
)
@pytest.mark.parametrize("shape", [(272, 304), (259, 261), (1, 40_003), (20_001, 3)], ids=str)
def test_pieces_give_the_bytes_of_the_whole(monkeypatch, shape, recipe, layout, direction):
    x = cases.random_values(shape, cases.BFLOAT16, 0)
    hadamard = direction if shape == (272, 304) else None
    options = {"direction": direction, "scale_layout": layout, "hadamard": hadamard}
    with monkeypatch.context() as patch:
        patch.setattr(pieces, "PIECE_ELEMENTS", 128 * 128)
        assert len(list(pieces.windows(*shape))) > 2
        q = spec.quantize(x, recipe, rounding="stochastic", **options, **RANDOM)
        values = spec.dequantize(q)
    assert_same_result(Host(), q, quantize_one(x, q.geometry, None, RandomStream(**RANDOM)))
    monkeypatch.setattr(pieces, "PIECE_ELEMENTS", 1 << 30)
    assert_same_bits(values, spec.dequantize(q), "values")


@pytest.mark.parametrize("shape", [(2048, 4096), (1 << 23,)], ids=str)
def test_a_large_matrix_needs_little_memory(shape):
    x = np.ones(shape, cases.BFLOAT16)
    tracemalloc.start()
    q = spec.quantize(x, "nvfp4", rounding="stochastic", hadamard="row")
    spec.dequantize(q, x.dtype)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * x.nbytes
