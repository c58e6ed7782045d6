"""`bt.matmul`, and records as torch's own containers."""

import io

import numpy as np
import pytest

import blockquant as bq
import blockquant_spec as spec
from support.records import RECORDS, assert_same_record

torch = pytest.importorskip("torch")
from torch.utils import _pytree as pytree  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

import blockquant.torch as bt  # noqa: E402

WEIGHTS = {
    "nvfp4": lambda w: bq.quantize(w[0], "nvfp4", scale_layout="128x4"),
    "transposed": lambda w: bq.quantize(w[0].T, "mxfp8", direction="col"),
    "int4": lambda w: bq.quantize_int4(w[0].cpu(), group_size=32).to(w.device),
    "experts": lambda w: bq.quantize_grouped(w, "nvfp4"),
    "listed": lambda w: bq.quantize_grouped(w.flatten(0, 1), "nvfp4_per_row", group_rows=[40] * 3),
}
each_kind = pytest.mark.parametrize("kind", WEIGHTS)
each_form = pytest.mark.parametrize("form", [bq.prepack, lambda q: q], ids=["packed", "unpacked"])


def noise(device, *shape, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(len(shape))
    return torch.randn(shape, generator=generator).to(device.name, dtype)


def operands(device, kind, dtype=torch.bfloat16):
    q = WEIGHTS[kind](noise(device, 3, 40, 96))
    is_experts = isinstance(q, bq.Grouped)
    bias = noise(device, 3, 40, dtype=dtype) if is_experts else noise(device, 40, dtype=dtype)
    counts = torch.tensor([4, 0, 5], device=device.name) if is_experts else None
    return noise(device, 2, 5, 96, dtype=dtype), q, bias, counts


class Recorder(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.blockquant.matmul.default:
            self.args = args
        return operator(*args, **(kwargs or {}))


@each_kind
@each_form
def test_it_gives_the_specs_bytes_and_passes_opcheck(device, kind, form):
    x, q, bias, counts = operands(device, kind)
    w = form(q)
    for value in (bt.quantize(x, "mxfp8"), x.requires_grad_()):
        want = spec.matmul(value, q, bias, recipe=bq.matmul_recipe(x), group_rows=counts)
        with Recorder() as call:
            y = bt.matmul(value, w, bias, group_rows=counts)
        assert y.detach().cpu().view(torch.int16).numpy().tobytes() == want.tobytes()
    torch.library.opcheck(torch.ops.blockquant.matmul.default, call.args)


@each_kind
@each_form
def test_gradients_are_those_of_the_decoded_weights(device, kind, form):
    x, q, bias, counts = operands(device, kind, torch.float32)
    decode = spec.dequantize_int4 if kind == "int4" else spec.dequantize
    dense = torch.from_numpy(decode(q)).to(x.device)
    inputs = x.requires_grad_(), bias.requires_grad_()
    if counts is None:
        want = x @ (dense if kind == "transposed" else dense.T) + bias
    else:
        rows, dense = x.flatten(0, 1), dense.view(3, 40, 96)
        parts = rows[:4] @ dense[0].T + bias[0], rows[4:9] @ dense[2].T + bias[2], rows[9:, :40] * 0
        want = torch.cat(parts).view(2, 5, 40)
    dy = noise(device, 2, 5, 40, dtype=torch.float32)
    got = torch.autograd.grad(bt.matmul(x, form(q), bias, group_rows=counts), inputs, dy)
    torch.testing.assert_close(got, torch.autograd.grad(want, inputs, dy))


@pytest.mark.parametrize("kind", ["nvfp4", "int4", "experts"])
@each_form
def test_one_compiled_graph_takes_any_rows(device, kind, form):
    x, q, bias, counts = operands(device, kind)
    w = form(q)

    def both(x, w, bias, counts):
        quantized = bt.matmul(bt.quantize(x, "nvfp4"), w, bias, torch.float32, group_rows=counts)
        return bt.matmul(x, w, bias, group_rows=counts), quantized

    torch.compiler.reset()
    compiled = torch.compile(both, fullgraph=True, dynamic=True, backend="aot_eager")
    # These sizes are no other tensor's, so that the compiler does not take any two for the same.
    compiled(noise(device, 11, 13, 96), w, bias, counts)
    with torch.compiler.set_stance("fail_on_recompile"):
        x = noise(device, 4, 7, 96)
        got = compiled(x, w, bias, counts)
    torch.testing.assert_close(got, both(x, w, bias, counts), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["nvfp4", "experts"])
def test_a_captured_graph_reads_new_inputs(gpu, kind):
    x, q, bias, counts = operands(gpu, kind)
    w, graph = bq.prepack(q), torch.cuda.CUDAGraph()
    bt.matmul(x, w, bias, group_rows=counts)
    with torch.cuda.graph(graph):
        y = bt.matmul(x, w, bias, group_rows=counts)
    x.neg_()
    if counts is not None:
        counts.copy_(counts.roll(1))
    graph.replay()
    assert torch.equal(y, bq.matmul(x, q, bias, group_rows=counts))


def test_an_exported_program_holds_only_unpacked_weights():
    x, q = torch.randn(3, 64), bt.quantize(torch.randn(8, 64), "nvfp4")

    class Layer(torch.nn.Module):
        def __init__(self, w):
            super().__init__()
            self.w = w

        def forward(self, x):
            return bt.matmul(x, self.w)

    file = io.BytesIO()
    torch.export.save(torch.export.export(Layer(q), (x,)), file)
    file.seek(0)
    assert torch.equal(torch.export.load(file).module()(x), bq.matmul(x, q))
    with pytest.raises(TypeError, match="an exported program cannot hold them"):
        torch.export.export(Layer(bq.prepack(q)), (x,))


def test_freed_weights_are_not_mistaken_for_new_ones_at_their_address():
    x = torch.randn(2, 64)
    for _ in range(8):
        q = bq.quantize(torch.randn(8, 64), "nvfp4")
        assert torch.equal(bt.matmul(x, bq.prepack(q)), bq.matmul(x, q))


def test_int4_weights_whose_leaves_became_tensors():
    x, weights = torch.ones(2, 96), RECORDS["int4"]
    assert torch.equal(
        bq.matmul(x, pytree.tree_map(torch.as_tensor, weights)), bq.matmul(x, weights)
    )


def test_errors():
    q = bq.quantize(torch.ones(8, 64), "nvfp4")
    with pytest.raises(ValueError, match="expected the same K"):
        bt.matmul(torch.ones(2, 32), q)
    with pytest.raises(TypeError, match="x is a ndarray"):
        bt.matmul(np.ones((2, 64), np.float32), q)
    with pytest.raises(TypeError, match="the weights are a Tensor"):
        bt.matmul(torch.ones(2, 64), torch.ones(8, 64))
    with pytest.raises(TypeError, match="group_rows is 2"):
        bt.matmul(torch.ones(2, 64), q, group_rows=2)


def test_torch_loads_records_with_its_default_safety(device, tmp_path):
    bq.save_file(RECORDS, tmp_path / "w.safetensors")
    tensors = bt.load_file(tmp_path / "w.safetensors", device.name)
    assert isinstance(tensors["nvfp4"].tensor_scale, torch.Tensor)
    for records in (RECORDS, tensors):
        torch.save(records | {"packed": bq.prepack(records["experts"])}, tmp_path / "w.pt")
        loaded = torch.load(tmp_path / "w.pt", weights_only=True)
        assert_same_record(loaded.pop("packed").unpack(), RECORDS["experts"])
        for name, record in loaded.items():
            assert_same_record(record, RECORDS[name])
            assert type(record.data) is type(records[name].data)


@pytest.mark.parametrize("record", RECORDS.values(), ids=RECORDS)
def test_records_are_pytrees(record):
    leaves, structure = pytree.tree_flatten({"w": record})
    assert leaves[0] is record.data
    assert pytree.treespec_loads(pytree.treespec_dumps(structure)) == structure
    assert_same_record(pytree.tree_unflatten(leaves, structure)["w"], record)
    assert pytree.tree_map(lambda leaf: leaf.shape, record).scales == record.scales.shape
    assert pytree.keystr(pytree.tree_leaves_with_path(record)[1][0]) == ".scales"
