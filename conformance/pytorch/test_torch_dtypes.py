"""Views as torch's own dtypes, and FP8 block outputs as the operands of torch._scaled_mm."""

import numpy as np
import pytest

import blockquant_spec as spec
from blockquant_spec.casts.quantize import scale_matrix
from blockquant_spec.testing import assert_within_bound

torch = pytest.importorskip("torch")

import blockquant.torch as bt  # noqa: E402
from support.torch_results import assert_same, host, randn  # noqa: E402

LINES = {"recipe": "fp8_1x128", "scale_layout": "mn_major"}
FREE_LINES = LINES | {"recipe": "fp8_1x128:fp32"}
TILES = {"recipe": "fp8_128x128"}
PRODUCTS = {
    "forward": (LINES, TILES),
    "tiles on the left": (TILES, LINES),
    "weight gradient": (LINES | {"direction": "transpose"},) * 2,
    "free scales": (FREE_LINES, {"recipe": "fp8_128x128:fp32", "direction": "transpose"}),
}
M, N, K = 256, 384, 1024

# From the DeepSeek-V3 report (arXiv 2412.19437v2, section 3.5.2): Hopper aligns 32 FP8 products to
# the largest exponent, truncates each to 14 bits (13 after the first), and accumulates in 14 too.
# Our assumptions: the accumulator is aligned and truncated like a product; a product's exponent is
# the sum of its factors', with -6 for a subnormal E4M3; sums move to float32 after each block.
TERMS, KEPT_BITS, LEAST_NORMAL = 32, 13, 2.0**-6


@pytest.mark.parametrize("recipe", ["mxfp8", "mxfp8_e5m2", "mxint8", "fp8_1x128"])
def test_torch_decodes_the_views_as_the_spec_does(recipe, device):
    x = randn(8, 256, device=device.name)
    q = bt.quantize(x, recipe)
    data, scales = bt.views(q)
    values = data.cpu().float() * scales.cpu().float().repeat_interleave(q.recipe.block, 1)
    unit = 2.0**-6 if recipe == "mxint8" else 1
    assert_same(values * unit, spec.dequantize(spec.quantize(host(x), recipe)))


def test_torchao_decodes_the_float4_view_as_the_spec_does():
    kernels = pytest.importorskip("torchao.prototype.mx_formats.kernels")
    x = randn(8, 64)
    q = bt.quantize(x, "nvfp4:torchao", decode_scale=1.0)
    data, scales = bt.views(q)
    assert (data.dtype, scales.dtype) == (torch.float4_e2m1fn_x2, torch.float8_e4m3fn)
    codes = kernels.f4_unpacked_to_f32(kernels.unpack_uint4(data.view(torch.uint8)))
    want = spec.dequantize(spec.quantize(host(x), q.recipe, decode_scale=1.0))
    assert_same(codes * scales.float().repeat_interleave(16, 1), want)


def there_and_back(q):
    storage = (q.direction, q.scale_layout, q.hadamard_signs)
    return bt.from_views(q.recipe, q.shape, *bt.views(q), q.tensor_scale, *storage)


def test_views_go_there_and_back_without_a_copy(device):
    x = randn(32, 75, device=device.name)
    for recipe in spec.RECIPES:
        q = bt.quantize(x, recipe, direction="transpose", hadamard="transpose")
        back = there_and_back(q)
        assert_same(back, q)
        assert back.data.data_ptr() == q.data.data_ptr()
        assert back.scales.data_ptr() == q.scales.data_ptr()


def test_views_compile():
    def decode(x):
        return bt.dequantize(there_and_back(bt.quantize(x, "nvfp4", scale_layout="128x4")))

    x = randn(8, 64)
    run = torch.compile(decode, fullgraph=True, backend="aot_eager")
    assert_same(run(x), spec.dequantize(spec.quantize(host(x), "nvfp4")))


def test_a_view_of_another_format_is_refused():
    views = bt.views(bt.quantize(randn(4, 32), "mxfp8_e5m2"))
    with pytest.raises(TypeError, match=r"data is torch.float8_e5m2; expected torch.float8_e4m3fn"):
        bt.from_views("mxfp8", (4, 32), *views)


def operands(product, integers, device):
    """Both operands on the device, and the spec's. Every block has a magnitude of its own."""
    rng = np.random.default_rng(0)
    ours, theirs = [], []
    for lines, options in zip((M, N), PRODUCTS[product], strict=True):
        values = rng.integers(-7, 8, (lines, K)) if integers else rng.standard_normal((lines, K))
        height = 128 if spec.recipe(options["recipe"]).square else 1
        magnitudes = 2.0 ** rng.integers(-3, 4, (lines // height, K // 128))
        x = (values * magnitudes.repeat(height, 0).repeat(128, 1)).astype(np.float32)
        x = np.ascontiguousarray(x.T if "direction" in options else x)
        ours.append(bt.quantize(torch.from_numpy(x).to(device), **options))
        theirs.append(spec.quantize(x, **options))
    return ours, theirs


def hopper_allowance(qa, qb):
    """The most that truncation, as modelled above, can add to the error of each element.

    The spec's bound covers the float32 sums over blocks.
    Within a block no term or sum exceeds the total of one sign, whatever the order.
    """
    codes = [q.recipe.element.decode(q.codes()).astype(np.float64) for q in (qa, qb)]
    scales = [scale_matrix(q).repeat(q.geometry.lines_per_scale, 0) for q in (qa, qb)]
    truncations = 128 // TERMS * (TERMS + 2)
    allowance = 0
    for block in range(qa.geometry.blocks):
        a, b = (side[:, 128 * block : 128 * (block + 1)] for side in codes)
        magnitude = np.maximum(abs(a), LEAST_NORMAL) @ np.maximum(abs(b), LEAST_NORMAL).T
        reach = magnitude - (abs(a) @ abs(b).T - abs(a @ b.T)) / 2
        allowance += reach * np.outer(*(side[:, block] for side in scales))
    unit = truncations * 2.0**-KEPT_BITS
    return allowance * unit / (1 - unit)  # the errors may themselves enlarge a sum


def check_product(scaled_mm, product, integers, device):
    ours, theirs = operands(product, integers, device)
    arguments = bt.scaled_mm_operands(*ours)
    buffers = [q.data for q in ours] + [q.scales for q in ours]
    assert [tensor.data_ptr() for tensor in arguments] == [tensor.data_ptr() for tensor in buffers]
    result = host(scaled_mm(*arguments, out_dtype=torch.float32))
    exact = spec.scaled_matmul(*theirs)
    # Integers up to 7 become codes 64 times as large, and 128 * 7 * 7 < 2^13: nothing is truncated.
    if not integers:
        allowance = hopper_allowance(*theirs)
        share = (abs(result - exact) / allowance).max()
        print(f"{product}: the largest error is {share:.4f} of the allowance")
        exact.bound = exact.bound + allowance
    assert_within_bound(result, exact)


@pytest.mark.parametrize("integers", [True, False], ids=["integers", "normal"])
@pytest.mark.parametrize("product", PRODUCTS)
def test_block_outputs_feed_scaled_mm(product, integers, gpu):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("torch._scaled_mm takes blocks of 128 only on a Hopper GPU")
    if tuple(map(int, torch.version.cuda.split("."))) < (12, 9):
        pytest.skip("torch._scaled_mm takes blocks of 128 only with CUDA 12.9 or later")
    check_product(torch._scaled_mm, product, integers, gpu.name)


def modelled_scaled_mm(a, b, a_scales, b_scales, out_dtype):
    """torch's rules for shapes and strides, and then the sums of our model of Hopper."""
    meta = [tensor.to("meta") for tensor in (a, b, a_scales, b_scales)]
    assert torch._scaled_mm(*meta, out_dtype=out_dtype).shape == (M, N)
    codes, scales = [], []
    for data, scale in ((a, a_scales), (b.t(), b_scales.t())):
        lines, blocks = len(data), K // 128
        rules = {(lines, blocks): (1, lines), (lines // 128, blocks): (blocks, 1)}
        assert data.stride() == (K, 1) and scale.stride() == rules[scale.shape]
        codes.append(data.float())
        scales.append(scale.repeat_interleave(lines // len(scale), 0))

    def binade(values):
        return (values.view(torch.int32) & 0x7F80_0000).view(torch.float32)

    def truncate(values, binades):
        step = binades.clamp(min=2.0**-100) * 2.0**-KEPT_BITS
        return (values / step).trunc() * step

    result = torch.zeros(M, N)
    for block in range(K // 128):
        total = torch.zeros(M, N)
        for start in range(128 * block, 128 * (block + 1), TERMS):
            x, y = (side[:, start : start + TERMS] for side in codes)
            top_x, top_y = (binade(side).clamp(min=LEAST_NORMAL) for side in (x, y))
            top = torch.maximum((top_x[:, None] * top_y).amax(2), binade(total))
            total = truncate(total, top) + truncate(x[:, None] * y, top[..., None]).sum(2)
            total = truncate(total, binade(total))
        result += total * torch.outer(*(side[:, block] for side in scales))
    return result


@pytest.mark.parametrize(
    ("product", "integers"), [*((name, True) for name in PRODUCTS), ("forward", False)]
)
def test_block_outputs_feed_a_model_of_scaled_mm(product, integers):
    check_product(modelled_scaled_mm, product, integers, "cpu")


def test_the_allowance_does_not_hide_one_wrong_scale():
    def spoiled(a, b, a_scales, b_scales, out_dtype):
        a_scales[5, a_scales[5].argmax()] *= 2
        return modelled_scaled_mm(a, b, a_scales, b_scales, out_dtype)

    with pytest.raises(AssertionError, match=r"outside the bound. The first is at \[5,"):
        check_product(spoiled, "forward", False, "cpu")


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((128, 512), {"recipe": "mxfp8"}, "qa's recipe is mxfp8"),
        ((128, 512), {"recipe": "fp8_1x128"}, "scale_layout 'mn_major'"),
        ((128, 512), LINES | {"direction": "col"}, "expected direction 'row' or 'transpose'"),
        ((126, 512), LINES, "qa has 126 lines; expected a multiple of 4"),
        ((128, 384), TILES, "qa has 3 blocks"),
        ((128, 512), TILES, "both have 128x128 blocks"),
        ((128, 256), LINES, "block axes of one length"),
        ((128, 512), LINES | {"hadamard": "row"}, "the same hadamard_signs"),
    ],
)
def test_operands_that_scaled_mm_would_misread_are_refused(shape, options, message):
    qa, qb = bt.quantize(randn(*shape), **options), bt.quantize(randn(128, 512), **TILES)
    with pytest.raises(ValueError, match=message):
        bt.scaled_mm_operands(qa, qb)
