"""Small checkpoints, written and read back by the safetensors library and not by our own code."""

import json

import ml_dtypes
import numpy as np
import safetensors
from safetensors.numpy import save_file

import blockquant_spec as spec

BF16, F8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
DTYPES = {"F32": "f4", "F16": "f2", "BF16": BF16, "F8_E4M3": F8, "U8": "u1", "I64": "i8"}
DTYPES |= {"I8": "i1", "I32": "i4", "F8_E8M0": ml_dtypes.float8_e8m0fnu}
ATTENTION, MLP = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")


def llama(layers=2, hidden=64, inner=96, dtype=BF16, tied=False):
    """The tensors and the config. Each matrix has a size of its own, so amaxes differ."""
    random = np.random.default_rng(0)
    shapes = {"model.embed_tokens": (128, hidden), "model.norm": (hidden,)}
    for layer in range(layers):
        parts = {
            "input_layernorm": (hidden,),
            "post_attention_layernorm": (hidden,),
            "self_attn.q_proj": (hidden, hidden),
            "self_attn.k_proj": (hidden // 2, hidden),
            "self_attn.v_proj": (hidden // 2, hidden),
            "self_attn.o_proj": (hidden, hidden),
            "mlp.gate_proj": (inner, hidden),
            "mlp.up_proj": (inner, hidden),
            "mlp.down_proj": (hidden, inner),
        }
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in parts.items()}
    if not tied:
        shapes["lm_head"] = (128, hidden)
    tensors = {
        f"{name}.weight": (
            random.standard_normal(shape, np.float32) * random.uniform(0.02, 0.2)
        ).astype(dtype)
        for name, shape in shapes.items()
    }
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": np.dtype(dtype).name,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": 128,
        "tie_word_embeddings": tied,
    }
    return tensors, config


def save(folder, tensors, config=None, shards=1):
    """Tensors are dealt to the shards in turn, which parts every layer from its neighbours."""
    folder.mkdir(parents=True, exist_ok=True)
    files = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
    files = files if shards > 1 else ["model.safetensors"]
    weight_map = {name: files[index % shards] for index, name in enumerate(tensors)}
    for file in files:
        chosen = {name: np.asarray(tensors[name]) for name in tensors if weight_map[name] == file}
        save_file(chosen, folder / file, {"format": "pt"})
    if shards > 1:
        index = {"metadata": {}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder


def load(path):
    tensors = {}
    for file in sorted(path.glob("*.safetensors")) if path.is_dir() else [path]:
        for name, entry in safetensors.deserialize(file.read_bytes()):
            values = np.frombuffer(entry["data"], DTYPES[entry["dtype"]])
            tensors[name] = values.reshape(entry["shape"]).copy()
    return tensors


def decoded(folder, dtype="float32"):
    """The tensors that `--to dense` makes of a folder."""
    from blockquant.checkpoints import convert

    convert(folder, out := folder.with_name(f"{folder.name}-{dtype}"), to="dense", dtype=dtype)
    return load(out)


def config_of(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def files_in(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def projections(tensors):
    return [name.removesuffix(".weight") for name in tensors if name.endswith("_proj.weight")]


def expected(tensors, module, recipe):
    """What the spec makes of a layer, under the amax of the layers that are fused with it."""
    parent, _, name = module.rpartition(".")
    fused = next((group for group in (ATTENTION, MLP) if name in group), (name,))
    amax = max(float(spec.amax(tensors[f"{parent}.{layer}.weight"])) for layer in fused)
    two_level = spec.recipe(recipe).tensor_rule
    return spec.quantize(tensors[f"{module}.weight"], recipe, amax=amax if two_level else None)


def stored_layer(module, q, dialect):
    """A layer's tensors, as each dialect's own library writes them."""
    if dialect == "modelopt":
        parts = {"weight": q.data, "weight_scale": q.scales.view(F8)}
        parts["weight_scale_2"] = q.tensor_scale
    elif q.tensor_scale is not None:
        parts = {"weight_packed": q.data, "weight_scale": q.scales.view(F8)}
        parts["weight_global_scale"] = q.tensor_scale.reshape(1)
    elif q.recipe.element.bits == 8:
        parts = {"weight": q.data.view(F8), "weight_scale": q.scales}
    else:
        parts = {"weight_packed": q.data, "weight_scale": q.scales}
    return {f"{module}.{name}": array for name, array in parts.items()}


def quantized(tensors, recipe, dialect):
    modules = projections(tensors)
    result = {name: x for name, x in tensors.items() if not name.endswith("_proj.weight")}
    for module in modules:
        result |= stored_layer(module, expected(tensors, module, recipe), dialect)
    return result


def described(tensors):
    return {name: (x.dtype, x.shape, x.tobytes()) for name, x in tensors.items()}


def command(capsys, *arguments):
    """Runs `blockquant` in this process, and returns its status, stdout and stderr."""
    from blockquant.cli import main

    try:
        status = main([str(argument) for argument in arguments])
    except SystemExit as stop:
        status = stop.code
    return status, *capsys.readouterr()


def refusal(capsys, *arguments):
    """The one line with which the command gives up."""
    status, out, err = command(capsys, *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1), err
    return err
