"""Each dialect beside its own library's writer or reader, on a CPU.

AutoAWQ, AutoGPTQ and ModelOpt pin versions of torch or transformers, so they are in no extra.
Their tests run after `pip install --no-deps --requirement .ci/bare-peers.txt`, as in CI.
"""

import copy
import importlib
import importlib.util
import sys
import types

import numpy as np
import pytest

from blockquant.checkpoints import convert, inspect
from support import models, peers
from support.dialects import LAYER, case_named, named, weights
from support.models import BF16, config_of, decoded, described, load

torch = peers.require("torch")
transformers = peers.require("transformers")

pytestmark = pytest.mark.usefixtures("without_transformers")

CT = "compressed-tensors"


def array(tensor):
    dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
    flat = tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy()
    return flat.view(dtype).reshape(tensor.shape)


def arrays(state):
    return named(LAYER, **{name: array(tensor) for name, tensor in state.items()})


def saved(folder, tensors, section):
    return models.save(folder, tensors, {"quantization_config": section})


def compressor_of(group):
    library = peers.require("compressed_tensors")
    scheme = library.quantization.QuantizationScheme.model_validate(group)
    return library.compressors.BaseCompressor.get_value_from_registry(group["format"]), scheme


def compressed(x, group):
    """What compressed-tensors makes of a matrix, from the range of each of its tiles."""
    compressor, scheme = compressor_of(group)
    arguments, (rows, columns) = scheme.weights, x.shape
    tile = arguments.block_structure or (1, arguments.group_size or columns)
    tile = x.shape if arguments.strategy == "tensor" else tile
    tiles = peers.tensor(x).reshape(rows // tile[0], tile[0], columns // tile[1], tile[1])
    utilities = peers.require("compressed_tensors.quantization.utils")
    scale, zero = utilities.calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), arguments)
    if arguments.strategy == "tensor":
        scale, zero = scale[0], zero[0]
    state = {"weight": peers.tensor(x), "weight_scale": scale, "weight_zero_point": zero}
    return compressor.compress(state, scheme)


def decompressed(state, group):
    compressor, scheme = compressor_of(group)
    return array(compressor.decompress(state, scheme)["weight"])


def group_of(folder):
    return config_of(folder)["quantization_config"]["config_groups"]["group_0"]


@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32])
@pytest.mark.parametrize("recipe", ["int4", "int4_g32"])
def test_int4_has_the_bytes_of_compressed_tensors(tmp_path, recipe, dtype):
    x = weights(300, 512, dtype=dtype)
    x[0], x[1], x[2] = 0, x[1] * dtype(1e-5), x[2] * dtype(1e4)
    convert(models.save(tmp_path / "source", named(LAYER, weight=x)), tmp_path / "q", recipe=recipe)
    theirs = arrays(compressed(x, group_of(tmp_path / "q")))
    assert described(load(tmp_path / "q")) == described(theirs)


@pytest.mark.parametrize(
    "arguments",
    [
        {"type": "int", "strategy": "group", "group_size": 32, "symmetric": True},
        {"type": "int", "strategy": "group", "group_size": 128, "symmetric": False},
        {"type": "int", "strategy": "channel", "symmetric": False},
        {"type": "float", "strategy": "tensor"},
        {"type": "float", "strategy": "channel"},
        {"type": "float", "strategy": "block", "block_structure": [64, 128]},
    ],
    ids=lambda arguments: "-".join(map(str, arguments.values())),
)
def test_what_compressed_tensors_wrote_decodes_as_there(tmp_path, arguments):
    bits, name = (4, "pack-quantized") if arguments["type"] == "int" else (8, "float-quantized")
    group = {"targets": ["Linear"], "format": name, "weights": arguments | {"num_bits": bits}}
    state = compressed(weights(192, 256), group)
    source = saved(tmp_path / "q", arrays(state), {"quant_method": CT, "config_groups": {0: group}})
    ours = decoded(source, "bfloat16")[f"{LAYER}.weight"]
    assert np.array_equal(ours, decompressed(state, group))


@pytest.mark.parametrize(
    ("dialect", "name"),
    [
        ("awq", "groups of 128"),
        ("gptq", "symmetric"),
        ("gptq", "whole rows"),
        ("fp8", "ragged edges"),
    ],
)
def test_compressed_tensors_reads_the_codes_that_we_moved(tmp_path, dialect, name):
    case = case_named(dialect, name)
    convert(case.save(tmp_path / "source"), tmp_path / "q")
    state = {key.rpartition(".")[2]: peers.tensor(x) for key, x in load(tmp_path / "q").items()}
    theirs = decompressed(state, group_of(tmp_path / "q"))
    assert np.array_equal(theirs, case.values[f"{LAYER}.weight"].astype(theirs.dtype))


@pytest.mark.parametrize("recipe", ["fp8", "fp8_128x128"])
def test_fp8_blocks_are_written_and_read_as_in_transformers(tmp_path, recipe):
    integration = importlib.import_module("transformers.integrations.finegrained_fp8")
    x = weights(256, 384)
    source = models.save(tmp_path / "source", named(LAYER, weight=x))
    convert(source, tmp_path / "q", to="fp8", recipe=recipe)
    config = transformers.FineGrainedFP8Config(**config_of(tmp_path / "q")["quantization_config"])
    quantizer = types.SimpleNamespace(quantization_config=config)
    state = integration.Fp8Quantize(quantizer).convert({f"{LAYER}.weight": peers.tensor(x)})
    theirs = integration.Fp8Dequantize(quantizer)._dequantize_one(*state.values(), torch.float32)

    their_folder = models.save(tmp_path / "theirs", {n: array(x) for n, x in state.items()})
    assert np.array_equal(decoded(their_folder)[f"{LAYER}.weight"], array(theirs))

    # They multiply 1 / amax by 448 where we divide. Tiles where that is the same have their bytes.
    amax = np.abs(x.astype("f4")).reshape(2, 128, 3, 128).max((1, 3))
    is_same = (1 / amax * 448 == 448 / amax) | (recipe == "fp8_128x128")
    codes, scales = (load(tmp_path / "q")[name] for name in state)
    their_codes, their_scales = state.values()
    steps = np.abs(codes.view("u1").astype(int) - array(their_codes).view("u1"))
    assert is_same.any() and (steps.reshape(2, 128, 3, 128).max((1, 3)) <= ~is_same).all()
    places = np.abs(scales.view("i4") - array(their_scales.float()).view("i4"))
    assert (places <= 2 * ~is_same).all()


def part_of(monkeypatch, package, module):
    """Imports a module without its package's __init__, which needs an older transformers."""
    found = importlib.util.find_spec(package) or pytest.skip(f"{package} is not installed")
    monkeypatch.setitem(sys.modules, package, importlib.util.module_from_spec(found))
    return importlib.import_module(f"{package}.{module}")


def on_levels(group_of):
    """A float16 layer whose weights are 4-bit levels, with their scales and zero points."""
    random, groups = np.random.default_rng(0), group_of.max() + 1
    scales = random.uniform(0.001, 0.02, (64, groups)).astype(np.float16)
    zeros = random.integers(1, 16, (64, groups)).astype(np.float16)
    codes = random.integers(0, 16, (64, len(group_of))).astype(np.float16)
    layer = torch.nn.Linear(len(group_of), 64, bias=False, dtype=torch.float16)
    layer.weight.data = torch.tensor((codes - zeros[:, group_of]) * scales[:, group_of])
    return layer, torch.tensor(scales), torch.tensor(zeros)


@pytest.mark.filterwarnings("ignore")
def test_what_autoawq_packed_is_decoded(tmp_path, monkeypatch):
    gemm = part_of(monkeypatch, "awq", "modules.linear.gemm")
    layer, scales, zeros = on_levels(np.arange(256) // 128)
    packed = gemm.WQLinear_GEMM.from_linear(layer, 4, 128, scales=scales.T, zeros=zeros.T)
    source = saved(tmp_path / "q", arrays(packed.state_dict()), {"quant_method": "awq"})
    theirs = gemm.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, 128).T
    ours = decoded(source, "float16")[f"{LAYER}.weight"]
    assert np.array_equal(ours, array(theirs)) and np.array_equal(ours, array(layer.weight))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("desc_act", [False, True])
def test_what_autogptq_packed_is_decoded(tmp_path, monkeypatch, desc_act):
    linear = part_of(monkeypatch, "auto_gptq", "nn_modules.qlinear.qlinear_cuda")
    group_of = np.arange(256, dtype=np.int32) // 64
    group_of = np.random.default_rng(0).permutation(group_of) if desc_act else group_of
    layer, scales, zeros = on_levels(group_of)
    packed = linear.QuantLinear(4, 64, 256, 64, bias=False)
    packed.pack(layer, scales, zeros, torch.tensor(group_of))
    section = {"quant_method": "gptq", "group_size": 64, "desc_act": desc_act, "sym": False}
    source = saved(tmp_path / "q", arrays(packed.state_dict()), section)
    theirs = packed(torch.eye(256, dtype=torch.float16)).T
    ours = decoded(source, "float16")[f"{LAYER}.weight"]
    assert np.array_equal(ours, array(theirs)) and np.array_equal(ours, array(layer.weight))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("architecture", "preset", "name"),
    [
        ("llama", "FP8_DEFAULT", "fp8_tensor"),
        ("llama", "FP8_PER_CHANNEL_PER_TOKEN", "fp8_channel"),
        ("llama", "FP8_2D_BLOCKWISE_WEIGHT_ONLY", "fp8_128x128"),
        ("llama", "MXFP8_DEFAULT", "mxfp8"),
        ("llama", "MXFP4_DEFAULT", "mxfp4"),
        ("llama4_text", "FP8_DEFAULT", "fp8_tensor"),
        ("llama4_text", "NVFP4_DEFAULT", "nvfp4"),
        ("gpt_oss", "NVFP4_DEFAULT", "nvfp4"),
        ("gpt_oss", "MXFP4_DEFAULT", "mxfp4"),
    ],
)
def test_modelopts_exports_decode_to_their_source(tmp_path, architecture, preset, name):
    quantization = pytest.importorskip("modelopt.torch.quantization")
    export = pytest.importorskip("modelopt.torch.export")
    from support import architectures

    source = architectures.save(architecture, tmp_path / "source")
    model = architectures.model_class(architecture).from_pretrained(source)
    settings = copy.deepcopy(getattr(quantization, f"{preset}_CFG"))
    quantization.quantize(model, settings, architectures.logits)
    export.export_hf_checkpoint(model, export_dir=tmp_path / "q")

    found = inspect(tmp_path / "q")
    assert (found.dialect, list(found.formats), found.findings) == ("modelopt", [name], [])
    values = decoded(tmp_path / "q")
    for key, x in load(source).items():
        error = np.linalg.norm(values.pop(key).astype("f4") - x.astype("f4"))
        assert error <= (0.13 if "fp4" in name else 0.03) * np.linalg.norm(x.astype("f4")), key
    assert not values
