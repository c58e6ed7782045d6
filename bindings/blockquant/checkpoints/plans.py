"""Decides what a conversion does to each tensor, before anything is written."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from blockquant_spec import RECIPES, Recipe
from blockquant_spec._support.floats import type_name
from blockquant_spec.casts import recipes

from .._io.tensor_files import FLOAT_DTYPES, StoredTensor
from ..errors import CheckpointError
from . import steps
from .configs import Scheme, declares_weights_only, has_fp8_cache
from .dialects import DENSE, LAYOUTS, MODELOPT, Layout, QuantizedLayer, scalar_of
from .patterns import Patterns
from .roles import Roles, fused_groups, module_of
from .sources import Checkpoint
from .steps import Step

_CACHE_SCALE = re.compile(r"(.*\.)(?:([kv])_proj\.\2|(?<!_proj\.)([kv]))_scale")


@dataclass
class ConversionPlan:
    """What a conversion will do to each tensor, and what it will tell the user."""

    action: Literal["quantized", "repacked", "decoded"]
    recipe: str
    scheme: Scheme | None  # None for a dense result
    layers: list[str]
    steps: list[Step]
    skipped: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    dtype: str | None = None  # of decoded weights, if the caller chose it


def layout_and_recipe(dialect: str, wanted: str | Recipe) -> tuple[Layout, Recipe]:
    """Return how a dialect stores a recipe, and the recipe itself.

    A format's bare name, such as "nvfp4", stands for the arithmetic of the dialect's own library.
    """
    layouts = [layout for layout in LAYOUTS if layout.dialect == dialect]
    for layout in layouts:
        if wanted == layout.format:
            return layout, layout.recipe
    recipe = recipes.recipe(wanted)
    for layout in layouts:
        if _can_store(layout, recipe):
            return layout, recipe
    others = [
        known.name
        for known in RECIPES.values()
        if any(_can_store(layout, known) for layout in layouts)
    ]
    accepted = dict.fromkeys([*(layout.format for layout in layouts), *others])
    raise ValueError(
        f"recipe is {recipe.name!r}, which {dialect} cannot store; expected one of "
        f"{', '.join(accepted)}"
    )


def quantizing(
    source: Checkpoint, layout: Layout, recipe: Recipe, patterns: Patterns, quantize_head: bool
) -> ConversionPlan:
    roles = Roles(source, patterns)
    patterns.check_each_matches(source.tensors)
    skipped, linear = {}, []
    for name, tensor in source.tensors.items():
        reason = roles.reason_to_skip(tensor, quantize_head)
        if reason is None:
            linear.append(module_of(name))
            reason = patterns.refusal(name)
        if reason is None and tensor.shape[1] % recipe.block:
            reason = f"its width, {tensor.shape[1]}, is not a multiple of {recipe.block}"
        if reason is not None:
            skipped[name] = reason
    weights = {
        module_of(name): tensor for name, tensor in source.tensors.items() if name not in skipped
    }
    if not weights:
        raise CheckpointError(f"{source.path} has no linear weight to quantize: {_tally(skipped)}")

    notes = []
    sharing = {module: [weight] for module, weight in weights.items()}
    for group in fused_groups(linear):
        chosen = [module for module in group if module in weights]
        sharing |= {module: [weights[sibling] for sibling in chosen] for module in chosen}
        if 0 < len(chosen) < len(group):
            left = next(module for module in group if module not in weights)
            notes.append(
                f"{left} is not quantized but {chosen[0]} is, so a server cannot fuse them"
            )

    has_experts = any(".experts." in module for module in linear)
    if has_experts and layout.dialect != MODELOPT and layout.format in ("nvfp4", "mxfp8"):
        notes.append(f"transformers 5.27 misreads experts in {layout.format}; it does read mxfp4")

    kept = [source.tensors[name] for name in skipped]
    work = [steps.quantized(weights[name], layout, recipe, sharing[name]) for name in weights]
    scheme = _scheme(layout, roles, list(weights), kept)
    work += map(steps.copied, kept)
    return ConversionPlan("quantized", recipe.name, scheme, list(weights), work, skipped, notes)


def repacking(source: Checkpoint, layers: list[QuantizedLayer], dialect: str) -> ConversionPlan:
    modules, others = [layer.module for layer in layers], _other_tensors(source, layers)
    if declares_weights_only(source):
        layers = [replace(layer, input_scale=None) for layer in layers]
    for layer in layers:
        if layer.layout.dialect == dialect:
            raise CheckpointError(f"{source.path} is already a {dialect} checkpoint")
        if layer.layout.format != "nvfp4":
            raise layer.codes.error(
                f"is {layer.layout.dialect} {layer.layout.format}, for which {dialect} has no "
                f"layout here; decode it with --to {DENSE}"
            )
        if (layer.input_scale is None) != (layers[0].input_scale is None):
            raise layer.codes.error(f"and {layers[0].codes.name} differ in having an input scale")
    layout, _ = layout_and_recipe(dialect, "nvfp4")
    scheme = _scheme(layout, Roles(source), modules, others)._replace(
        quantizes_inputs=layers[0].input_scale is not None, has_fp8_cache=has_fp8_cache(source)
    )
    work = [steps.repacked(layer, layout) for layer in layers]
    work += [steps.copied(tensor, _cache_scale_name(tensor.name, dialect)) for tensor in others]
    return ConversionPlan(
        "repacked", "nvfp4", scheme, modules, work, notes=[_inversion_note(layers)]
    )


def decoding(source: Checkpoint, layers: list[QuantizedLayer], dtype: str | None) -> ConversionPlan:
    if not layers:
        raise CheckpointError(f"{source.path} has no quantized layer to decode")
    others = _other_tensors(source, layers)
    kept = [tensor for tensor in others if not _CACHE_SCALE.fullmatch(tensor.name)]
    spellings = {type_name(stored): spelling for spelling, stored in FLOAT_DTYPES.items()}
    wanted = dtype or source.config.get("dtype") or source.config.get("torch_dtype")
    work = [steps.decoded(layer, spellings.get(str(wanted), "BF16")) for layer in layers]
    work += map(steps.copied, kept)
    notes = []
    if dropped := len(others) - len(kept) + sum(layer.input_scale is not None for layer in layers):
        notes.append(f"dropped {dropped} input and KV cache scales, which a dense model lacks")
    formats = ", ".join(sorted({layer.layout.format for layer in layers}))
    modules = [layer.module for layer in layers]
    return ConversionPlan("decoded", formats, None, modules, work, notes=notes, dtype=dtype)


def _can_store(layout: Layout, recipe: Recipe) -> bool:
    """Tell whether a recipe's results fit a layout.

    `square` and `non_finite` must match too, since weights are quantized in bands of rows, and
    those that are not finite are found by their NaN scales.
    """
    fields = ("element", "block", "scale_format", "tensor_scale_kind", "square", "non_finite")
    return all(getattr(recipe, name) == getattr(layout.recipe, name) for name in fields)


def _other_tensors(source: Checkpoint, layers: list[QuantizedLayer]) -> list[StoredTensor]:
    claimed = {part.name for layer in layers for part in layer.parts}
    return [tensor for name, tensor in source.tensors.items() if name not in claimed]


def _scheme(
    layout: Layout, roles: Roles, modules: list[str], kept: Sequence[StoredTensor]
) -> Scheme:
    matrices = [tensor.name for tensor in kept if len(tensor.shape) == 2]
    dense = [module_of(name) for name in matrices if name.endswith(".weight")]
    return Scheme(layout, roles.ignored(dense, modules), sorted(filter(roles.is_head, modules)))


def _cache_scale_name(name: str, dialect: str) -> str:
    """Return a dialect's name for a KV cache scale, and any other name unchanged.

    ModelOpt keeps k_scale and v_scale on the projections, and compressed-tensors on their parent.
    """
    match = _CACHE_SCALE.fullmatch(name)
    if match is None:
        return name
    parent, letter = match[1], match[2] or match[3]
    return f"{parent}{f'{letter}_proj.' if dialect == MODELOPT else ''}{letter}_scale"


def _inversion_note(layers: list[QuantizedLayer]) -> str:
    # The product of two float32 numbers is exact in float64.
    scalars = [part for layer in layers for part in layer.parts[2:]]
    errors = [
        abs(float(scalar_of(scale)) * float(steps.reciprocal(scale)) - 1) for scale in scalars
    ]
    if not any(errors):
        return "the dialects store reciprocal tensor scales, and every one inverted exactly"
    return (
        f"inverting {sum(map(bool, errors))} of {len(errors)} tensor scales was inexact, by at "
        f"most {max(errors):.1e} of their value; codes and block scales are unchanged"
    )


def _tally(skipped: dict[str, str]) -> str:
    counts = [f"{count} x {reason}" for reason, count in Counter(skipped.values()).items()]
    return "; ".join(counts) or "it holds no tensors"
