"""What each dialect says in config.json, and ModelOpt in hf_quant_config.json too."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from blockquant_spec import __version__

from ..errors import CheckpointError
from .dialects import COMPRESSED_TENSORS, MODELOPT, Layout
from .sources import CONFIG_FILE, Checkpoint, read_json

MODELOPT_FILE = "hf_quant_config.json"
SECTION = "quantization_config"

_METHODS = (COMPRESSED_TENSORS, MODELOPT, "mxfp4")
_COMPRESSED_FORMATS = {
    "nvfp4": "nvfp4-pack-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "mxfp6_e2m3": "mxfp6-pack-quantized",
    "mxfp8": "mxfp8-quantized",
}
_WEIGHTS_ONLY = "W4A16_NVFP4"
_FP8_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}


class Scheme(NamedTuple):
    """What a config says of a quantized checkpoint, in either dialect."""

    layout: Layout
    ignore: Sequence[str]  # the modules that are not quantized
    heads: Sequence[str] = ()  # quantized heads, named because a server's are not of class Linear
    quantizes_inputs: bool = False
    has_fp8_cache: bool = False


def config_files(
    source: Checkpoint, scheme: Scheme | None, dtype: str | None = None
) -> dict[str, dict[str, Any]]:
    """Return a converted checkpoint's JSON files. Without a scheme it is dense, in `dtype`."""
    config = _dense(source.config, dtype)
    if isinstance(text := config.get("text_config"), dict):
        config["text_config"] = _dense(text, dtype)
    if scheme is None:
        return {CONFIG_FILE: config} if config else {}
    if scheme.layout.dialect == COMPRESSED_TENSORS:
        return {CONFIG_FILE: {**config, SECTION: _compressed_tensors_section(scheme)}}
    side_file, section = _modelopt_sections(scheme)
    return {MODELOPT_FILE: side_file, CONFIG_FILE: {**config, SECTION: section}}


def declared_method(source: Checkpoint) -> str | None:
    """Return the config's quant_method, and refuse one whose weights we would misread."""
    section = _section(source)
    method = section.get("quant_method", MODELOPT if "quant_algo" in section else None)
    where = source.folder / CONFIG_FILE
    if section and method not in _METHODS:
        raise CheckpointError(
            f"{where} has quant_method {method!r}; expected one of {', '.join(_METHODS)}"
        )
    if section.get("transform_config"):
        raise CheckpointError(f"{where} has a transform_config; rotated weights are not read")
    return method


def declares_weights_only(source: Checkpoint) -> bool:
    """Tell whether a ModelOpt config quantizes no inputs, whatever input scales the files hold."""
    return _section(source).get("quant_algo") == _WEIGHTS_ONLY


def has_fp8_cache(source: Checkpoint) -> bool:
    """Tell whether the KV cache is in static FP8, the one way that both dialects can express."""
    section = _section(source)
    cache = section.get("kv_cache_quant_algo") or section.get("kv_cache_scheme")
    if not cache:
        return False
    if cache == "FP8" or (
        isinstance(cache, dict) and all(cache.get(k, v) == v for k, v in _FP8_CACHE.items())
    ):
        return True
    raise CheckpointError(
        f"{source.path} quantizes its KV cache as {cache!r}; only static per-tensor FP8 is repacked"
    )


def _dense(config: dict[str, Any], dtype: str | None) -> dict[str, Any]:
    """Return a config without its quantization, and with `dtype`, to which loaders cast weights."""
    dense = {key: value for key, value in config.items() if key != SECTION}
    if dense and dtype:
        keys = [key for key in ("dtype", "torch_dtype") if key in dense] or ["dtype"]
        dense |= dict.fromkeys(keys, dtype)
    return dense


def _section(source: Checkpoint) -> dict[str, Any]:
    path, section = source.folder / CONFIG_FILE, source.config.get(SECTION)
    if not section and (source.path / MODELOPT_FILE).is_file():
        path = source.path / MODELOPT_FILE
        section = read_json(path).get("quantization")
    if section and not isinstance(section, dict):
        raise CheckpointError(
            f"{path} describes its quantization as {section!r}; expected an object"
        )
    return section or {}


def _compressed_tensors_section(scheme: Scheme) -> dict[str, Any]:
    recipe, format_name = scheme.layout.recipe, _COMPRESSED_FORMATS[scheme.layout.format]
    two_level = recipe.tensor_rule is not None
    weights = {
        "num_bits": recipe.element.bits,
        "type": "float",
        "strategy": "tensor_group" if two_level else "group",
        "group_size": recipe.block,
        "symmetric": True,
        "dynamic": False,
        "scale_dtype": "torch.float8_e4m3fn" if two_level else "torch.uint8",
    }
    group = {
        "targets": ["Linear", *scheme.heads],
        "format": format_name,
        "weights": weights,
        "input_activations": {**weights, "dynamic": "local"} if scheme.quantizes_inputs else None,
    }
    return {
        "quant_method": COMPRESSED_TENSORS,
        "format": format_name,
        "quantization_status": "compressed",
        "ignore": list(scheme.ignore),
        "config_groups": {"group_0": group},
        "kv_cache_scheme": {**_FP8_CACHE, "symmetric": True} if scheme.has_fp8_cache else None,
    }


def _modelopt_sections(scheme: Scheme) -> tuple[dict[str, Any], dict[str, Any]]:
    algorithm = "NVFP4" if scheme.quantizes_inputs else _WEIGHTS_ONLY
    producer = {"name": "blockquant", "version": __version__}
    block = scheme.layout.recipe.block
    quantization = {
        "quant_algo": algorithm,
        "kv_cache_quant_algo": "FP8" if scheme.has_fp8_cache else None,
        "group_size": block,
        "exclude_modules": list(scheme.ignore),
    }
    values = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": block}
    group = {"targets": ["Linear"], "weights": values}
    if scheme.quantizes_inputs:
        group["input_activations"] = values
    section = {
        "quant_method": MODELOPT,
        "quant_algo": algorithm,
        "producer": producer,
        "ignore": list(scheme.ignore),
        "config_groups": {"group_0": group},
    }
    if scheme.has_fp8_cache:
        section["kv_cache_scheme"] = _FP8_CACHE
    return {"producer": producer, "quantization": quantization}, section
