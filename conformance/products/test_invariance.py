"""At real sizes, a row's bits depend neither on the batch, nor on N, nor on the run."""

import numpy as np
import pytest

import blockquant as bq
import blockquant_spec as spec
from support.devices import assert_same_bits
from support.products.product_cases import PLANS, runs_here

BATCHES = [1, 2, 8, 9, 16, 17, 32, 33, 64, 65, 128, 177, 256, 1000, 4096]


def quantized(w, name, whole=None):
    """A shard keeps the tensor scale of the whole."""
    if name == "int4":
        return bq.quantize_int4(w.cpu()).to(w.device)
    return bq.quantize(w, name, **{"amax": whole.tensor_scale} if name == "nvfp4" and whole else {})


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4", "mxfp8", "int4"])
@pytest.mark.parametrize(("n", "k"), [(4096, 14336), (14336, 4096)])
def test_a_row_keeps_its_bits(gpu, name, n, k):
    torch = gpu.torch
    torch.manual_seed(0)
    w, x = (torch.randn(rows, k, device="cuda", dtype=torch.bfloat16) for rows in (n, 4096))
    q = quantized(w, name)
    packed = bq.prepack(q)
    y = bq.matmul(x, packed, dtype="float32")
    want = spec.matmul(
        x[-2:], quantized(w[-32:], name, q), dtype="float32", recipe=bq.matmul_recipe(x)
    )
    assert_same_bits(gpu.get(y[-2:, -32:]), want, "the last rows")

    for m in BATCHES:
        assert torch.equal(bq.matmul(x[-m:], packed, dtype="float32"), y[-m:]), f"M = {m}"
    for plan in (plan for plan in PLANS if runs_here(plan, x[:400], packed)):
        assert torch.equal(bq.matmul(x[:400], packed, dtype="float32", plan=plan), y[:400]), plan
    for first, last in [(0, n // 8), (n // 2, n), (1001, 1100)]:
        shard = bq.prepack(quantized(w[first:last], name, q))
        for m in (1, 64, 4096):
            assert torch.equal(bq.matmul(x[:m], shard, dtype="float32"), y[:m, first:last]), (
                first,
                last,
                m,
            )


@pytest.mark.parametrize("kind", ["bfloat16", "float32", "misaligned", "experts"])
@pytest.mark.parametrize("m", [1, 16, 200])
def test_a_chain_of_overlapping_launches_reads_finished_results(gpu, m, kind):
    """Each product may start before the one that writes its x, or the prepacking, has ended."""
    torch = gpu.torch
    torch.manual_seed(0)
    w, options = torch.randn(2, 2048, 2048, device="cuda") / 45, {}
    q = bq.quantize(w[0], "mxfp4")
    if kind == "experts":
        q, options = bq.quantize_grouped(w, "mxfp4"), {"group_rows": gpu.put([m // 2, m - m // 2])}
    dtype, first = torch.float32 if kind == "float32" else torch.bfloat16, int(kind == "misaligned")
    start = torch.randn(m, 2048 + first, device="cuda", dtype=dtype)

    def chain(between):
        x, spare = start.clone()[:, first:], torch.empty_like(start)[:, first:]
        packed = bq.prepack(q)
        for layer in range(24):
            x, spare = bq.matmul(x, q if layer % 5 == 4 else packed, out=spare, **options), x
            between()
        return x

    want = chain(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = chain(lambda: None)
    for _ in range(20):
        graph.replay()
        assert torch.equal(got, want)
    assert np.isfinite(gpu.get(want).astype(np.float32)).all()
