"""The scales of a quantized KV cache, which each dialect keeps in a place of its own."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from .._io.tensor_files import StoredTensor
from ..errors import CheckpointError
from . import steps
from .dialects import FP8_CACHE, Dialect, declaration
from .sources import Checkpoint
from .steps import Step

# ModelOpt keeps them on the projections, and compressed-tensors on their parent.
_SCALE = re.compile(r"(.*\.)(?:([kv])_proj\.\2|(?<!_proj\.)([kv]))_scale")
_BIAS = re.compile(r".*\.([kv])_proj\.\1_bias")
_ATTENTION = re.compile(r"(.*\.)(?:k_proj|qkv_proj|kv_b_proj)\.\w+")


class Cache(NamedTuple):
    """What a conversion does with them."""

    is_fp8: bool = False
    steps: Sequence[Step] = ()
    notes: Sequence[str] = ()


def is_cache_tensor(name: str) -> bool:
    return bool(_SCALE.fullmatch(name) or _BIAS.fullmatch(name))


def moved(source: Checkpoint, dialect: Dialect) -> Cache:
    """Give the scales a dialect's names and shapes, or drop them if it has no quantized cache."""
    tensors = [tensor for name, tensor in source.tensors.items() if is_cache_tensor(name)]
    if dialect.cache_scale("", "k") is None:
        note = f"dropped {len(tensors)} KV cache scales, for which {dialect.name} has no place"
        return Cache(notes=[note] if tensors else [])
    is_fp8, work = _declares_fp8(source), []
    for tensor in tensors:
        match = _SCALE.fullmatch(tensor.name)
        if match is None:
            raise tensor.error(f"is a KV cache's bias, for which {dialect.name} has no place")
        target = dialect.cache_scale(match[1], match[2] or match[3])
        assert target is not None
        shape = target.shape if math.prod(tensor.shape) == 1 else tensor.shape
        work.append(steps.copied(tensor, target._replace(shape=shape)))

    # A cache that is only cast to FP8 is declared like any other, but has no scales.
    present, given = {step.entries[0].name for step in work}, len(work)
    for attention, beside in _attention_modules(source).items() if is_fp8 else ():
        targets = filter(None, (dialect.cache_scale(attention, letter) for letter in "kv"))
        work += [steps.one(beside, target) for target in targets if target.name not in present]
    note = f"{len(work) - given} KV cache scales that the source lacks were written as 1"
    return Cache(is_fp8, work, [note] if len(work) > given else [])


def _attention_modules(source: Checkpoint) -> dict[str, StoredTensor]:
    matches = ((_ATTENTION.fullmatch(name), tensor) for name, tensor in source.tensors.items())
    return {match[1]: tensor for match, tensor in matches if match}


def _declares_fp8(source: Checkpoint) -> bool:
    """Tell whether the cache is in static FP8, the one way that the dialects can all express."""
    section = declaration(source).section
    cache = section.get("kv_cache_quant_algo") or section.get("kv_cache_scheme")
    if not cache:
        return False
    if cache in ("FP8", "static") or (
        isinstance(cache, dict) and all(cache.get(k, v) == v for k, v in FP8_CACHE.items())
    ):
        return True
    raise CheckpointError(
        f"{source.path} quantizes its KV cache as {cache!r}; only static per-tensor FP8 is repacked"
    )
