"""Tiny models of many architectures load rightly in transformers, or `convert` has said why not."""

import functools

import pytest

from blockquant.checkpoints import convert, inspect
from blockquant.checkpoints.loaders import outline
from blockquant.checkpoints.sources import open_checkpoint
from support import models

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("compressed_tensors")

from support import architectures, loading  # noqa: E402

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:You passed `quantization_config`"),
]

TOWERS = {
    "llava": "vision_tower",
    "gemma3": "vision_tower",
    "qwen2_5_vl": "visual",
    "mistral3": "vision_tower",
    "qwen2_audio": "audio_tower",
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(name, dtype="bfloat16"):
        return architectures.save(name, tmp_path_factory.mktemp(name), getattr(torch, dtype))

    with architectures.one_thread():
        yield save


@pytest.fixture
def check(saved, tmp_path):
    def check(name, dtype="bfloat16", **options):
        return loading.assert_advice_is_exact(name, saved(name, dtype), tmp_path / "q", **options)

    return check


@pytest.mark.parametrize("name", architectures.ARCHITECTURES)
def test_default_options(check, saved, tmp_path, name):
    result = check(name)
    assert inspect(tmp_path / "q").findings == []
    if result.loading.call:
        loader, folder, arguments = loading.advised(result)
        model = type(loader.from_pretrained(folder, **arguments))
        assert [model.__name__] == models.config_of(saved(name))["architectures"]


@pytest.mark.parametrize("name", architectures.ARCHITECTURES)
def test_an_exclusion(check, name):
    result = check(name, recipe="mxfp4", exclude=[architectures.SECOND_LAYER])
    assert any(reason.startswith("excluded") for reason in result.skipped.values())


@pytest.mark.parametrize(
    "options",
    [
        *({"recipe": recipe} for recipe in ("mxfp6_e2m3", "mxfp8", "fp8", "int4")),
        {"to": "fp8"},
        {"recipe": "mxfp4", "rules": {architectures.SECOND_LAYER: "mxfp8"}},
        {"recipe": "mxfp8", "exclude": [architectures.SECOND_LAYER]},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "name", ["llama", "t5", "nomic_bert", "mixtral", "qwen3_moe", "llama4_text", "granitemoe"]
)
def test_other_formats(check, name, options):
    check(name, **options)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("recipe", ["nvfp4", "mxfp8", "fp8", "int4"])
@pytest.mark.parametrize("name", ["whisper", "falcon"])
def test_models_of_other_dtypes(check, name, recipe, dtype):
    check(name, dtype, recipe=recipe)


@pytest.mark.parametrize("name", TOWERS)
def test_a_tower_is_dense_unless_it_is_asked_for(check, name):
    plain = check(name)
    assert plain.loading.call and not [m for m in plain.layers if "tower" in m or "visual" in m]
    assert not [module for module in plain.layers if "projector" in module]
    assert check(name, exclude=[TOWERS[name]]).layers == plain.layers
    whole = check(name, include=["*"], exclude=[architectures.SECOND_LAYER])
    assert whole.loading.call and any(TOWERS[name] in module for module in whole.layers)


@pytest.mark.parametrize("name", TOWERS)
def test_a_model_with_a_tower_loads_though_transformers_was_not_asked(
    saved, tmp_path, monkeypatch, name
):
    monkeypatch.setattr(outline, "find_spec", lambda _: None)
    (note,) = convert(saved(name), tmp_path / "q").notes
    assert "not both installed" in note and "not checked" in note
    assert loading.fault(name, tmp_path / "q") is None


@pytest.mark.parametrize("name", ["bart", "whisper"])
def test_the_advised_call_can_generate(check, tmp_path, name):
    def generated(model):
        inputs = architectures.inputs(model)[model.main_input_name]
        return model.generate(inputs, max_new_tokens=3).tolist()

    loader, folder, arguments = loading.advised(check(name))
    wanted = generated(loading.decoded(name, tmp_path / "q"))
    assert generated(loader.from_pretrained(folder, **arguments)) == wanted
    with pytest.raises(AttributeError, match="weight"):
        generated(loader.from_pretrained(folder))


@pytest.mark.parametrize("name", outline.PLAIN_MODELS)
@pytest.mark.parametrize("tied", [False, True])
def test_what_is_known_without_asking_is_what_transformers_says(tmp_path, monkeypatch, name, tied):
    monkeypatch.setitem(
        architectures.ARCHITECTURES, name, ("CausalLM", {"tie_word_embeddings": tied})
    )
    checkpoint = open_checkpoint(architectures.save(name, tmp_path))
    known = outline.outline_of(checkpoint)
    monkeypatch.setattr(outline, "PLAIN_MODELS", {})
    asked = outline.outline_of(checkpoint)
    assert asked is not known and asked.failure is None
    # A tied head is not in the file, so nobody asks where it goes.
    assert vars(known) == vars(asked) | {"parameters": known.parameters}
    assert asked.parameters.items() <= known.parameters.items()


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss", "granitemoe", "qwen3_vl_moe", "nomic_bert"])
def test_our_own_loader_takes_what_it_is_proposed_for(saved, tmp_path, name):
    import blockquant.torch as bt

    remarks = convert(saved(name), tmp_path / "q").loading.remarks
    assert "blockquant.torch.load" in remarks[-1]
    ours = architectures.logits(bt.load(tmp_path / "q", dtype="float32"))
    wanted = architectures.logits(loading.decoded(name, tmp_path / "q", "float32"))
    # The product rounds its activations to 16 bits, where a misread weight is off by its own size.
    assert (ours - wanted).norm() < 0.01 * wanted.norm()


@pytest.mark.parametrize(
    "options", [{"recipe": "mxfp4"}, {"recipe": "fp8"}, {"to": "fp8"}], ids=str
)
@pytest.mark.parametrize(("name", "part"), [("qwen3_moe", "experts.1"), ("hrm_text", "mlp")])
def test_an_excluded_part_of_what_transformers_rearranges(check, name, part, options):
    assert check(name, exclude=[part], **options).loading.call is None


def test_ragged_tiles_are_warned_of(tmp_path, monkeypatch):
    monkeypatch.setitem(
        architectures.ARCHITECTURES, "llama", ("CausalLM", {"intermediate_size": 192})
    )
    source = architectures.save("llama", tmp_path / "source")
    result = loading.assert_advice_is_exact("llama", source, tmp_path / "q", to="fp8")
    assert "ragged tiles" in result.notes[0]


@pytest.mark.parametrize("name", ["llava", "mixtral", "hy_v4", "granitemoe", "qwen3_vl_moe"])
def test_a_gpu_would_expect_fp8_in_just_the_quantized_layers(saved, tmp_path, name):
    """On a CPU transformers decodes FP8 without a look at the list of what is dense."""
    from transformers.quantizers import AutoHfQuantizer

    convert(saved(name), tmp_path / "q", to="fp8", exclude=[architectures.SECOND_LAYER])
    section = models.config_of(tmp_path / "q")["quantization_config"]
    with torch.device("meta"):
        model = architectures.model_class(name).from_config(architectures.config(name))
        AutoHfQuantizer.from_config(section, pre_quantized=True).preprocess_model(model)
    scales = [key for key in model.state_dict() if key.endswith("scale_inv")]
    assert scales and all(".layers.0." in key and "vis" not in key for key in scales), scales
    assert any("experts" in key for key in scales) == (name != "llava")


def test_transformers_says_how_experts_are_stacked(saved, tmp_path, monkeypatch):
    convert(saved("gpt_oss"), tmp_path / "listed")
    monkeypatch.setattr("blockquant.checkpoints.experts._FORM_OF_MODEL", {})
    convert(saved("gpt_oss"), tmp_path / "asked")
    assert models.files_in(tmp_path / "asked") == models.files_in(tmp_path / "listed")
