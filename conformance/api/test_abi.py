"""The C contract, called as a C program would call it."""

import itertools
import math
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import blockquant_spec as spec
from blockquant._native.library import HEADER_PATH, LIBRARY_PATH, Struct, ffi, lib, text
from blockquant._native.operands import Storage, recipe_struct
from blockquant_spec.casts.geometry import DIRECTIONS, Geometry
from blockquant_spec.casts.partition import Partition
from blockquant_spec.casts.recipes import CHOICES
from support import cases, strategies
from support.devices import Guarded, Host, assert_same_bits

PINNED = Path(__file__).parents[1] / "abi.txt"
HEADER = re.sub(r"/\*.*?\*/", "", HEADER_PATH.read_text(), flags=re.DOTALL)


def abi_lines():
    """Each function, constant and field of the header, as a line of text."""
    lines = []
    for name in dir(lib):
        value = getattr(lib, name)
        lines.append(
            f"{name} = {value}" if isinstance(value, int) else f"{name}: {ffi.typeof(value).cname}"
        )
    for name in ffi.list_types()[1]:
        for field, place in ffi.typeof(f"struct {name}").fields or []:
            lines.append(f"{name}.{field} at {place.offset}: {place.type.cname}")
    # abi.txt spells every pointer to numbers as an address, out-parameters included.
    lines = [
        line if "bq_context" in line else re.sub(r"int\d+_t \*", "uintptr_t", line)
        for line in lines
    ]
    return {line for line in lines if not line.startswith("BQ_VERSION_MINOR")}


def test_the_abi_only_grows():
    """To record additions, run this file as a script. No line may ever change or go."""
    pinned, current = set(PINNED.read_text().splitlines()), abi_lines()
    assert not pinned - current, "these have changed, which breaks existing programs"
    assert not current - pinned, "these are new, and need recording in abi.txt"


@pytest.mark.skipif(not shutil.which("nm"), reason="needs nm")
def test_exactly_the_headers_functions_are_exported():
    listing = subprocess.check_output(["nm", "-D", "--defined-only", LIBRARY_PATH], text=True)
    exported = {line.split()[-1] for line in listing.splitlines()}
    assert exported == set(re.findall(r"\b(bq_\w+)\(", HEADER))


@pytest.mark.parametrize(
    ("compiler", "language", "standard"), [("cc", "c", "c99"), ("c++", "c++", "c++11")]
)
def test_the_header_stands_alone(compiler, language, standard):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    flags = [f"-std={standard}", "-pedantic", "-Wall", "-Wextra", "-Werror", "-fsyntax-only"]
    subprocess.run([compiler, *flags, "-x", language, HEADER_PATH], check=True)


def test_the_named_recipes_are_the_specs():
    names = [text(name) for index in range(-1, 99) if (name := lib.bq_recipe_name_at(index))]
    assert sorted(names) == sorted(spec.RECIPES)
    for name in names:
        recipe = Struct("bq_recipe")()
        assert lib.bq_recipe_named(name.encode(), recipe) == lib.BQ_OK
        assert ffi.buffer(recipe)[:] == ffi.buffer(recipe_struct(spec.recipe(name)))[:], name
    assert lib.bq_recipe_named(b"%s%n", recipe) == lib.BQ_INVALID_ARGUMENT
    assert '"%s%n"' in text(lib.bq_last_error())


def out_parameters(sizes):
    return [ffi.cast("int64_t *", sizes.ctypes.data) + index for index in range(len(sizes))]


def c_takes(recipe):
    q, sizes = Struct("bq_quantized")(), np.zeros(2, np.int64)
    status = lib.bq_quantized_size(recipe, 1, 1, q, *out_parameters(sizes))
    return status == lib.BQ_OK


@pytest.mark.parametrize("field", CHOICES)
def test_c_takes_no_value_of_a_recipes_field_that_the_spec_lacks(field):
    taken = set()
    for name, value in itertools.product(("nvfp4", "mxfp8", "nvfp4:search"), range(-2, 300)):
        recipe = Struct("bq_recipe")()
        lib.bq_recipe_named(name.encode(), recipe)
        setattr(recipe, field, value)
        taken |= {value} if c_takes(recipe) else set()
    assert taken == set(CHOICES[field] if field == "block" else range(len(CHOICES[field])))


@given(strategies.recipes, st.sampled_from([*CHOICES]), st.data())
def test_c_and_the_spec_take_the_same_combinations_of_fields(recipe, first, data):
    """A valid recipe has one field changed at random, and then each other in every way."""
    fields = {field: getattr(recipe, field) for field in CHOICES}
    changed = {first: data.draw(st.sampled_from(CHOICES[first]))}
    for field, value in ((name, each) for name in CHOICES for each in CHOICES[name]):
        tried = fields | changed | {field: value}
        numbers = [tried[f] if f == "block" else CHOICES[f].index(tried[f]) for f in CHOICES]
        try:
            spec.Recipe("composed", **tried)
        except ValueError:
            assert not c_takes(Struct("bq_recipe")(*numbers)), tried
        else:
            assert c_takes(Struct("bq_recipe")(*numbers)), tried


@given(
    strategies.recipes, strategies.sizes, strategies.sizes, st.sampled_from(DIRECTIONS), st.data()
)
def test_size_queries_agree_with_the_spec(recipe, rows, cols, direction, data):
    layout = data.draw(st.sampled_from(strategies.scale_layouts(recipe)))
    storage = Storage(Geometry(recipe, rows, cols, direction, layout))
    q, c_recipe, sizes = storage.struct(0, 0, 0), recipe_struct(recipe), np.zeros(2, np.int64)
    answers = out_parameters(sizes)
    assert lib.bq_quantized_size(c_recipe, rows, cols, q, *answers) == lib.BQ_OK
    assert sizes.tolist() == [storage.data_bytes, storage.scales_bytes]

    members = data.draw(st.integers(1, 40))
    for arrangement, shape, parts in [
        (
            lib.BQ_STACKED,
            (rows * members, cols),
            Partition("stacked", members, rows, cols, rows * members),
        ),
        (lib.BQ_STACKED, (rows, cols), Partition("stacked", members, None, cols, rows)),
        (lib.BQ_SIDE_BY_SIDE, (rows, cols), Partition("side_by_side", members, rows, None, cols)),
        (lib.BQ_PACKED, (1, rows * cols), Partition("packed", members, rows, None, rows * cols)),
        (lib.BQ_PACKED, (1, rows * cols), Partition("packed", members, None, None, rows * cols)),
    ]:
        # A size query reads no array, so any address says that the sizes vary.
        varying = (8 * (parts.rows is None), 8 * (parts.cols is None), lib.BQ_INT32, lib.BQ_INT32)
        groups = Struct("bq_groups")(
            arrangement, members, 0, parts.rows or 0, parts.cols or 0, *varying
        )
        x = Struct("bq_matrix")(lib.BQ_FLOAT32, 0, *shape)
        assert lib.bq_grouped_size(c_recipe, x, groups, q, *answers) == lib.BQ_OK
        data_size, scales_size = parts.buffer_sizes(storage.geometry)
        assert sizes.tolist() == [data_size, scales_size * storage.scale_bytes]


class Call:
    """A valid NVFP4 call of two members, or of their whole, whose structs a test may spoil."""

    def __init__(self):
        self.values = cases.random_values((32, 32), cases.FLOAT32, 0)
        self.sizes = np.array([16, 16], np.int32)
        self.importance = np.ones(64, np.float32)
        self.workspace = np.zeros(lib.bq_workspace_size(2) // 8, np.int64)
        self.outputs = [Guarded(Host(), (size,), np.uint8) for size in (512, 64, 8)]
        data, scales, tensor_scale = (buffer.array.ctypes.data for buffer in self.outputs)
        self.outputs.append(Guarded(Host(), (32, 32), np.float32))
        self.y = Struct("bq_matrix")(lib.BQ_FLOAT32, self.outputs[-1].array.ctypes.data, 32, 32)
        self.context = Struct("bq_context")()
        self.recipe = Struct("bq_recipe")()
        lib.bq_recipe_named(b"nvfp4", self.recipe)
        self.x = Struct("bq_matrix")(lib.BQ_FLOAT32, self.values.ctypes.data, 32, 32)
        self.options = Struct("bq_options")()
        self.options.workspace, self.options.workspace_bytes = (
            self.workspace.ctypes.data,
            self.workspace.nbytes,
        )
        self.q = Struct("bq_quantized")(0, 0, 0, 0, 0, data, 512, scales, 64, tensor_scale)
        self.groups = Struct("bq_groups")(
            lib.BQ_STACKED, 2, 0, 0, 0, self.sizes.ctypes.data, 0, lib.BQ_INT32
        )

    def changed(self, changes):
        for struct, field, value in re.findall(r"(\w+)\.(\w+)=(\S+)", changes):
            setattr(getattr(self, struct), field, int(value))
        return self

    def searching(self, count):
        self.recipe.candidates = lib.BQ_CANDIDATES_LONG_WINDOW
        self.q.importance, self.q.importance_count = self.importance.ctypes.data, count
        return self

    def whole(self):
        return lib.bq_quantize(self.context, self.recipe, self.x, self.options, self.q, ffi.NULL)

    def grouped(self):
        operands = (self.recipe, self.x, self.groups, self.options, self.q, ffi.NULL)
        return lib.bq_quantize_grouped(self.context, *operands)

    def fake(self):
        return lib.bq_fake_quantize(self.context, self.recipe, self.x, self.options, self.q, self.y)


def test_the_unspoiled_call_works():
    call = Call()
    assert call.grouped() == call.whole() == lib.BQ_OK
    assert_same_bits(
        call.outputs[0].read(), spec.quantize(call.values, "nvfp4").data.ravel(), "data"
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ("x.size=0", "x->size is 0"),
        ("q.size=4000000000", "q->size is"),
        ("context.backend=7", "backend is 7"),
        ("context.threads=-1", "threads is -1"),
        (f"recipe.element={len(spec.FORMATS)}", f"element is {len(spec.FORMATS)}"),
        ("recipe.block=48", "block is 48"),
        ("recipe.ties=-1", "ties is -1"),
        ("recipe.tensor_rule=0", "tensor_rule and apply"),
        ("x.dtype=3", "x->dtype is 3"),
        ("x.data=0", "x is null"),
        ("x.rows=-1", "rows is -1"),
        ("x.rows=4294967296 x.cols=4294967296", "2^42 elements"),
        ("x.pitch=100", "x->pitch is 100"),
        ("x.rows=4294967296 x.pitch=1099511627776", "2^63 bytes"),
        ("q.direction=3", "direction is 3"),
        ("q.scale_layout=2", "BQ_LAYOUT_MN_MAJOR is for float32"),
        ("q.hadamard=1 x.cols=24", "multiple of 16"),
        ("q.data=0", "data is null"),
        ("q.data_bytes=511", ""),
        ("q.scales_bytes=63", ""),
        ("q.tensor_scale=0", "tensor_scale is null"),
        ("q.scale_source=2", "the recipe stores the amax"),
        ("q.scale_source=1 q.given_value=-1", "the given amax is -1"),
        ("options.workspace_bytes=8", "workspace has 8 bytes"),
        ("options.rounding=2", "rounding is 2"),
        ("options.rounding=1 options.offset=17592186044416", "less than 2^44"),
        ("options.rounding=1 options.origin_row=-1", "origin's row is -1"),
        ("options.noop=8 options.noop_dtype=1", "noop_dtype is 1"),
        ("recipe.candidates=4", "candidates is 4"),
        ("recipe.candidates=1 recipe.norm=2", "norm is 2"),
        ("recipe.norm=1", "one candidate needs no error"),
        ("recipe.bound=256", "bound is 256"),
        ("recipe.per_line=2", "per_line is 2"),
        ("recipe.candidates=3 recipe.block=64", "blocks of 16 or 32"),
        ("recipe.candidates=1 recipe.tensor_rule=2", "need BQ_TENSOR_AMAX"),
        ("recipe.per_line=1 recipe.square=1", "excludes square blocks"),
        ("recipe.per_line=1 q.scale_source=1", "each line's amax is measured"),
        ("q.importance=8 q.importance_count=32", "the recipe does not search"),
        ("recipe.candidates=1 q.importance=8 q.importance_count=32", "the recipe does not search"),
        ("recipe.candidates=3 q.importance=8", "importance_count is 0; expected 32"),
        ("recipe.candidates=3 q.importance=8 q.importance_count=33", "importance_count is 33"),
        ("recipe.candidates=3 q.importance=8 q.importance_count=-32", "importance_count is -32"),
    ],
)
@pytest.mark.parametrize("entry", [Call.whole, Call.grouped], ids=["whole", "grouped"])
def test_a_bad_call_gets_a_status_and_writes_nothing(entry, changes, message):
    assert_refused(entry, Call().changed(changes), message)


@pytest.mark.parametrize("changes", ["", "q.data=0 q.scales=0 q.tensor_scale=0 q.data_bytes=0"])
def test_fake_quantize_uses_none_of_the_buffers_of_q(changes):
    call = Call().changed(changes)
    assert call.fake() == lib.BQ_OK
    assert_same_bits(call.outputs.pop().read(), spec.fake_quantize(call.values, "nvfp4"), "y")
    for output in call.outputs:
        output.assert_untouched()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ("q.direction=1", "does not take a direction other than BQ_ROW"),
        ("q.direction=2", "does not take a direction other than BQ_ROW"),
        ("q.hadamard=1", "does not take a Hadamard transform"),
        ("recipe.square=1", "does not take square blocks"),
        ("recipe.per_line=1", "does not take a tensor scale for each line"),
        ("options.noop=8", "does not take a noop flag"),
        ("y.rows=31", "y is 31 x 32; expected x's shape, 32 x 32"),
        ("y.cols=16", "y is 32 x 16"),
        ("y.dtype=1", "y->dtype is 1; expected x's"),
        ("y.pitch=100", "y->pitch is 100"),
        ("y.data=0", "y is null"),
        ("options.workspace_bytes=8", "workspace has 8 bytes"),
        ("q.scale_source=1 q.given_value=-1", "the given amax is -1"),
        ("q.importance=8 q.importance_count=32", "the recipe does not search"),
    ],
)
def test_what_fake_quantize_refuses(changes, message):
    assert_refused(Call.fake, Call().changed(changes), message)


def test_fake_quantize_takes_no_plan():
    call = Call()
    call.options.plan = call.plan = Struct("bq_plan")()
    assert_refused(Call.fake, call, "does not take a plan")


@pytest.mark.parametrize("weight", [-1, -1e-45, math.inf, math.nan])
@pytest.mark.parametrize(
    ("entry", "count"), [(Call.whole, 32), (Call.fake, 32), (Call.grouped, 32), (Call.grouped, 64)]
)
def test_a_cpu_refuses_a_bad_weight_even_at_the_end(entry, count, weight):
    call = Call().searching(count)
    call.importance[count - 1] = weight
    assert_refused(entry, call, f"importance[{count - 1}] is")


def test_importance_is_not_in_an_output():
    call = Call().searching(32)
    call.q.importance = call.q.data + 508
    assert_refused(Call.whole, call, "importance overlaps data")


def test_a_tensor_scale_for_each_line_takes_room_for_each():
    call = Call()
    call.recipe.per_line, call.q.tensor_scale = 1, call.q.data - 4 * 31
    assert_refused(Call.whole, call, "overlaps")


def test_packed_members_with_an_entry_for_each_row_have_as_many_rows():
    weighted, per_line = Call().searching(32), Call()
    weighted.q.direction, per_line.recipe.per_line = lib.BQ_COL, 1
    for call, message in ((weighted, "lines differ in length"), (per_line, "as many lines")):
        call.groups.arrangement, call.groups.cols = lib.BQ_PACKED, 32
        call.x.rows, call.x.cols = 1, 1024
        assert_refused(Call.grouped, call, message)


def assert_refused(entry, call, message):
    lib.bq_set_threads(-77)
    assert entry(call) == lib.BQ_INVALID_ARGUMENT
    assert message in text(lib.bq_last_error())
    assert "-77" not in text(lib.bq_last_error())
    for output in call.outputs:
        output.assert_untouched()


@pytest.mark.parametrize("shared", [0, 1])
@pytest.mark.parametrize("data_first", [False, True])
def test_buffers_may_touch_but_not_share_a_byte(data_first, shared):
    call, both = Call(), np.zeros(512 + 64, np.uint8)
    starts = (0, 512 - shared) if data_first else (64 - shared, 0)
    call.q.data, call.q.scales = (both.ctypes.data + start for start in starts)
    assert call.whole() == (lib.BQ_INVALID_ARGUMENT if shared else lib.BQ_OK)
    assert not shared or text(lib.bq_last_error()) == "scales overlaps data"


@pytest.mark.parametrize("argument", ["recipe", "x", "q", "groups"])
def test_a_null_struct_gets_a_status(argument):
    call = Call()
    setattr(call, argument, ffi.NULL)
    assert call.grouped() == lib.BQ_INVALID_ARGUMENT
    assert text(lib.bq_last_error()) == f"{argument} is null"


def test_a_later_versions_struct_is_taken_unless_it_uses_new_fields():
    call = Call()
    longer = np.zeros(math.ceil(ffi.sizeof("bq_options") / 8) + 1, np.int64)
    ffi.memmove(longer, call.options, ffi.sizeof("bq_options"))
    call.options = ffi.cast("bq_options *", longer.ctypes.data)
    call.options.size = longer.nbytes
    assert call.whole() == lib.BQ_OK
    longer[-1] = 1
    assert call.whole() == lib.BQ_UNSUPPORTED


if __name__ == "__main__":
    recorded = set(PINNED.read_text().splitlines()) if PINNED.exists() else set()
    PINNED.write_text("".join(f"{line}\n" for line in sorted(recorded | abi_lines())))
