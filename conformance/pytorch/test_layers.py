"""`bt.Linear` and `bt.quantize_model`, on plain torch modules."""

import copy
import io

import pytest

import blockquant as bq
import blockquant_spec as spec

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

import blockquant.torch as bt  # noqa: E402
from blockquant.torch.records import tensor_of  # noqa: E402
from support.paths import run_python  # noqa: E402
from support.training import batch, network, train  # noqa: E402


def assert_equal(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, check_device=False)


def reloaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("recipe", ["nvfp4", "mxfp8", "int4_g32"])
def test_a_packed_layer_gives_the_specs_bytes(device, recipe, dtype):
    layer, x = network().to(device.name, dtype)[0], batch(0).to(device.name, dtype)
    weight = layer.weight.detach()
    q = (
        spec.quantize_int4(weight, group_size=32)
        if "int4" in recipe
        else spec.quantize(weight, recipe)
    )
    want = tensor_of(spec.matmul(x, q, layer.bias, recipe=bq.matmul_recipe(x)))
    assert bt.quantize_model(layer, recipe) is layer
    assert isinstance(layer, bt.Linear)
    assert [name for name, _ in layer.named_parameters()] == ["bias"]
    assert_equal(layer(x), want)
    with torch.inference_mode():
        assert_equal(layer(x), want)
        assert_equal(bt.Linear.from_quantized(q.to(device.name), layer.bias)(x), want)
    decode = spec.dequantize_int4 if "int4" in recipe else spec.dequantize
    assert_equal(layer.weight + 0, tensor_of(decode(q)).to(dtype))


def test_a_packed_weight_is_read_only_and_costs_nothing_to_look_at(monkeypatch):
    layer = bt.quantize_model(network())[0].half()
    for write in (
        lambda w: w.zero_(),
        lambda w: w.data.add_(1),
        lambda w: torch.neg(w, out=w),
        lambda w: setattr(w, "data", w + 1),
        lambda w: w.__setitem__(0, 0),
        lambda w: w.T[:10].zero_(),
        lambda w: w.chunk(2)[1].zero_(),
    ):
        with pytest.raises(RuntimeError, match="quantized weights, which are frozen"):
            write(layer.weight)
    assert layer.weight.T[3:].tolist() == layer.decoded().T[3:].tolist()
    assert_equal(copy.deepcopy(layer.weight), reloaded(layer.weight))
    monkeypatch.setattr(type(layer), "decoded", None)
    assert (layer.weight.data.shape, layer.weight.dtype) == ((80, 96), torch.float16)


@pytest.mark.parametrize("recipe", ["nvfp4", "int4"])
def test_state_dicts_copies_and_pickles(device, recipe):
    model, x = bt.quantize_model(network().to(device.name), recipe), batch(0).to(device.name)
    other = bt.quantize_model(network(seed=1).to(device.name), "mxfp8")
    want, state = model(x), reloaded(model.state_dict(), weights_only=True, map_location="cpu")
    assert not torch.equal(other(x), want)
    other.load_state_dict(state)
    for clone in (other, copy.deepcopy(model), reloaded(model, weights_only=False)):
        assert_equal(clone(x), want)
        assert_equal(clone.state_dict(), model.state_dict())

    with pytest.raises(RuntimeError, match=r"0\.weight is dense, but the layer holds only packed"):
        model.load_state_dict(network().state_dict(), strict=False)
    with pytest.raises(RuntimeError, match=r"size mismatch for 0\.weight"):
        network().load_state_dict(state, strict=False)
    with pytest.raises(RuntimeError, match=r"Missing key.*0\.packed\.0\.description"):
        model.load_state_dict({})
    with pytest.raises(RuntimeError, match=r"0\.packed\.0 cannot be loaded: .*'scales' is missing"):
        model.load_state_dict({k: v for k, v in state.items() if k != "0.packed.0.scales"})
    with pytest.raises(RuntimeError, match=r"it has shape \(96, 80\); expected \(80, 96\)"):
        model[0].packed.load_state_dict(model[2].packed.state_dict())


@pytest.mark.parametrize("recipe", ["nvfp4", "int4"])
def test_a_model_moves_between_devices(gpu, recipe):
    model, x = bt.quantize_model(network(), recipe), batch(0)
    on_cpu = model(x)
    assert_equal(model.cuda()(x.cuda()), bt.quantize_model(network().cuda(), recipe)(x.cuda()))
    assert_equal(model.to("cpu")(x), on_cpu)
    matrix = model[0].packed[0]
    matrix.packed = matrix.packed.cuda()
    with pytest.raises(RuntimeError, match="packed for another kind of device"):
        model(x.cuda())


def test_a_packed_model_compiles_and_passes_gradients(device):
    model, x = bt.quantize_model(network().to(device.name)), batch(0).to(device.name)
    torch.compiler.reset()
    results = []
    for run in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        y = run(x.requires_grad_())
        results.append((y, *torch.autograd.grad(y.square().sum(), (x, model[0].bias))))
    assert_equal(*results)
    assert all(gradient.any() for gradient in results[0])


def test_patterns_and_rules_choose_the_layers():
    names = ["q", "k", "v", "up", "down", "tied", "lora_A"]
    model = nn.ModuleDict({name: nn.Linear(32, 32) for name in names})
    model["embedding"], model["attention"] = nn.Embedding(32, 32), nn.MultiheadAttention(32, 2)
    model["embedding"].weight = model["tied"].weight
    rules = {"re:^[qk]$": "mxfp8", "k": "mxfp4", "v": "dense"}
    with pytest.warns(UserWarning, match="the rule 'k' took none of the layers"):
        bt.quantize_model(model, "nvfp4", exclude=["up"], rules=rules)
    recipes = {
        name: layer.packed[0].weights().recipe.name
        for name, layer in model.named_modules()
        if isinstance(layer, bt.Linear)
    }
    assert recipes == {"q": "mxfp8", "k": "mxfp8", "down": "nvfp4"}
    bt.quantize_model(model, include=["up"])
    assert isinstance(model["up"], bt.Linear)
    assert not isinstance(model["v"], bt.Linear)


def test_a_subclass_is_quantized_only_if_it_is_a_linear_map():
    class Spelled(nn.Linear):
        def forward(self, x):
            return x @ self.weight.T + self.bias

    class Scaled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    class Then(nn.Linear):
        def forward(self, x):
            return self.then(self, super().forward(x))

    others = [Scaled(32, 32), Then(32, 32), Then(32, 32), Then(32, 32), nn.Linear(32, 32)]
    others[1].then = lambda layer, y: nn.functional.dropout(y, 0.01, layer.training)
    others[2].then = lambda _, y: y.clamp(-60000, 60000)
    others[3].then = lambda _, y: y.float()
    others[4].forward = torch.relu
    model = bt.quantize_model(nn.Sequential(Spelled(32, 32), *others).eval())
    assert [isinstance(layer, bt.Linear) for layer in model] == [True] + [False] * 5


@pytest.mark.parametrize("training", [False, True])
def test_accelerates_hooks_call_the_quantized_layer(training):
    hooks, model = pytest.importorskip("accelerate.hooks"), network()
    hooks.add_hook_to_module(model[0], hooks.ModelHook())
    got, want = (bt.quantize_model(each, training=training) for each in (model, network()))
    assert_equal(got(batch(0)), want(batch(0)))


def test_a_repeated_call_sees_what_has_changed(device):
    layer, x = bt.quantize_model(network().to(device.name))[0], batch(0).to(device.name)
    with torch.no_grad():
        want = layer(x)
        assert_equal(layer(-x), bq.matmul(-x, layer.packed[0].weights().unpack(), layer.bias))
        with torch.autocast(device.name, torch.bfloat16):
            assert layer(x).dtype == torch.bfloat16
        assert_equal(layer(x), want)
    assert layer(x).requires_grad


def test_a_trained_model_can_be_packed():
    model = bt.quantize_model(bt.quantize_model(network(), training=True))
    assert_equal(model.state_dict(), bt.quantize_model(network()).state_dict())


@torch.no_grad()
def test_bytes_that_move_are_followed():
    model, x = bt.quantize_model(network()), batch(0)
    want, packed = model(x), model[0].packed[0].packed
    old, packed.data = packed.data, packed.data.clone()
    old.zero_()
    assert_equal(model(x), want)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@torch.no_grad()
def test_tracing_and_vmap_see_the_product():
    model = bt.quantize_model(network())
    model(batch(0))
    assert_equal(make_fx(model)(batch(0))(batch(1)), model(batch(1)))
    assert_equal(torch.jit.trace(model, batch(0), check_trace=False)(batch(1)), model(batch(1)))
    assert_equal(torch.vmap(model)(batch(0)), model(batch(0)))


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize("recipe", ["nvfp4", "mxfp8", "fp8_128x128"])
def test_training_does_not_hide_nan_or_inf(device, recipe, value):
    layer = bt.Linear(96, 96, recipe=recipe, device=device.name)
    x, spoiled = batch(0).to(device.name).requires_grad_(), batch(1).to(device.name)
    spoiled[1, 2, 3] = value
    assert layer(spoiled).isnan().all()
    assert all(g.isnan().all() for g in torch.autograd.grad(layer(x), (x, layer.weight), spoiled))
    layer.weight.data[4, 5] = value
    assert layer(x).isnan().all()


@pytest.mark.slow
@pytest.mark.parametrize("training", [False, True])
def test_inductor_gives_the_same_bits(training):
    results = []
    for wrap in (lambda model: model, torch.compile):
        torch.compiler.reset()
        x = batch(0).requires_grad_()
        y = wrap(bt.quantize_model(network()[2], training=training))(x[..., :80])
        results.append((y, *torch.autograd.grad(y, x, batch(1))))
    assert_equal(*results)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"recipe": "nvfp5"}, ValueError, "recipe is 'nvfp5'"),
        ({"rules": {"2": "nvfp5"}}, ValueError, "recipe is 'nvfp5'"),
        ({"rules": ["2"]}, TypeError, "expected a mapping"),
        ({"exclude": ["head"]}, ValueError, "'head' matches no tensor"),
        ({"exclude": ["*"]}, ValueError, "no dense linear layer"),
        ({"recipe": "int4", "training": True}, ValueError, "the recipe for training is 'int4'"),
        ({}, ValueError, r"2\.weight holds NaN or Inf"),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(options, error, message):
    model = network()
    model[2].weight.data[3, 4] = torch.nan
    with pytest.raises(error, match=message):
        bt.quantize_model(model, **options)
    assert type(model[0]) is nn.Linear


# The operands of each recipe's step, as TransformerEngine has the first two.
STEPS = {
    "nvfp4": ("nvfp4", "nvfp4_2d", True),
    "mxfp8": ("mxfp8", "mxfp8", False),
    "mxfp4": ("mxfp4", "mxfp4", True),
    "fp8_128x128": ("fp8_1x128", "fp8_128x128", False),
}


@pytest.mark.parametrize("recipe", STEPS)
def test_a_training_step_gives_the_specs_bytes(device, recipe):
    activations, weights, is_four_bit = STEPS[recipe]
    layer = bt.Linear(96, 80, recipe=recipe, seed=7, device=device.name)
    x, dy = batch(0).to(device.name, torch.bfloat16), batch(1)[..., :80].to(device.name).bfloat16()
    options = {"direction": ("row", "transpose"), "hadamard": "transpose" if is_four_bit else None}
    arithmetic = {"recipe": bq.matmul_recipe(x)}

    def padded(tokens):
        return nn.functional.pad(tokens.flatten(0, 1), (0, 0, 0, 11 * is_four_bit))

    x_rows, x_columns = spec.quantize(padded(x), activations, **options)
    w_rows, w_columns = spec.quantize(layer.weight, weights, direction=("row", "transpose"))
    for step in range(2):
        y = layer(x.requires_grad_())
        dx, dweight, dbias = torch.autograd.grad(y, (x, layer.weight, layer.bias), dy)
        rounding = {"rounding": "stochastic", "seed": 7, "offset": step} if is_four_bit else {}
        dy_rows, dy_columns = spec.quantize(padded(dy), activations, **options, **rounding)
        want = spec.matmul(x_rows, w_rows, layer.bias, **arithmetic)
        assert_equal(y.flatten(0, 1), tensor_of(want)[:21])
        assert_equal(
            dx.flatten(0, 1), tensor_of(spec.matmul(dy_rows, w_columns, **arithmetic))[:21]
        )
        want = spec.matmul(dy_columns, x_columns, dtype="float32", **arithmetic)
        assert_equal(dweight, tensor_of(want))
        torch.testing.assert_close(dbias, dy.float().sum((0, 1)))
    with torch.no_grad():
        assert_equal(layer(x), y)


def test_only_quantized_activations_are_saved(device):
    layer = bt.Linear(256, 64, device=device.name, dtype=torch.bfloat16)
    x, saved = layer.weight.new_ones(128, 256).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        layer(x)
    assert sum(t.nbytes for t in saved if t is not layer.weight) == x.numel() * 9 // 16 + 4


@pytest.mark.parametrize("recipe", ["nvfp4", "mxfp8"])
def test_training_keeps_its_bits_however_it_is_run(device, recipe):
    def fresh():
        return bt.quantize_model(network().to(device.name), recipe, training=True)

    model = fresh()
    losses = train(model, range(4))
    want = model.state_dict()

    for reentrant in (False, True):
        model = fresh()
        train(model, range(4), lambda x, m=model, r=reentrant: checkpoint(m, x, use_reentrant=r))
        assert_equal(model.state_dict(), want)

    model = fresh()
    torch.compiler.reset()
    train(model, range(4), torch.compile(model, fullgraph=True, backend="aot_eager"))
    assert_equal(model.state_dict(), want)

    model, resumed = fresh(), fresh()
    train(model, range(2))
    resumed.load_state_dict(reloaded(model.state_dict()))
    assert train(resumed, range(2, 4)) == losses[2:]
    assert_equal(resumed.state_dict(), want)


def test_training_learns_as_the_dense_model_does(device):
    dense = train(network().to(device.name), range(60))
    ours = train(bt.quantize_model(network().to(device.name), training=True), range(60))
    assert dense[-1] < 0.6 * dense[0]
    assert ours[0] - ours[-1] > 0.8 * (dense[0] - dense[-1])


def test_autocast_keeps_float32_master_weights(device):
    model = network().to(device.name)
    parameters = list(model.parameters())
    bt.quantize_model(model, training=True).load_state_dict(network().state_dict())
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    with torch.autocast(device.name, torch.bfloat16):
        y = model(batch(0).to(device.name))
    y.sum().backward()
    assert (y.dtype, model[0].weight.grad.dtype) == (torch.bfloat16, torch.float32)


def test_frozen_weights_no_tokens_and_the_meta_device():
    layer = bt.Linear(96, 80, device="meta", seed=5).to_empty(device="cpu")
    layer.reset_parameters()
    assert layer.products.random_state.tolist() == [5, 0]
    layer(torch.ones(0, 96)).sum().backward()
    assert not layer.weight.grad.any()
    x = torch.ones(96, requires_grad=True)
    layer.requires_grad_(False)(x).sum().backward()
    assert x.grad.any()


@pytest.mark.parametrize("training", [True, False], ids=["trained", "packed"])
@pytest.mark.parametrize("is_padded", [False, True], ids=["whole", "padded"])
def test_torchs_encoder_calls_its_quantized_layers_in_evaluation(training, is_padded):
    torch.manual_seed(0)
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, 0, batch_first=True), 2)
    x, mask = torch.randn(2, 5, 32), torch.arange(5) >= torch.tensor([[5], [3]])
    options = {"src_key_padding_mask": mask} if is_padded else {}
    want = bt.quantize_model(encoder, "mxfp4", training=training)(x, **options).detach()
    with torch.no_grad():
        for model in encoder, reloaded(encoder, weights_only=False):
            torch.testing.assert_close(model.eval()(x, **options), want, rtol=0, atol=1e-3)


@pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="this torch has no OpenMP")
def test_a_packed_layer_runs_on_torchs_own_threads():
    script = """
import os, torch, blockquant as bq, blockquant.torch as bt
torch.set_num_threads(2), bq.set_threads(2)
layer = bt.Linear.from_quantized(bq.quantize(torch.ones(1024, 1024), "mxfp4", threads=1))
before = len(os.listdir("/proc/self/task"))
assert (layer(torch.ones(4, 1024)) - 1024).abs().max() < 0.1
assert len(os.listdir("/proc/self/task")) == before
"""
    result = run_python("-c", script)
    assert result.returncode == 0, result.stderr
