"""Decides what a conversion does to each tensor, before anything is written."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from blockquant_spec._support.floats import type_name

from .._io.tensor_files import FLOAT_DTYPES, StoredTensor
from ..errors import CheckpointError
from . import cache_scales, experts, steps
from .cache_scales import Cache, is_cache_tensor
from .choices import Choices
from .dialects import QuantizedLayer, Scheme, Source, declaration, quantized_layers
from .experts import Form
from .inspection import Finding, findings, is_fatal
from .layers import Layer
from .roles import Roles, module_of
from .selection import Choice, Selection
from .sources import Checkpoint
from .steps import Step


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
    split: Sequence[str] = ()  # the stacks of experts that become one matrix for each
    form: Form | None = None  # how the dense model stacks the experts that the result has split
    searched: Sequence[Layer] = ()  # the layers whose rounding can use an importance
    measured: Sequence[Layer] = ()  # the layers whose input scale is to be calibrated


def plan(source: Checkpoint, asked: Choices) -> ConversionPlan:
    layers = quantized_layers(source)
    faults = findings(source, layers) if layers else []
    _refuse_fatal(faults, layers, keeps_input_scales=False)
    if asked.dialect is None:
        result = _decoding(source, layers, asked.dtype)
    else:
        result = _converting(source, layers, asked)
        if result.scheme and result.scheme.static_inputs:
            _refuse_fatal(faults, layers, keeps_input_scales=True)
    result.notes += _fault_notes("the source", faults)
    return result


def _fault_notes(owner: object, faults: Sequence[Finding]) -> list[str]:
    counts = Counter(fault.kind for fault in faults)
    return [f"{owner} has {n} x {kind}; see `blockquant inspect`" for kind, n in counts.items()]


def _refuse_fatal(
    faults: Sequence[Finding], layers: Sequence[QuantizedLayer], keeps_input_scales: bool
) -> None:
    input_scales = {layer.input_scale.name for layer in layers if layer.input_scale}
    for fault in faults:
        if is_fatal(fault, fault.tensor in input_scales, keeps_input_scales):
            raise CheckpointError(str(fault))


def _converting(source: Checkpoint, layers: list[QuantizedLayer], asked: Choices) -> ConversionPlan:
    assert asked.dialect is not None
    roles, dtype = Roles(source, asked.patterns), dtype_of(source, None)
    selection = Selection(source, layers, roles, asked)
    chosen = [choice for choice in selection.choices.values() if choice.layout]
    dense = [choice for choice in selection.choices.values() if not choice.layout]
    copied = {n: why for n, why in selection.skipped.items() if not (layers and is_cache_tensor(n))}
    skipped = copied | {choice.layer.name: choice.reason for choice in dense}
    if not chosen:
        raise CheckpointError(f"{source.path} has no linear weight to quantize: {_tally(skipped)}")
    declares_inputs = asked.dynamic_inputs or asked.static_inputs
    if not (declares_inputs or any(_changes(c, asked) for c in selection.choices.values())):
        raise CheckpointError(f"{source.path} is already a {asked.dialect.name} checkpoint")

    declared = declaration(source)
    is_weights_only = (
        declared.dialect and declared.dialect.has_static_inputs(declared.section) is False
    )
    static = {c.layer.module for c in chosen if _keeps_input_scale(c) and not is_weights_only}
    measured = [c.layer for c in chosen if asked.static_inputs and _takes_input_scale(c)]
    if asked.static_inputs and not measured:
        raise ValueError("only nvfp4 layers can be given static input scales, and none is chosen")
    kept_scales = frozenset(static - {layer.module for layer in measured})
    static |= {layer.module for layer in measured}
    cache = cache_scales.moved(source, asked.dialect) if layers else Cache()

    def source_of(choice: Choice) -> Source:
        return steps.source_of(
            choice.layer, dtype, choice.layout.row_multiple if choice.layout else 1
        )

    work = [*cache.steps, *(steps.copied(source.tensors[name]) for name in copied)]
    work += [steps.dense(choice.layer, dtype) for choice in dense]
    layouts = {choice.layer.module: choice.layout for choice in chosen if choice.layout}
    for choice in chosen:
        module, fused = choice.layer.module, list(map(source_of, choice.fused or [choice]))
        step = steps.stored(
            source_of(choice), layouts[module], fused, choice.is_kept, module in static
        )
        work.append(step)

    unquantized = [(name, source.tensors[name].shape) for name in copied]
    unquantized += [(choice.layer.name, choice.layer.shape) for choice in dense]
    scheme = Scheme(
        asked.dialect,
        layouts,
        roles.ignored(_linear_modules(unquantized), layouts),
        roles.names_of,
        sorted(filter(roles.is_head, layouts)),
        frozenset(static),
        # Only NVFP4 takes a static scale, and servers want the others' inputs quantized too.
        asked.dynamic_inputs or (asked.static_inputs and len(static) < len(layouts)),
        cache.is_fp8,
    )
    asked.dialect.config_files(scheme)  # It refuses a scheme that it cannot describe.

    notes = [*_inversion_notes(chosen, kept_scales), *_rounding_notes(chosen), *selection.notes]
    notes += [*cache.notes, *_option_notes(selection, asked, roles, layouts)]
    dropped = sum(
        _has_input_scale(c) and c.layer.module not in static for c in selection.choices.values()
    )
    if dropped and not is_weights_only:
        notes.append(f"dropped {dropped} input scales, which were calibrated for another format")

    names = {c.layout.format if c.is_kept else c.layout.name for c in chosen if c.layout}
    form = selection.form
    if not form and experts.FORM_KEY in source.metadata and not selection.is_restacked:
        form = experts.dense_form(source)
    return ConversionPlan(
        "repacked" if all(choice.is_kept for choice in chosen) else "quantized",
        ", ".join(sorted(names)),
        scheme,
        list(layouts),
        work,
        skipped,
        notes,
        split=selection.split,
        form=form,
        searched=[c.layer for c in chosen if c.layout and c.layout.searches and not c.is_kept],
        measured=measured,
    )


def sound_layers(source: Checkpoint) -> list[QuantizedLayer]:
    """Return the quantized layers, or refuse them if they cannot all be decoded.

    Lesser faults are added to the checkpoint's notes.
    """
    layers = quantized_layers(source)
    faults = findings(source, layers) if layers else []
    _refuse_fatal(faults, layers, keeps_input_scales=False)
    source.notes += [note for note in _fault_notes(source.path, faults) if note not in source.notes]
    return layers


def dense_view(
    source: Checkpoint, layers: list[QuantizedLayer]
) -> tuple[dict[str, Layer], list[StoredTensor]]:
    """Return what a dense copy would hold: the layers to decode by name, and the other tensors."""
    written: dict[str, Layer] = {layer.name: layer for layer in layers}
    done = {part.name for layer in layers for part in layer.parts}
    form = experts.dense_form(source)
    for stack in experts.restacked(source, written, form) if form else ():
        written[stack.name] = stack
        for member in (member for members in stack.members for member in members):
            written.pop(member.name, None)
            done.add(member.name)
    others = [tensor for name, tensor in source.tensors.items() if name not in done]
    return written, [tensor for tensor in others if not is_cache_tensor(tensor.name)]


def _decoding(
    source: Checkpoint, layers: list[QuantizedLayer], dtype: str | None
) -> ConversionPlan:
    if not layers:
        raise CheckpointError(f"{source.path} has no quantized layer to decode")
    written, kept = dense_view(source, layers)
    work = [steps.dense(layer, dtype_of(source, dtype)) for layer in written.values()]
    work += map(steps.copied, kept)
    notes = []
    dropped = sum(map(is_cache_tensor, source.tensors))
    if dropped := dropped + sum(layer.input_scale is not None for layer in layers):
        notes.append(f"dropped {dropped} input and KV cache scales, which a dense model lacks")
    formats = ", ".join(sorted({layer.format for layer in layers}))
    modules = [layer.module for layer in layers]
    return ConversionPlan("decoded", formats, None, modules, work, notes=notes, dtype=dtype)


def dtype_of(source: Checkpoint, asked: str | None) -> str:
    """Return the dtype that layers are decoded to, as a safetensors header spells it."""
    text = source.config.get("text_config")
    configs = (source.config, text if isinstance(text, dict) else {})
    given = (config.get(key) for config in configs for key in ("dtype", "torch_dtype"))
    spellings = {type_name(stored): spelling for spelling, stored in FLOAT_DTYPES.items()}
    return spellings.get(str(asked or next(filter(None, given), None)), "BF16")


def _linear_modules(tensors: Iterable[tuple[str, tuple[int, ...]]]) -> Iterable[str]:
    """Name the modules of these dense tensors that a loader might take to be quantized."""
    for name, shape in tensors:
        if len(shape) == 2 and name.endswith(".weight"):
            yield module_of(name)
        elif len(shape) == 3 and (block := experts.module_of_stack(name)):
            yield block


def _changes(choice: Choice, asked: Choices) -> bool:
    layer = choice.layer
    if not isinstance(layer, QuantizedLayer):
        return choice.layout is not None or layer.own_dtype is None
    if not (choice.is_kept and choice.layout and asked.dialect) or layer.window:
        return True
    return (layer.dialect, layer.format) != (asked.dialect.name, choice.layout.format)


def _has_input_scale(choice: Choice) -> bool:
    return isinstance(choice.layer, QuantizedLayer) and choice.layer.input_scale is not None


def _takes_input_scale(choice: Choice) -> bool:
    return bool(choice.layout and choice.layout.input_scale and choice.layout.has_tensor_scale)


def _keeps_input_scale(choice: Choice) -> bool:
    layer, layout = choice.layer, choice.layout
    if not (layout and layout.input_scale and isinstance(layer, QuantizedLayer)):
        return False
    return choice.is_kept and layer.input_scale is not None and layer.format == layout.format


def _inversion_notes(chosen: Sequence[Choice], static: frozenset[str]) -> list[str]:
    scales: dict[str, StoredTensor] = {}
    for choice in chosen:
        layer, layout = choice.layer, choice.layout
        if not (choice.is_kept and layout and isinstance(layer, QuantizedLayer)):
            continue
        if layer.tensor_scale and layer.scales_divide != layout.scales_divide:
            inverted = (layer.tensor_scale, layer.input_scale if layer.module in static else None)
            scales |= {scale.name: scale for scale in inverted if scale}
    values = [value for scale in scales.values() for value in scale.read().astype("f4").flat]
    # The product of two float32 numbers is exact in float64.
    with np.errstate(all="ignore"):  # A scale that has no reciprocal is refused later.
        errors = [abs(float(value) * float(np.float32(1) / value) - 1) for value in values]
    if not any(errors):
        note = "the dialects store reciprocal tensor scales, and every one inverted exactly"
        return [note] if errors else []
    return [
        f"inverting {sum(map(bool, errors))} of {len(errors)} tensor scales was inexact, by at "
        f"most {max(errors):.1e} of their value; codes and block scales are unchanged"
    ]


def _rounding_notes(chosen: Sequence[Choice]) -> list[str]:
    count = sum(not choice.is_kept and choice.layer.own_dtype is None for choice in chosen)
    note = (
        f"{count} of the layers were already quantized, so they are now rounded twice; quantizing "
        "the dense model would be more accurate"
    )
    return [note] if count else []


def _option_notes(
    selection: Selection, asked: Choices, roles: Roles, quantized: Iterable[str]
) -> Iterable[str]:
    taken = Counter(choice.rule.pattern for choice in selection.choices.values() if choice.rule)
    for rule in asked.rules:
        yield f"the rule {rule} took {taken[rule.pattern] or 'none'} of the layers"
    if asked.quantize_head and not any(map(roles.is_head, quantized)):
        reasons = selection.skipped | {n: choice.reason for n, choice in selection.choices.items()}
        heads = (why for name, why in reasons.items() if roles.is_head(module_of(name)) and why)
        cause = next(heads, "the files hold no output head, as when it is tied to the embedding")
        yield f"--quantize-head had no effect: {cause}"


def _tally(skipped: dict[str, str]) -> str:
    counts = [f"{count} x {reason}" for reason, count in Counter(skipped.values()).items()]
    return "; ".join(counts) or "it holds no tensors"
