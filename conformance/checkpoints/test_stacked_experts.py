"""Stacked experts are quantized in every dialect that can hold them, however they are stacked."""

import numpy as np
import pytest

import blockquant_spec as spec
from blockquant.checkpoints import convert, inspect
from support import models
from support.dialects import turned, weights
from support.models import config_of, decoded, described, load

pytestmark = pytest.mark.usefixtures("small_bands", "without_transformers")

CT, BLOCK, EXPERTS = "compressed-tensors", "model.layers.0.mlp", 3
USUAL = ("experts.gate_up_proj", "experts.down_proj")
# The stacks' names, whether their outputs are last, and whether gate and up alternate.
FORMS = {
    "qwen3_5_moe": (USUAL, False, False),
    "gemma4": (USUAL, False, False),
    "granitemoe": (("input_linear.weight", "output_linear.weight"), False, False),
    "llama4": (USUAL, True, False),
    "qwen3_vl_moe": (USUAL, True, False),
    "gpt_oss": (USUAL, True, True),
}
# In each, one of the two stacks is square.
SIZES = [(128, 128), (256, 128)]


def matrices(hidden, inner):
    """Each expert's gate, up and down, at magnitudes of their own."""
    gate_up, down = weights(EXPERTS, 2, inner, hidden), weights(EXPERTS, hidden, inner)
    gate_up *= np.array([[1, 3], [8, 2], [5, 4]], models.BF16)[..., None, None]
    named = {"gate_proj": gate_up[:, 0], "up_proj": gate_up[:, 1], "down_proj": down}
    return {
        f"{BLOCK}.experts.{expert}.{name}.weight": stack[expert]
        for name, stack in named.items()
        for expert in range(EXPERTS)
    }


def stacked(model_type, tensors, block=BLOCK):
    names, outputs_last, is_interleaved = FORMS[model_type]
    gate, up, down = (
        np.stack([tensors[f"{BLOCK}.experts.{n}.{name}_proj.weight"] for n in range(EXPERTS)])
        for name in ("gate", "up", "down")
    )
    gate_up = np.stack([gate, up], 2 if is_interleaved else 1).reshape(EXPERTS, -1, gate.shape[2])
    stacks = map(turned, (gate_up, down)) if outputs_last else (gate_up, down)
    return {f"{block}.{name}": x for name, x in zip(names, stacks, strict=True)}


def saved(folder, model_type, tensors):
    return models.save(folder, tensors, {"model_type": model_type}, shards=2)


@pytest.mark.parametrize("model_type", FORMS)
@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize(
    ("dialect", "recipe"), [(CT, "nvfp4"), (CT, "int4"), (CT, "fp8"), ("modelopt", "nvfp4")]
)
def test_a_stack_gives_what_its_matrices_give(tmp_path, model_type, sizes, dialect, recipe):
    apart = matrices(*sizes)
    for name, tensors in (("apart", apart), ("stacked", stacked(model_type, apart))):
        source = saved(
            tmp_path / f"{name}-source", model_type if tensors is not apart else "", tensors
        )
        result = convert(source, tmp_path / name, to=dialect, recipe=recipe)
        assert (len(result.layers), result.skipped) == (3 * EXPERTS, {})
    assert described(load(tmp_path / "stacked")) == described(load(tmp_path / "apart"))
    assert inspect(tmp_path / "stacked").findings == []
    values = stacked(model_type, decoded(tmp_path / "apart"))
    assert described(decoded(tmp_path / "stacked")) == described(values)


def test_fp8_blocks_split_the_stacks_of_a_model_that_can_join_them(tmp_path):
    """transformers decodes FP8 matrices on a CPU, but not FP8 stacks."""
    apart = matrices(128, 128)
    source = saved(tmp_path / "source", "qwen3_5_moe", stacked("qwen3_5_moe", apart))
    convert(source, tmp_path / "out", to="fp8")
    assert load(tmp_path / "out").keys() == {*apart, *(f"{name}_scale_inv" for name in apart)}


@pytest.mark.parametrize("model_type", list(FORMS)[1:])
@pytest.mark.parametrize("sizes", [*SIZES, (200, 72)], ids=str)
def test_fp8_blocks_keep_the_other_stacks_as_they_are(tmp_path, model_type, sizes):
    tensors = stacked(model_type, matrices(*sizes))
    convert(saved(tmp_path / "source", model_type, tensors), tmp_path / "out", to="fp8")
    expected, values = {}, {}
    for name, stack in tensors.items():
        # A square tile is the same in either orientation.
        experts = [spec.quantize(x, "fp8_128x128:fp32") for x in stack]
        expected[name] = np.stack([q.data for q in experts]).view(models.F8)
        expected[f"{name}_scale_inv"] = np.stack([q.scales for q in experts])
        values[name] = np.stack([spec.dequantize(q) for q in experts])
    assert described(load(tmp_path / "out")) == described(expected)
    assert described(decoded(tmp_path / "out")) == described(values)


@pytest.mark.parametrize(("dialect", "recipe"), [(CT, "mxfp4"), (CT, "nvfp4"), ("modelopt", None)])
def test_gpt_oss_goes_to_another_dialect_and_back_without_loss(tmp_path, dialect, recipe):
    tensors = stacked("gpt_oss", matrices(64, 32))
    tensors |= {f"{name}_bias": weights(EXPERTS, x.shape[2]) for name, x in tensors.items()}
    convert(saved(tmp_path / "source", "gpt_oss", tensors), tmp_path / "oss", to="gpt-oss")
    result = convert(tmp_path / "oss", tmp_path / "other", to=dialect, recipe=recipe)
    assert result.action == "repacked"
    bias = load(tmp_path / "other")[f"{BLOCK}.experts.1.up_proj.bias"]
    assert np.array_equal(bias, tensors[f"{BLOCK}.experts.gate_up_proj_bias"][1, 1::2])
    convert(tmp_path / "other", tmp_path / "back", to="gpt-oss")
    values = described(decoded(tmp_path / "oss"))
    assert described(decoded(tmp_path / "other")) == values == described(decoded(tmp_path / "back"))


def test_interleaved_experts_keep_a_scale_for_each_output(tmp_path):
    codes = {name: (x * 100).astype(models.F8) for name, x in matrices(64, 32).items()}
    tensors = stacked("gpt_oss", codes)
    scales = {name: abs(weights(EXPERTS, x.shape[2], dtype="f4")) for name, x in tensors.items()}
    tensors |= {f"{name}_weight_scale": x for name, x in scales.items()}
    source = saved(tmp_path / "source", "gpt_oss", tensors)
    assert convert(source, tmp_path / "out").action == "repacked"
    assert described(decoded(tmp_path / "out")) == described(decoded(source))


@pytest.mark.parametrize(
    ("model_type", "dialect", "key"),
    [
        ("qwen3_5_moe", CT, "ignore"),
        ("granitemoe", "fp8", "modules_to_not_convert"),
        ("gpt_oss", "gpt-oss", "modules_to_not_convert"),
    ],
)
def test_an_excluded_block_stays_as_it_is_and_is_declared(tmp_path, model_type, dialect, key):
    first, second = (stacked(model_type, matrices(128, 128), f"layers.{n}.mlp") for n in "01")
    source = saved(tmp_path / "source", model_type, first | second)
    convert(source, tmp_path / "out", to=dialect, exclude=["layers.1"])
    assert described(load(tmp_path / "out")).items() >= described(second).items()
    ignored = config_of(tmp_path / "out")["quantization_config"][key]
    assert "layers.1.mlp.experts" in ignored and "layers.0.mlp.experts" not in ignored


def test_llama_4_gets_a_matrix_for_each_expert_even_if_they_stay_dense(tmp_path):
    apart = matrices(64, 32)
    tensors = stacked("llama4", apart) | {"a.o_proj.weight": weights(32, 32)}
    convert(saved(tmp_path / "source", "llama4", tensors), tmp_path / "out", exclude=["experts"])
    assert described(load(tmp_path / "out")).items() >= described(apart).items()
    ignored = config_of(tmp_path / "out")["quantization_config"]["ignore"]
    assert {name.removesuffix(".weight") for name in apart} <= set(ignored)


@pytest.mark.parametrize(
    ("model_type", "options", "cause"),
    [
        ("llama4", {}, "holds only gpt-oss's experts, and this is llama4"),
        ("gpt_oss", {"exclude": ["down_proj"]}, "only one stack of model.layers.0.mlp.experts"),
        ("gpt_oss", {"recipe": "nvfp4"}, "which gpt-oss cannot store"),
    ],
)
def test_what_gpt_oss_cannot_hold_is_refused(tmp_path, model_type, options, cause):
    source = saved(tmp_path / "source", model_type, stacked(model_type, matrices(64, 32)))
    with pytest.raises(ValueError, match=cause):
        convert(source, tmp_path / "out", to="gpt-oss", **options)
