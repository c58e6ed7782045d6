"""`evaluate` gives the figures that transformers and their definitions give."""

import json
import math
import shlex
import shutil

import numpy as np
import pytest

import blockquant_spec as spec
from blockquant.checkpoints import convert
from blockquant.quality import evaluate
from support import models

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("one_thread")

CONTEXT = 128


@pytest.fixture(scope="module")
def nvfp4(llama, tmp_path_factory):
    convert(llama, folder := tmp_path_factory.mktemp("nvfp4") / "q")
    return folder


def decoded(language, folder, tmp_path, name="llama"):
    convert(folder, tmp_path / "dense", to="dense", dtype="float32", force=True)
    return language.loaded(tmp_path / "dense", name)


def reference(language, source, other, start=()):
    """The figures, from whole arrays in float64."""
    tokens, step = language.tokens(300), CONTEXT - len(start)
    windows = [torch.tensor([[*start, *tokens[n : n + step]]]) for n in range(0, 300, step)]
    log_p, log_q = (
        torch.cat([model(x).logits[0, :-1] for x in windows]).double().log_softmax(1)
        for model in (source, other)
    )
    targets = torch.cat([x[0, 1:] for x in windows])
    each = torch.nn.functional.kl_div(log_q, log_p, reduction="none", log_target=True).sum(1)
    return {
        "tokens": len(targets),
        "kl": float(each.mean()),
        "source_perplexity": math.exp(torch.nn.functional.nll_loss(log_p, targets)),
        "perplexity": math.exp(torch.nn.functional.nll_loss(log_q, targets)),
        "top1_agreement": float((log_p.argmax(1) == log_q.argmax(1)).double().mean()),
    }


def assert_has(result, figures):
    assert {key: getattr(result, key) for key in figures} == pytest.approx(figures, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"to": "modelopt"}),
        ("qwen3", {"recipe": "mxfp4", "rules": {"down_proj": "fp8"}}),
        ("mixtral", {}),
        ("gpt_oss", {"to": "gpt-oss"}),
        ("llama4_text", {}),
        ("gemma3", {}),
    ],
)
def test_the_figures_are_those_of_their_definitions(language, text, tmp_path, name, options):
    source = language.save(name, tmp_path / "source", starts=name == "llama")
    written = convert(source, tmp_path / "q", **options)
    result = evaluate(source, tmp_path / "q", text=text, context=CONTEXT)
    pair = language.loaded(source, name), decoded(language, tmp_path / "q", tmp_path, name)
    assert_has(result, reference(language, *pair, [language.START] * (name == "llama")))
    assert (result.source_bytes, result.nbytes) == (written.source_bytes, written.written_bytes)
    assert 0 < result.kl_error < result.kl


def test_a_model_does_not_differ_from_itself(llama, text):
    result = evaluate(llama, llama, text=text)
    assert (result.kl, result.kl_error, result.top1_agreement) == (0, 0, 1)
    assert result.perplexity == result.source_perplexity and result.formats == {}


def test_the_error_is_the_spread_between_texts():
    """Neighbours share a divergence here, so treating tokens as independent gives a quarter."""
    from blockquant.quality.scores import Score

    random, scores = torch.Generator().manual_seed(0), [Score() for _ in range(100)]
    for score in scores:
        for length in (512, 512, 96):
            noise = torch.randn(length // 16, 4, generator=random).repeat_interleave(16, dim=0)
            score.add(torch.zeros_like(noise), noise, [0] * (length + 1))
    spread = np.std([score.kl for score in scores], ddof=1)
    assert np.mean([score.kl_error for score in scores]) == pytest.approx(spread, rel=0.2)


def test_a_token_that_both_rule_out_costs_nothing():
    from blockquant.quality.scores import Score

    p, q, score = torch.tensor([[0.5, 0.5, 0]]), torch.tensor([[0.25, 0.75, 0]]), Score()
    score.add(p.log(), q.log(), [0, 0])
    assert score.kl == pytest.approx(math.log(4 / 3) / 2, rel=1e-5)
    assert score.perplexities == pytest.approx((2, 4))


@pytest.mark.parametrize(
    ("recipe", "activations", "of_inputs"),
    [
        ("nvfp4", "static", "nvfp4"),
        ("mxfp4", "dynamic", "mxfp4:compressed-tensors"),
        ("fp8", "dynamic", "fp8_1x128:fp32"),
    ],
)
def test_declared_inputs_are_rounded(
    language, llama, text, tmp_path, recipe, activations, of_inputs
):
    calibrate = text if activations == "static" else None
    convert(llama, tmp_path / "q", recipe=recipe, activations=activations, calibrate=calibrate)
    source, model = language.loaded(llama), decoded(language, tmp_path / "q", tmp_path)
    plain = evaluate(llama, tmp_path / "q", text=text, context=CONTEXT, weights_only=True)
    assert_has(plain, reference(language, source, model) | {"rounded_inputs": 0})

    stored = models.load(tmp_path / "q")
    for name in models.projections(models.load(llama)):
        scale = stored.get(f"{name}.input_global_scale")
        amax = None if scale is None else 2688 * float(1 / scale[0])

        def rounded(_, args, amax=amax):
            q = spec.quantize(args[0][0].numpy(), of_inputs, amax=amax)
            return torch.from_numpy(spec.dequantize(q))[None]

        model.get_submodule(name).register_forward_pre_hook(rounded)
    result = evaluate(llama, tmp_path / "q", text=text, context=CONTEXT)
    assert_has(result, reference(language, source, model) | {"rounded_inputs": 14})
    assert result.kl > plain.kl


ATTENTION = ["k_proj q_proj v_proj", "o_proj"]


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("llama", [*ATTENTION, "gate_proj up_proj", "down_proj"]),
        ("mixtral", [*ATTENTION, "experts"]),
        ("gpt_oss", [*ATTENTION, "experts"]),
        ("llama4_text", [*ATTENTION, "experts", "gate_proj up_proj", "down_proj"]),
    ],
)
def test_a_kind_costs_what_quantizing_only_it_does(language, text, tmp_path, name, kinds):
    source = language.save(name, tmp_path / "source")
    whole = convert(source, tmp_path / "q")
    costs = evaluate(source, tmp_path / "q", text=text, layers=True).layers
    ends = [" ".join(each.rpartition(".")[2] for each in cost.patterns) for cost in costs]
    assert sorted(ends) == sorted(kinds)
    assert costs == sorted(costs, key=lambda cost: -cost.kl)
    assert sum(cost.share for cost in costs) == pytest.approx(1)
    assert sum(cost.count for cost in costs) == len(whole.layers)
    for cost in costs:
        alone = convert(source, tmp_path / "alone", include=cost.patterns, force=True)
        assert len(alone.layers) == cost.count
        assert evaluate(source, tmp_path / "alone", text=text).kl == pytest.approx(cost.kl, 1e-4)


@pytest.mark.parametrize(("to", "wider"), [("compressed-tensors", "mxfp8"), ("modelopt", "dense")])
def test_the_suggested_rules_do_what_they_promise(llama, text, tmp_path, capsys, to, wider):
    convert(llama, tmp_path / "q", to=to)
    before = evaluate(llama, tmp_path / "q", text=text, layers=True)
    _, out, _ = models.command(
        capsys, "evaluate", llama, tmp_path / "q", "--text", text, "--layers"
    )
    rules = shlex.split(out.splitlines()[-1])
    assert rules[1::2] == [f"{pattern}={wider}" for pattern in before.suggestion.rules]
    assert models.command(capsys, "convert", llama, tmp_path / "mixed", "--to", to, *rules)[0] == 0
    after = evaluate(llama, tmp_path / "mixed", text=text)
    assert after.nbytes - before.nbytes == before.suggestion.added_bytes
    assert 1 - after.kl / before.kl == pytest.approx(before.suggestion.share, abs=0.15)


def test_the_command_prints_a_table_or_json(llama, nvfp4, text, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    arguments = "evaluate", llama, nvfp4, "--text", text, "--max-tokens", 256, "--context", 64
    status, out, _ = models.command(capsys, *arguments, "--json", "--plot", tmp_path / "kinds.svg")
    result = json.loads(out)
    assert (status, result["version"], result["tokens"], result["context"]) == (0, 1, 252, 64)
    assert " ".join(result) == (
        "version source destination text tokens context dtype formats rounded_inputs source_bytes "
        "nbytes source_perplexity perplexity kl kl_error top1_agreement layers suggestion notes"
    )
    assert " ".join(result["layers"][0]) == (
        "patterns formats count nbytes kl kl_error share wider added_bytes"
    )
    assert "gate_proj up_proj" in (tmp_path / "kinds.svg").read_text()

    status, out, _ = models.command(capsys, *arguments)
    _, _, perplexity, kl, agreement = map(str.split, out.splitlines()[:5])
    assert perplexity[1:] == [f"{result[key]:.2f}" for key in ("source_perplexity", "perplexity")]
    assert float(kl[-3]) == pytest.approx(result["kl"], abs=result["kl_error"] / 10)
    assert agreement[-1] == f"{result['top1_agreement']:.1%}" and "14 layers of nvfp4" in out


def test_lesser_faults_are_noted(llama, nvfp4, text, tmp_path, capsys):
    tensors = models.load(nvfp4)
    tensors["model.layers.0.self_attn.q_proj.weight_global_scale"] *= 2
    folder = models.save(tmp_path / "q", tensors, models.config_of(nvfp4))
    status, out, _ = models.command(capsys, "evaluate", llama, folder, "--text", text)
    assert status == 0
    assert f"Note: {folder} has 1 x fused_scales_differ; see `blockquant inspect`" in out
    assert evaluate(llama, nvfp4, text=text).notes == []


def test_an_empty_text_is_refused_before_any_model_is_looked_for(tmp_path, capsys):
    (empty := tmp_path / "empty.txt").touch()
    missing = tmp_path / "missing"
    assert "is empty" in models.refusal(capsys, "evaluate", missing, missing, "--text", empty)


def without_a_norm(tensors, config):
    del tensors["model.norm.weight"]


def with_a_short_norm(tensors, config):
    tensors["model.norm.weight"] = tensors["model.norm.weight"][:5]


def with_more_tokens(tensors, config):
    config["vocab_size"] += 1


def with_huge_weights(tensors, config):
    tensors["model.norm.weight"][:] = 3e38


def of_an_unknown_type(tensors, config):
    config["model_type"] = "unheard_of"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (without_a_norm, "it lacks model.norm.weight"),
        (with_a_short_norm, "model.norm.weight has shape [5], but its config says [128]"),
        (with_more_tokens, "has 161; expected a model and its quantized copy"),
        (with_huge_weights, "predicts NaN or Inf when run in float32"),
        (of_an_unknown_type, "has no model 'unheard_of'"),
    ],
)
def test_a_damaged_model_gets_no_figures(llama, nvfp4, text, tmp_path, capsys, damage, cause):
    damage(tensors := models.load(nvfp4), config := models.config_of(nvfp4))
    folder = models.save(tmp_path / "q", tensors, config)
    arguments = "evaluate", llama, folder, "--text", text, "--no-progress"
    assert cause in models.refusal(capsys, *arguments)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("bert", "not a decoder-only"), ("t5", "not a decoder-only"), ("vit", "and not text")],
)
def test_other_kinds_of_model_are_refused(language, text, tmp_path, name, cause):
    folder = language.save(name, tmp_path / name)
    with pytest.raises(ValueError, match=cause):
        evaluate(folder, folder, text=text)


def test_ranking_needs_quantized_layers(llama, text):
    with pytest.raises(ValueError, match="has no quantized layer to rank"):
        evaluate(llama, llama, text=text, layers=True)


def test_code_that_comes_with_a_checkpoint_is_not_run(llama, text, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (folder / "config.json").write_text(json.dumps(models.config_of(llama) | {"auto_map": classes}))
    assert evaluate(folder, llama, text=text).kl == 0
    assert not (tmp_path / "ran").exists()
