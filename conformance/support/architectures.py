"""Tiny random models of many architectures, built and saved by transformers from its own configs.

`save(name, folder)` writes one, `model_class(name)` loads it, and `logits(model)` runs it.
"""

import contextlib
import functools

import torch
import transformers

# Each config takes those of these that it has. Widths are multiples of 128, the largest block.
_SIZES = {
    128: "hidden_size d_model n_embd embed_dim embedding_size out_hidden_size projection_dim "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size kv_lora_rank "
    "q_lora_rank lru_width attention_hidden_size word_embed_proj_dim projector_hidden_size",
    384: "intermediate_size intermediate_size_mlp d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim "
    "ffn_hidden_size hidden_dim",
    160: "vocab_size vocab_size_per_layer_input",
    64: "head_dim d_kv v_head_dim linear_key_head_dim linear_value_head_dim",
    32: "qk_nope_head_dim qk_rope_head_dim image_size",
    16: "patch_size",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts",
    2: "num_hidden_layers num_layers num_decoder_layers encoder_layers decoder_layers depth "
    "num_attention_heads num_key_value_heads num_heads encoder_attention_heads num_experts_per_tok "
    "decoder_attention_heads linear_num_key_heads linear_num_value_heads moe_k",
    1: "n_group topk_group first_k_dense_replace pad_token_id bos_token_id eos_token_id "
    "decoder_start_token_id",
}
SIZES = {key: size for size, keys in _SIZES.items() for key in keys.split()}

LM, MASKED, VISION = "CausalLM", "MaskedLM", "ImageTextToText"
SEQUENCES, SPEECH = "Seq2SeqLM", "SpeechSeq2Seq"
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_MROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [8, 12, 12]}}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 64, "mamba_d_state": 16, "mamba_chunk_size": 8}

# By family: each model's type, its task, and the sizes that SIZES does not settle.
FAMILIES = {
    "dense": {
        "llama": (LM, {}),
        "qwen3": (LM, {"tie_word_embeddings": True}),
        "gemma2": (LM, {}),
        "phi3": (LM, {}),
        "gpt_neox": (LM, {}),
        "opt": (LM, {}),
        "falcon": (LM, {}),
        "gpt_bigcode": (LM, {}),
        "hrm_text": (LM, {}),
        "bert": (MASKED, {}),
        "modernbert": (MASKED, {}),
        "nomic_bert": (MASKED, {}),
    },
    "experts": {
        "mixtral": (LM, {}),
        "qwen3_moe": (LM, {}),
        "deepseek_v3": (LM, {"head_dim": 32}),
        "granitemoe": (LM, {}),
        "gpt_oss": (LM, {}),
        "llama4_text": (LM, {}),
        "hy_v4": (LM, {"mlp_layer_types": ["sparse", "sparse"]}),
    },
    "vision": {
        "llava": (VISION, {}),
        "gemma3": (VISION, {"mm_tokens_per_image": 4}),
        "qwen2_5_vl": (
            VISION,
            {"vision_config": {"intermediate_size": 140}, "text_config": _MROPE},
        ),
        "qwen3_vl_moe": (VISION, {}),
        "mistral3": (VISION, {}),
        "llama4": (VISION, {}),
        "vit": ("ImageClassification", {}),
    },
    "hybrid": {
        "mamba": (LM, {"intermediate_size": 256}),
        "jamba": (LM, {"attn_layer_period": 2, "attn_layer_offset": 1}),
        "bamba": (LM, _MAMBA | {"attn_layer_indices": [1]}),
        "qwen3_5_text": (LM, _HYBRID),
        "qwen3_next": (LM, _HYBRID),
        "olmo_hybrid": (LM, {}),
        "lfm2": (LM, {"layer_types": ["conv", "full_attention"]}),
    },
    "encoder-decoder": {
        "t5": (SEQUENCES, {"decoder_start_token_id": 1}),
        "bart": (SEQUENCES, {}),
    },
    "audio": {
        "whisper": (SPEECH, {"max_source_positions": 8, "begin_suppress_tokens": None}),
        "wav2vec2": ("CTC", {"conv_dim": [32] * 6 + [128], "num_conv_pos_embeddings": 4}),
        "qwen2_audio": (SEQUENCES, {}),
    },
}
ARCHITECTURES = {name: entry for family in FAMILIES.values() for name, entry in family.items()}
SECOND_LAYER = r"re:(layers?|blocks?|h)\.1\."  # a pattern that every one of them matches
TOKENS = [[2, 5, 9, 42, 7, 100, 11, 64]]


def model_class(name):
    return getattr(transformers, f"AutoModelFor{ARCHITECTURES[name][0]}")


def _shrunk(config, sizes):
    """A config of the same class, with SIZES and then `sizes`, in its parts too."""
    stored = {config.attribute_map.get(key, key): size for key, size in SIZES.items()}
    options = {key: size for key, size in stored.items() if key in vars(config)}
    for key in config.sub_configs:
        if (part := getattr(config, key, None)) is not None:
            options[key] = _shrunk(part, sizes.get(key, {})).to_dict()
    options |= {key: size for key, size in sizes.items() if key not in config.sub_configs}
    return type(config)(**options)


def config(name):
    return _shrunk(transformers.AutoConfig.for_model(name), ARCHITECTURES[name][1])


def save(name, folder, dtype=torch.bfloat16):
    """Each matrix has a magnitude of its own, so that a scale in the wrong place shows."""
    torch.manual_seed(0)
    model = model_class(name).from_config(config(name))
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim in (2, 3):
                weight.normal_(0, 0.02 + 0.06 * float(torch.rand(())))
    model.to(dtype).save_pretrained(folder)
    return folder


def inputs(model):
    """Arguments for a forward pass. A language model with a tower gets only text."""
    config, name = model.config, model.main_input_name
    noise = functools.partial(torch.randn, generator=torch.Generator().manual_seed(1))
    if name == "pixel_values":
        value = noise(1, 3, config.image_size, config.image_size).to(model.dtype)
    elif name == "input_features":
        value = noise(1, config.num_mel_bins, 2 * config.max_source_positions).to(model.dtype)
    elif name == "input_values":
        value = noise(1, 1000).to(model.dtype)
    else:
        value = torch.tensor(TOKENS)
    decoder = {"decoder_input_ids": torch.tensor(TOKENS)} if config.is_encoder_decoder else {}
    return {name: value, **decoder}


def logits(model):
    with torch.no_grad():
        return model(**inputs(model)).logits


@contextlib.contextmanager
def one_thread():
    """torch's threads wait by spinning, which is very slow beside other test processes."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
