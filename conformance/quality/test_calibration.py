"""`convert --calibrate` weighs each layer by its own inputs, which plain hooks measure here."""

import shutil
from collections import defaultdict

import numpy as np
import pytest

import blockquant_spec as spec
from blockquant._io.texts import Text
from blockquant.checkpoints import calibration, convert, inspect, plans
from blockquant.checkpoints.choices import Choices
from blockquant.checkpoints.sources import open_checkpoint
from support import models

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("one_thread")

CONTEXT = 128


def hooked_inputs(language, model, modules):
    """The arguments of each call of some modules, over the text of the fixture."""
    calls, tokens = defaultdict(list), language.tokens(300)
    for name, module in modules.items():
        module.register_forward_pre_hook(lambda _, args, name=name: calls[name].append(args))
    for first in range(0, len(tokens), CONTEXT):
        model(torch.tensor([tokens[first : first + CONTEXT]]))
    return {
        name: [torch.cat([x.flatten(0, -2) for x in same]) for same in zip(*each, strict=True)]
        for name, each in calls.items()
    }


def linear_inputs(language, folder):
    model = language.loaded(folder)
    linear = {n: m for n, m in model.named_modules() if n.endswith("_proj")}
    return {name: args[0].numpy() for name, args in hooked_inputs(language, model, linear).items()}


def importance_of(rows):
    """The mean squares, as if there had been eight more tokens of the median channel's size."""
    squares = np.square(np.asarray(rows, np.float64))
    return (squares.sum(axis=0) + 8 * np.median(squares.mean(axis=0))) / (len(rows) + 8)


def calibrated(folder, text, to="compressed-tensors", recipe="mxfp4:search"):
    source = open_checkpoint(folder)
    plan = plans.plan(source, Choices(to, recipe, None, (), (), False, None, None))
    return plan, calibration.run(source, plan, Text(text, CONTEXT, None), "cpu", 1, None)


@pytest.mark.parametrize("recipe", ["nvfp4:search", "mxfp4:search"])
def test_each_layer_is_searched_with_its_own_inputs(language, llama, text, tmp_path, recipe):
    result = convert(llama, tmp_path / "q", recipe=recipe, calibrate=text, context=CONTEXT)
    assert result.notes == ["calibrated on 300 tokens"]
    assert inspect(tmp_path / "q").findings == []
    _, found = calibrated(llama, text)
    tensors, stored = models.load(llama), models.load(tmp_path / "q")
    changed = 0
    for module, rows in linear_inputs(language, llama).items():
        importance = found.importance[f"{module}.weight", 0]
        np.testing.assert_allclose(importance, importance_of(rows), rtol=1e-4)
        plain = models.expected(tensors, module, recipe)
        weight = tensors[f"{module}.weight"]
        q = spec.quantize(weight, recipe, amax=plain.tensor_scale, importance=importance)
        assert stored[f"{module}.weight_packed"].tobytes() == q.data.tobytes()
        assert stored[f"{module}.weight_scale"].tobytes() == q.scales.tobytes()
        changed += q.scales.tobytes() != plain.scales.tobytes()
    assert changed > 7


@pytest.mark.parametrize(
    ("name", "to", "gate", "down"),
    [
        ("mixtral", "compressed-tensors", "block_sparse_moe.experts.{}.w1.weight", "w2"),
        ("qwen3_moe", "compressed-tensors", "mlp.experts.{}.gate_proj.weight", "down_proj"),
        ("gpt_oss", "compressed-tensors", "mlp.experts.{}.gate_proj.weight", "down_proj"),
        ("gpt_oss", "gpt-oss", "mlp.experts.gate_up_proj", "down_proj"),
    ],
)
def test_each_expert_has_only_its_own_tokens(language, text, tmp_path, name, to, gate, down):
    folder = language.save(name, tmp_path / name)
    _, found = calibrated(folder, text, to)
    model = language.loaded(folder, name)
    experts = model.model.layers[0].mlp.experts
    x, routes, _ = hooked_inputs(language, model, {"": experts})[""]
    for expert in range(4):
        rows, weight = x[(routes == expert).any(dim=1)], experts.gate_up_proj[expert]
        assert 0 < len(rows) < len(x)
        product = rows @ weight if experts.is_transposed else rows @ weight.T
        product += experts.gate_up_proj_bias[expert] if experts.has_bias else 0
        first = f"model.layers.0.{gate.format(expert)}"
        second = first.replace(first.removesuffix(".weight").rpartition(".")[2], down)
        for layer, inputs in ((first, rows), (second, experts._apply_gate(product))):
            importance = found.importance[layer, expert if name == "gpt_oss" else 0]
            np.testing.assert_allclose(importance, importance_of(inputs), rtol=1e-3)


OTHER_MODELS = ["gpt_neox", "opt", "falcon", "bert", "t5", "granitemoe", "llama4_text"]
OTHER_MODELS += ["deepseek_v3", "mamba", "qwen3_next", "gemma3"]


@pytest.mark.parametrize("name", OTHER_MODELS)
def test_the_text_reaches_every_layer(language, text, tmp_path, name):
    plan, found = calibrated(language.save(name, tmp_path / name), text)
    assert (found.idle_layers, found.idle_experts) == ([], {})
    assert {layer for layer, _ in found.importance} == set(f"{m}.weight" for m in plan.layers)


@pytest.mark.parametrize("name", ["qwen3_moe", "llama4_text"])
def test_experts_that_saw_no_token_are_named_and_searched_plainly(language, tmp_path, name):
    """One word, again and again, always takes the same two experts of four."""
    folder, text = language.save(name, tmp_path / name), language.write(tmp_path / "t", [7] * 256)
    options = {"recipe": "nvfp4:search", "to": "modelopt"}
    result = convert(folder, tmp_path / "q", calibrate=text, activations="static", **options)
    convert(folder, tmp_path / "plain", **options)
    stored, plain = models.load(tmp_path / "q"), models.load(tmp_path / "plain")
    block = f"model.layers.0.{'mlp' if name == 'qwen3_moe' else 'feed_forward'}.experts"
    scales = [f"{block}.{expert}.down_proj.weight_scale" for expert in range(4)]
    idle = [n for n, key in enumerate(scales) if stored[key].tobytes() == plain[key].tobytes()]
    first, second = idle
    (note,) = (note for note in result.notes if "saw no token" in note)
    assert f"{block} {first}{'-' if second == first + 1 else ', '}{second};" in note
    assert len({float(stored[f"{block}.{n}.down_proj.input_scale"]) for n in range(4)}) == 1
    assert inspect(tmp_path / "q").findings == []


@pytest.mark.parametrize("dialect", ["compressed-tensors", "modelopt"])
def test_static_scales_span_each_layers_inputs(language, llama, text, tmp_path, dialect):
    options = {"activations": "static", "calibrate": text, "context": CONTEXT}
    convert(llama, tmp_path / "q", to=dialect, **options)
    convert(llama, tmp_path / "plain", to=dialect)
    stored = models.load(tmp_path / "q")
    for module, rows in linear_inputs(language, llama).items():
        if dialect == "modelopt":
            amax = stored.pop(f"{module}.input_scale") * 2688
        else:
            (amax,) = 2688 / stored.pop(f"{module}.input_global_scale")
        assert amax == pytest.approx(np.abs(rows).max(), rel=1e-5)
    assert models.described(stored) == models.described(models.load(tmp_path / "plain"))
    (group,) = models.config_of(tmp_path / "q")["quantization_config"]["config_groups"].values()
    assert group["input_activations"]["num_bits"] == 4
    assert inspect(tmp_path / "q").findings == []


def test_beside_static_layers_the_others_are_dynamic(llama, text, tmp_path):
    rules = {"down_proj": "mxfp8"}
    convert(llama, tmp_path / "q", rules=rules, activations="static", calibrate=text)
    groups = models.config_of(tmp_path / "q")["quantization_config"]["config_groups"].values()
    assert {group["format"]: group["input_activations"]["dynamic"] for group in groups} == {
        "nvfp4-pack-quantized": "local",
        "mxfp8-quantized": True,
    }
    assert inspect(tmp_path / "q").findings == []


def test_calibrated_int4_has_less_error_in_its_outputs(language, llama, text, tmp_path):
    weights, errors = models.load(llama), []
    inputs = linear_inputs(language, llama)
    for options in ({}, {"calibrate": text, "context": CONTEXT}):
        convert(llama, tmp_path / "q", recipe="int4:search", force=True, **options)
        convert(tmp_path / "q", tmp_path / "dense", to="dense", dtype="float32", force=True)
        decoded = models.load(tmp_path / "dense")
        differences = {m: decoded[f"{m}.weight"] - weights[f"{m}.weight"] for m in inputs}
        errors.append(sum(np.square(inputs[m] @ d.T).sum() for m, d in differences.items()))
    assert errors[1] < errors[0]


def test_a_quantized_model_gains_static_scales_and_keeps_its_codes(llama, text, tmp_path):
    convert(llama, tmp_path / "q")
    convert(tmp_path / "q", tmp_path / "static", activations="static", calibrate=text)
    before, after = (models.described(models.load(tmp_path / name)) for name in ("q", "static"))
    assert before.items() < after.items() and len(after) - len(before) == 14


def test_a_quantized_source_is_calibrated_as_it_decodes(language, text, tmp_path):
    convert(language.save("gpt_oss", tmp_path / "source"), tmp_path / "q", recipe="mxfp8")
    convert(tmp_path / "q", tmp_path / "dense", to="dense")
    quantized, dense = (calibrated(tmp_path / name, text, "gpt-oss")[1] for name in ("q", "dense"))
    np.testing.assert_equal(quantized.importance, dense.importance)
    assert len(dense.importance) == 16


def test_a_layer_that_no_text_reaches(language, text, tmp_path):
    folder = language.save("llava", tmp_path / "llava")
    options = {"recipe": "nvfp4:search", "include": ["linear_1", "o_proj"], "calibrate": text}
    notes = convert(folder, tmp_path / "q", **options).notes
    assert any("no token reached multi_modal_projector.linear_1, where" in note for note in notes)
    with pytest.raises(ValueError, match="linear_1, so it can have no static input scale"):
        convert(folder, tmp_path / "static", activations="static", **options)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["llava", "q"]


def test_transformers_loads_the_result(language, llama, text, tmp_path):
    pytest.importorskip("compressed_tensors")
    convert(llama, tmp_path / "q", recipe="nvfp4:search", calibrate=text)
    convert(tmp_path / "q", tmp_path / "dense", to="dense")
    load = language.architectures.model_class("llama").from_pretrained
    logits = [language.architectures.logits(load(tmp_path / name)) for name in ("q", "dense")]
    assert torch.equal(*logits)


def test_transformers_loads_the_static_scales(language, llama, text, tmp_path):
    pytest.importorskip("compressed_tensors")
    convert(llama, tmp_path / "q", recipe="nvfp4:search", calibrate=text, activations="static")
    load = language.architectures.model_class("llama").from_pretrained
    model, problems = load(tmp_path / "q", output_loading_info=True)
    assert not any(problems.values()), problems
    stored = models.load(tmp_path / "q")
    for module in models.projections(models.load(llama)):
        scale = model.get_submodule(module).input_global_scale
        assert scale.tolist() == stored[f"{module}.input_global_scale"].tolist()
    ours, dense = map(language.architectures.logits, (model, language.loaded(llama)))
    assert (ours - dense).norm() < 0.5 * dense.norm()


def test_the_command_shows_its_progress(llama, text, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    options = "--recipe", "mxfp4:search", "--calibrate", text, "--max-tokens", 256
    status, out, err = models.command(capsys, "convert", llama, tmp_path / "q", *options)
    assert status == 0 and "Note: calibrated on 256 tokens" in out and "/256 [" in err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--calibrate TEXT", "needs a recipe that searches"),
        ("--calibrate TEXT --to dense", "needs a recipe that searches"),
        ("--activations static", "add --calibrate"),
        ("--context 64", "add --calibrate"),
        ("--calibrate TEXT --activations static --recipe mxfp8", "only nvfp4 layers"),
        ("--calibrate TEXT --recipe nvfp4:search --context 99999", "has 2048 positions"),
        ("--calibrate SHORT --recipe nvfp4:search", "is too short: it has 3 of"),
        ("--calibrate MISSING --recipe nvfp4:search", "MISSING: No such file"),
    ],
)
def test_bad_options_leave_nothing(language, llama, text, tmp_path, capsys, options, cause):
    paths = {"TEXT": text, "SHORT": language.write(tmp_path / "short", [5, 6, 7])}
    arguments = [paths.get(word, word) for word in options.split()]
    assert cause in models.refusal(capsys, "convert", llama, tmp_path / "q", *arguments)
    assert list(tmp_path.iterdir()) == [paths["SHORT"]]


@pytest.mark.parametrize(
    ("removed", "cause"), [("tokenizer*", "tokenizer"), ("config.json", "no config.json")]
)
def test_a_model_that_cannot_run_is_refused(llama, text, tmp_path, removed, cause):
    shutil.copytree(llama, tmp_path / "source", ignore=shutil.ignore_patterns(removed))
    with pytest.raises(ValueError, match=f"cannot be run: .*{cause}"):
        convert(tmp_path / "source", tmp_path / "q", recipe="nvfp4:search", calibrate=text)
