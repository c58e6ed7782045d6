"""GPTQ's cases."""

import numpy as np

from . import LAYER, Case, integers, named, refused, turned, words

SECTION = {"quant_method": "gptq", "bits": 4, "sym": False, "desc_act": False}
SHUFFLE = np.random.default_rng(0).permutation


def case(name, rows, group_of, has_index=True, module=LAYER, needs_config=False, **section):
    section = SECTION | {"group_size": int(np.sum(group_of == 0))} | section
    shape, zero = (rows, len(group_of)), 8 if section["sym"] else None
    codes, scales, zeros, values = integers(shape, group_of, zero)
    stored = zeros if section.get("checkpoint_format") == "gptq_v2" else (zeros - 1) % 16
    parts = {"qweight": turned(words(codes)), "qzeros": words(stored.T), "scales": turned(scales)}
    if has_index:
        parts["g_idx"] = group_of.astype(np.int32)
    tensors, values = named(module, **parts), named(module, weight=values)
    return Case(name, {"int4": 1}, tensors, values, section, needs_config=needs_config)


def conv1d():
    plain = case("Conv1D", 128, np.arange(128) // 32, module="h.0.attn.c_proj", needs_config=True)
    plain.values = {name: x.T for name, x in plain.values.items()}
    plain.config = {"model_type": "gpt2"}
    return plain


def changed(tensors, **parts):
    return {name: x for name, x in (tensors | named(LAYER, **parts)).items() if x is not None}


IN_128 = np.arange(256) // 128
SHUFFLED = case("desc_act", 40, SHUFFLE(IN_128), desc_act=True)
EIGHT_BITS = {"qweight": np.zeros((64, 40), "i4"), "qzeros": np.zeros((2, 10), "i4")}

CASES = [
    case("symmetric", 72, IN_128, sym=True),
    case("asymmetric", 72, IN_128),
    case("no g_idx", 40, np.arange(128) // 32, has_index=False),
    case("version 2", 40, IN_128, checkpoint_format="gptq_v2", needs_config=True),
    case("whole rows", 16, np.zeros(384, int), group_size=-1),
    case("a short last group", 20, np.arange(168) // 128),
    SHUFFLED,
    case("desc_act with a short group", 40, SHUFFLE(np.arange(168) // 64), desc_act=True),
    conv1d(),
    refused("8 bits", "bits 8; only 4", SHUFFLED.tensors, SECTION | {"bits": 8}),
    refused(
        "8 bits in one layer",
        "not part of a complete layer",
        changed(SHUFFLED.tensors, **EIGHT_BITS),
        SECTION,
    ),
    refused("marlin", "'marlin'", SHUFFLED.tensors, SECTION | {"checkpoint_format": "marlin"}),
    refused("a lost g_idx", "no g_idx", changed(SHUFFLED.tensors, g_idx=None), SHUFFLED.section),
    refused(
        "a group that is not there",
        "names group 2; expected 0 to 1",
        changed(SHUFFLED.tensors, g_idx=(IN_128 + 1).astype("i4")),
        SHUFFLED.section,
    ),
]
