"""docs/limits.md has the code's numbers, each is accepted, and one more is refused."""

import json
import re
from functools import partial, reduce

import numpy as np
import pytest

import blockquant as bq
import blockquant_spec as spec
from blockquant._io import tensor_files
from blockquant._io.vector_files import read_cases
from blockquant._native.library import HEADER_PATH, lib
from blockquant.checkpoints import inspect, patterns, sources
from blockquant_spec._support import checks, fused_arguments, matmul_arguments
from blockquant_spec.casts import partition, stochastic
from blockquant_spec.fusion import tracing
from blockquant_spec.oracle import search
from blockquant_spec.products import tiling
from support.harness import assert_refused_in_little_memory
from support.paths import ROOT

X = np.ones((1, 16), np.float32)
RANDOM = {"rounding": "stochastic"}


def stated_limits():
    """Each row's figure and its constant in the header, by the row's first cell."""
    page = (ROOT / "docs/limits.md").read_text()
    row = r"^\| (.+?) \| (?:2\^(\d+)( - 1)?|([\d,]+)) \|(?: `(BQ_\w+)`)?"
    return {
        name: (2 ** int(power) - bool(less) if power else int(plain.replace(",", "")), constant)
        for name, power, less, plain, constant in re.findall(row, page, re.MULTILINE)
    }


STATED = stated_limits()


def stated(start):
    (figure,) = (figure for name, (figure, _) in STATED.items() if name.startswith(start))
    return figure


def test_the_page_has_every_limit_of_the_header():
    names = re.findall(r"#define (BQ_MAX_\w+|BQ_\w+_LIMIT) ", HEADER_PATH.read_text())
    in_header = {name: getattr(lib, name) - name.endswith("_LIMIT") for name in names}
    assert {constant: figure for figure, constant in STATED.values() if constant} == in_header


def test_the_page_has_the_numbers_of_the_code():
    in_code = {
        "Elements": checks.MAX_ELEMENTS,
        "Members": partition.MAX_MEMBERS,
        "Rows or columns": partition.SIZE_LIMIT - 1,
        "Axes": fused_arguments.MAX_AXES,
        "Instructions": tracing.MAX_INSTRUCTIONS,
        "Arrays": fused_arguments.MAX_INPUTS,
        "Scalars": fused_arguments.MAX_SCALARS,
        "A side of a tile": tiling.MAX_TILE_SIZE,
        "M, K, or N": matmul_arguments.MAX_SIZE,
        "CPU threads": lib.BQ_MAX_THREADS,
        "`seed`": stochastic.SEED_LIMIT - 1,
        "`offset`": stochastic.OFFSET_LIMIT - 1,
        "`member`": stochastic.MEMBER_LIMIT - 1,
        "A row's or column's number": stochastic.POSITION_LIMIT - 1,
        "Bytes of a safetensors header": tensor_files.MAX_HEADER_BYTES,
        "Changes": search.MOST_CHANGES,
    }
    assert {start: stated(start) for start in in_code} == in_code
    # test_cpu_paths.py holds the kernels to the figures for the stack.
    assert all(name.startswith((*in_code, "KiB of stack", "A CUDA device")) for name in STATED)


def total(*values):
    return reduce(lambda a, b: a + b, values)


def negated(times):
    return lambda x: reduce(lambda value, _: -value, range(times), x)


def empty(*shape):
    return np.empty(shape, np.float32)


def no_weights(*shape):
    return spec.quantize(empty(*shape), "mxfp8")


# The start of a row of the page, a call of that size, and what its refusal says.
CALLS = {
    "an empty axis": ("Elements", lambda f, n: f.amax(empty(0, n)), r"2\^42|4398046511104"),
    "members": (
        "Members",
        lambda f, n: f.quantize_grouped(empty(n, 0, 0), "mxfp8"),
        "65537 members; the limit is 65536",
    ),
    "a member's rows": (
        "Rows or columns",
        lambda f, n: f.quantize_grouped(empty(n, 0), "mxfp8", group_rows=[n]),
        r"the size 2147483648; expected 0 to 2\^31 - 1",
    ),
    "the members' width": (
        "Rows or columns",
        lambda f, n: f.quantize_grouped(empty(0, n), "mxfp8", group_rows=[0]),
        r"the size 2147483648; expected 0 to 2\^31 - 1",
    ),
    "axes": ("Axes", lambda f, n: f.transpose(np.ones([2] * n)), "7 axes; the limit is 6"),
    "axes of an expression": (
        "Axes",
        lambda f, n: f.quantize_fused(f.ops.neg, np.ones([2] * n, "f4"), "mxfp8"),
        "7 axes; the limit is 6",
    ),
    "instructions": (
        "Instructions",
        lambda f, n: f.transpose_fused(negated(n - 1), X),
        "the limit is 128 instructions",
    ),
    "arrays": ("Arrays", lambda f, n: f.transpose_fused(total, [X] * n), "9 arrays.*limit is 8"),
    "scalars": (
        "Scalars",
        lambda f, n: f.transpose_fused(total, [X, *range(n)]),
        "17 scalars; the limit is 16",
    ),
    "pack": ("A side of a tile", lambda f, n: f.pack(X, (1, n)), "32768; expected 1 to 32767"),
    "mmt4d": (
        "A side of a tile",
        lambda f, n: f.mmt4d(*np.ones((2, 1, 1, 1, n), np.int8), "s8s8"),
        "sizes from 1 to 32767",
    ),
    "M": ("M, K, or N", lambda f, n: f.matmul(empty(n, 0), no_weights(0, 0)), "M is 1073741825"),
    "N": ("M, K, or N", lambda f, n: f.matmul(empty(0, 0), no_weights(n, 0)), "N is 1073741825"),
    "K": ("M, K, or N", lambda f, n: f.matmul(empty(0, n), no_weights(0, n)), "K is 1073741825"),
    "threads": ("CPU threads", lambda f, n: bq.amax(X, threads=n), "1025; expected 1 to 1024"),
    "seed": ("`seed`", lambda f, n: f.quantize(X, "mxfp8", seed=n, **RANDOM), "seed is"),
    "offset": ("`offset`", lambda f, n: f.quantize(X, "mxfp8", offset=n, **RANDOM), "offset is"),
    "member": ("`member`", lambda f, n: f.quantize(X, "mxfp8", member=n, **RANDOM), "member is"),
    "the last member": (
        "`member`",
        lambda f, n: f.quantize_grouped(X, "mxfp8", group_rows=[0, 1], member=n - 1, **RANDOM),
        "member is 524287; expected 0 to 524286",
    ),
    "the last row": (
        "A row's or column's number",
        lambda f, n: f.quantize(X.reshape(2, 8), "mxfp8", origin=(n - 1, 0), **RANDOM),
        "origin",
    ),
}
# The spec quantizes members one by one.
TOO_SLOW = {(spec, "members")}


@pytest.mark.parametrize("library", [spec, bq], ids=["spec", "kernels"])
@pytest.mark.parametrize("name", CALLS)
def test_a_limit_is_accepted_and_one_more_is_refused(library, name):
    row, call, message = CALLS[name]
    assert_refused_in_little_memory(lambda: call(library, stated(row) + 1), message)
    if (library, name) not in TOO_SLOW:
        call(library, stated(row))


@pytest.mark.parametrize("regex", ["(" * 2000 + ")" * 2000, "a{99999999999}"], ids=len)
def test_a_regex_past_the_limits_of_python(regex):
    with pytest.raises(ValueError, match="is not a valid regex"):
        patterns.Patterns([f"re:{regex}"], [])


def write_with_a_hole(path, start, size):
    with path.open("wb") as file:
        file.write(start)
        file.truncate(size)


@pytest.mark.parametrize("read", [inspect, read_cases])
def test_too_large_a_header(tmp_path, read):
    size, path = stated("Bytes of a safetensors header") + 1, tmp_path / "a.safetensors"
    write_with_a_hole(path, size.to_bytes(8, "little") + b"{", 8 + size)
    assert_refused_in_little_memory(lambda: read(path), "header too large")


def test_the_largest_header(tmp_path):
    entry = {"x": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}}
    header = json.dumps(entry).encode().ljust(stated("Bytes of a safetensors header"))
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(len(header).to_bytes(8, "little") + header + b"\7")
    assert sources.open_checkpoint(tmp_path).tensors["x"].read().tolist() == [7]
    weights.unlink()


def test_a_shards_name_that_promises_a_million_more(tmp_path):
    (tmp_path / "model-000002-of-999999.safetensors").touch()
    assert_refused_in_little_memory(lambda: inspect(tmp_path), "000001-of-999999.* is missing")


# A view of 2^32 elements in no memory, which a call must copy before a kernel can read it.
HUGE = np.broadcast_to(np.float32(1), (1 << 16, 1 << 16))
HUGE_VIEWS = {
    "broadcast": HUGE,
    "byte-swapped": np.broadcast_to(np.array(1, ">f4"), HUGE.shape),
    "reversed": np.broadcast_to(np.ones(1 << 16, "f4")[::-1], HUGE.shape),
}
QUANTIZATIONS = {
    "plain": lambda f, x, **o: f.quantize(x, "nvfp4", **o),
    "grouped": lambda f, x, **o: f.quantize_grouped(x, "nvfp4", group_rows=[len(x)], **o),
    "fused": lambda f, x, **o: f.quantize_fused(f.ops.neg, x, "nvfp4", **o),
}
OTHER_CALLS = {
    "amax": bq.amax,
    "transpose": bq.transpose,
    "transpose_fused": lambda x, **o: bq.transpose_fused(bq.ops.neg, x, **o),
    "pack": lambda x, **o: bq.pack(x, (8, 8), **o),
    "quantize_int4": bq.quantize_int4,
    "matmul": lambda x, **o: bq.matmul(x, no_weights(0, x.shape[1]), **o),
} | {name: partial(call, bq) for name, call in QUANTIZATIONS.items()}


@pytest.mark.parametrize("view", HUGE_VIEWS)
@pytest.mark.parametrize("call", OTHER_CALLS)
def test_a_thread_count_is_refused_before_any_copy(call, view):
    call, x = OTHER_CALLS[call], HUGE_VIEWS[view]
    assert_refused_in_little_memory(lambda: call(x, threads=1025), "threads is 1025")


@pytest.mark.parametrize("library", [spec, bq], ids=["spec", "kernels"])
@pytest.mark.parametrize("view", HUGE_VIEWS)
@pytest.mark.parametrize("call", QUANTIZATIONS)
def test_an_option_is_refused_before_any_copy(library, call, view):
    call = partial(QUANTIZATIONS[call], library, HUGE_VIEWS[view])
    for options, message in [
        ({"seed": 2**64, **RANDOM}, "seed is"),
        ({"member": 2**19, **RANDOM}, "member is"),
        ({"origin": (0, 8), **RANDOM}, "multiple of 16"),
        ({"amax": -1.0}, "amax is -1"),
        ({"scale_layout": "128"}, "scale_layout is"),
    ]:
        assert_refused_in_little_memory(partial(call, **options), message)


@pytest.mark.parametrize("library", [spec, bq], ids=["spec", "kernels"])
@pytest.mark.parametrize("shape", [(2**42, 0), (0, 2**42)], ids=str)
@pytest.mark.parametrize("direction", ["row", "col", "transpose"])
def test_an_empty_matrix_with_the_longest_axis_takes_no_time(library, shape, direction):
    x = empty(*shape)
    for recipe, layout in [("nvfp4_2d", "128x4"), ("mxfp6_e2m3", "amd"), ("fp8_128x128", "linear")]:
        q = library.quantize(x, recipe, direction=direction, hadamard=direction)
        assert q.data.size == q.scales.size == 0
        assert library.dequantize(library.convert_scales(q, layout)).shape == shape
    assert library.amax(x, hadamard=direction) == 0
    assert library.transpose(x).shape == shape[::-1]
    q = library.quantize_fused(library.ops.neg, x, "nvfp4", dbias=shape[1] == 0)
    assert q.tensor_scale == 0
