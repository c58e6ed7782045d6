"""Random programs and inputs, and checks of every kernel of the fused ops against the spec."""

import operator
from typing import NamedTuple

import numpy as np
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import blockquant as bq
import blockquant_spec as spec
from blockquant_spec import ops
from support import cases, strategies
from support.devices import POISON, Guarded, assert_same_bits
from support.harness import GROUP_FIELDS, PAYLOAD, SHARED_FIELDS, each_kernel, poisoned, with_arrays
from support.strategies import as_tuple

EXTRAS = ("unquantized", "dbias")
ACTIVATIONS = ["relu", "squared_relu", "gelu", "quick_gelu", "silu", "sigmoid", "tanh"]

# Between them, these have every opcode.
PRIMITIVES = {
    "to_bfloat16": (1, lambda x: ops.cast(x, "bfloat16")),
    "to_float16": (1, lambda x: ops.cast(x, "float16")),
    **{name: (1, getattr(ops, name)) for name in ("neg", "abs", "exp", "tanh", "sigmoid")},
    **{name: (2, getattr(ops, name)) for name in ("minimum", "maximum")},
    **{name: (3, getattr(ops, name)) for name in ("fma", "where")},
    **{
        name: (2, getattr(operator, name))
        for name in ("add", "sub", "mul", "truediv", "lt", "le", "eq", "ne")
    },
}
OPERATIONS = PRIMITIVES | {
    "clamp": (3, ops.clamp),
    "swiglu": (2, ops.swiglu),
    **{name: (1, getattr(ops, name)) for name in ("relu", "gelu", "dgelu", "dsilu")},
}
NUMBERS = st.sampled_from([0.5, -3.0, 0.1, 1.0, 0.0, -0.0, 1e-40, 7e4, np.inf, np.nan])


class Function(NamedTuple):
    """Each step appends a value, from values counted back from the latest.

    Every input counts, so the shape is that of them all. Those that the result would not read join
    an operand of the last step, which leaves other operands, and the ending, as they were drawn.
    """

    constants: list
    steps: list

    def __call__(self, *arguments):
        values = [*self.constants, *arguments]
        reads = [set() for _ in self.constants] + [{index} for index in range(len(arguments))]
        steps = [(*OPERATIONS[name], distances) for name, distances in self.steps]
        steps = steps or [(1, lambda x: x, (0,))]
        for step, (count, operation, distances) in enumerate(steps, 1):
            positions = [~distance % len(values) for distance in distances[:count]]
            operands = [ops.cast(values[position], "float32") for position in positions]
            reads.append(set().union(*(reads[position] for position in positions)))
            for index, argument in enumerate(arguments):
                if step == len(steps) and index not in reads[-1]:
                    operands[0] = ops.where(1, operands[0], argument)
            values.append(operation(*operands))
        return values[-1]


functions = st.builds(
    Function,
    st.lists(NUMBERS, max_size=2),
    st.lists(
        st.tuples(
            st.sampled_from(list(OPERATIONS)),
            st.tuples(st.integers(0, 1), st.integers(0, 9), st.integers(0, 9)),
        ),
        max_size=8,
    ),
)


def for_examples(device, on_cpu, on_gpu):
    """Runs a function of hypothesis's `data` at once.

    On a GPU each program costs a compile, so there are few, and a failure is not shrunk.
    """
    on_host = device.name == "cpu"
    count = (on_cpu if on_host else on_gpu) * settings().max_examples // 150
    chosen = settings(
        max_examples=max(count, 1), phases=list(Phase) if on_host else [Phase.generate]
    )
    return lambda check: chosen(given(data=st.data())(check))()


class Placed(NamedTuple):
    """An input, and how it lies in memory: `order` lists its axes, outermost first."""

    values: object
    order: tuple = ()
    offset: int = 0
    gap: int = 0

    def on(self, device):
        if not isinstance(self.values, np.ndarray):
            return self.values
        order = self.order or tuple(range(self.values.ndim))
        stored = self.values.transpose(order)
        array = Guarded.holding(device, stored, offset=self.offset, gap=self.gap).array
        back = np.argsort(order).tolist()
        return array.transpose(back) if device.name == "cpu" else array.permute(back)


@st.composite
def placed(draw, values):
    axes = range(values.ndim)
    order = draw(st.permutations(axes)) if draw(st.integers(0, 3)) == 3 else axes
    return Placed(values, tuple(order), draw(strategies.offsets), draw(strategies.gaps))


@st.composite
def inputs_around(draw, x):
    """x among up to three numbers and arrays that broadcast to it."""
    inputs = [draw(placed(x))]
    for _ in range(draw(st.integers(0, 3))):
        if draw(st.integers(0, 3)) == 3:
            inputs.append(Placed(draw(NUMBERS)))
            continue
        shape = [1 if draw(st.integers(0, 2)) == 2 else size for size in x.shape]
        shape = tuple(shape[draw(st.integers(0, x.ndim)) :])
        dtype = draw(st.just(x.dtype) | strategies.dtypes)
        values = cases.random_values(shape or (1,), dtype, draw(strategies.seeds), "normal")
        inputs.append(draw(placed(values.reshape(shape))))
    return draw(st.permutations(inputs))


@st.composite
def arrays(draw, shape):
    dtype, seed, flavour = map(draw, (strategies.dtypes, strategies.seeds, strategies.flavours))
    return cases.random_values(shape, dtype, seed, flavour)


@st.composite
def shapes_to_permute(draw):
    """Up to six axes, of which two may be long."""
    sizes = draw(st.lists(st.sampled_from([1, 2, 2, 3, 4, 5]), max_size=4))
    sizes += [draw(strategies.sizes) for _ in range(draw(st.sampled_from([2, 2, 2, 1])))]
    while np.prod(sizes) > 300_000:
        sizes.pop(0)
    return tuple(draw(st.permutations(sizes)))


def split_inputs(device, inputs):
    """For the spec, and for the kernels."""
    inputs = [item if isinstance(item, Placed) else Placed(item) for item in inputs]
    return [item.values for item in inputs], [item.on(device) for item in inputs]


def check_array_result(device, op, arguments, want, out_offset, **options):
    def call(**plan):
        out = Guarded(device, want.shape, want.dtype, offset=out_offset)
        assert getattr(bq, op)(*arguments, out=out.array, **options, **plan) is out.array
        return out

    for kernel, out in each_kernel(device, op, call):
        assert_same_bits(out.read(), want, f"{kernel.name}, {want.shape}")


def check_transpose(device, x, axes=None, *, out_offset=0, threads=None):
    (values,), (source,) = split_inputs(device, [x])
    want = spec.transpose(values, axes)
    check_array_result(device, "transpose", (source, axes), want, out_offset, threads=threads)


def check_transpose_fused(device, f, inputs, axes=None, *, out_offset=0, threads=None, **options):
    values, sources = split_inputs(device, inputs)
    want = spec.transpose_fused(f, values, axes, **options)
    arguments = f, sources, axes
    check_array_result(
        device, "transpose_fused", arguments, want, out_offset, threads=threads, **options
    )


def after_the_call(result, field):
    """What a poisoned buffer should hold: a group's spare capacity is left alone."""
    expected = getattr(result, field).copy()
    if isinstance(result, spec.Grouped) and field in ("data", "scales", "unquantized"):
        spare = np.ones(expected.shape, bool)
        if field == "unquantized":
            for member in result.partition.split(spare, result.member_shapes()):
                member[...] = False
        else:
            spare[: (result.data_offsets if field == "data" else result.scale_offsets)[-1]] = False
        expected[spare] = np.full(expected.itemsize, POISON, np.uint8).view(expected.dtype)[0]
    return expected


def poisoned_like(device, wanted, offset=0):
    """An `out` for these results, and the guarded buffers of each."""
    grouped = isinstance(wanted[0], spec.Grouped)
    shared = poisoned(device, wanted[0], SHARED_FIELDS * grouped, 0)
    shared |= poisoned(device, wanted[0], EXTRAS, offset)
    buffers = [
        poisoned(device, q, PAYLOAD, offset)
        | poisoned(device, q, GROUP_FIELDS * grouped, 0)
        | shared
        for q in wanted
    ]
    out = tuple(map(with_arrays, wanted, buffers))
    for q in out if not grouped else ():
        vars(q).update({field: buffer.array for field, buffer in shared.items()})
    return out if len(out) == 2 else out[0], buffers


def check_quantize_fused(device, f, inputs, recipe, *, out_offset=0, threads=None, **options):
    values, sources = split_inputs(device, inputs)
    wanted = as_tuple(spec.quantize_fused(f, values, recipe, **options))
    options = {k: device.put(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}

    def call(**plan):
        out, buffers = poisoned_like(device, wanted, out_offset)
        bq.quantize_fused(f, sources, recipe, out=out, threads=threads, **options, **plan)
        return buffers

    for kernel, buffers in each_kernel(device, "quantize_fused", call):
        for want, fields in zip(wanted, buffers, strict=True):
            for field, buffer in reversed(fields.items()):
                what = f"{kernel.name}, {want}, {field}"
                assert_same_bits(buffer.read(), after_the_call(want, field), what)


def draw_placement(data):
    return {"out_offset": data.draw(strategies.offsets), "threads": data.draw(strategies.threads)}


def random_bits(shape, itemsize):
    raw = np.random.default_rng(0).integers(256, size=(*shape, itemsize), dtype=np.uint8)
    return raw.view(f"i{itemsize}").reshape(shape)


def check_a_random_transpose(device, data):
    x = random_bits(data.draw(shapes_to_permute()), data.draw(st.sampled_from([1, 2, 4, 8])))
    axes = data.draw(st.none() | st.permutations(range(x.ndim)))
    check_transpose(device, data.draw(placed(x)), axes, **draw_placement(data))


def check_a_random_fused_transpose(device, data):
    x = data.draw(shapes_to_permute().flatmap(arrays))
    axes = data.draw(st.none() | st.permutations(range(x.ndim)))
    f, inputs = data.draw(functions), data.draw(inputs_around(x))
    dtype = data.draw(st.none() | strategies.dtypes)
    check_transpose_fused(device, f, inputs, axes, dtype=dtype, **draw_placement(data))


def check_a_random_fused_quantization(device, data):
    recipe = data.draw(strategies.recipes)
    options = data.draw(strategies.options(recipe))
    leading = data.draw(st.sampled_from([(), (), (), (2,), (3, 1, 2)]))
    rows, cols = data.draw(strategies.sizes) // int(np.prod(leading)), data.draw(strategies.sizes)
    x = data.draw(arrays((*leading, *strategies.fit_to_hadamard(rows, cols, options))))
    options |= {name: data.draw(st.booleans()) for name in EXTRAS} | draw_placement(data)
    check_quantize_fused(
        device, data.draw(functions), data.draw(inputs_around(x)), recipe, **options
    )


def check_a_fused_group(device, data, group):
    x, recipe, options, _ = group
    has_one_width = not isinstance(options.get("group_cols"), np.ndarray)
    options |= {"unquantized": data.draw(st.booleans()), "grouped": True} | draw_placement(data)
    options["dbias"] = has_one_width and data.draw(st.booleans())
    check_quantize_fused(
        device, data.draw(functions), data.draw(inputs_around(x)), recipe, **options
    )


def any_primitive(which, a, b, c):
    """One program for them all, so that a GPU compiles it once."""
    result = a
    for index, (count, operation) in enumerate(PRIMITIVES.values()):
        result = ops.where(which == index, operation(*(a, b, c)[:count]), result)
    return result


def hard_operands():
    """Every triple of special values, then floats of every size and near every seam."""
    special = [0, 1e-45, 2.0**-126, 2.0**-25, 1, 1 + 2.0**-8, 65520, 3.4e38, np.inf, np.nan]
    special = np.array(special, np.float32)
    special = np.concatenate([special, -special, np.array([0x7F800001], "u4").view(np.float32)])
    triples = [grid.ravel() for grid in np.meshgrid(special, special, special)]
    rng = np.random.default_rng(0)
    seams = cases.nudged([0.5, 1, 9.01, 20, 87.33, 87.68, 88, 88.72284, 103.97208], 40).ravel()
    steps = cases.nudged((np.arange(152) + 0.5) * np.log(2), 2).ravel()
    spread = rng.standard_normal(30_000, np.float32) * 2 ** rng.uniform(-4, 6, 30_000).astype("f4")
    a = np.concatenate([seams, -seams, steps, -steps, spread, random_bits((20_000,), 4).view("f4")])
    b = rng.permutation(a)
    with np.errstate(all="ignore"):
        c = -a * b  # which only a fused multiply-add tells from the exact product
    return [np.concatenate(pair) for pair in zip(triples, (a, b, c), strict=True)]


def check_every_primitive(device):
    operands = hard_operands()
    _, sources = split_inputs(device, operands)
    for index, (count, operation) in enumerate(PRIMITIVES.values()):
        want = spec.evaluate(operation, operands[:count])
        check_array_result(device, "transpose_fused", (any_primitive, (index, *sources)), want, 0)
