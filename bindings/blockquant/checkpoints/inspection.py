"""Names a checkpoint's dialect, and looks for the faults that make a served model talk nonsense."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from blockquant_spec._support.float_mode import in_default_float_mode

from .dialects import DENSE, FATAL_KINDS, QuantizedLayer, declaration, quantized_layers
from .experts import block_of
from .roles import fused_groups
from .sources import Checkpoint, open_checkpoint

MISSING_INPUT_SCALE = "missing_input_scale"


@dataclass(frozen=True)
class Finding:
    """One fault of a checkpoint.

    Attributes:
        kind: Its name, such as "nan_scale". docs/checkpoint-formats.md lists them.
        file: The file that has it.
        tensor: The tensor that has it, or "" if it is in the config.
        message: What is wrong, as the rest of a sentence about the tensor.
    """

    kind: str
    file: str
    tensor: str
    message: str

    def __str__(self) -> str:
        return " ".join(filter(None, (f"{self.file}:", self.tensor, self.message)))


@dataclass(frozen=True)
class Inspection:
    """What `inspect` found.

    Attributes:
        dialect: Such as "compressed-tensors", "fp8" or "gptq"; or "dense".
        formats: How many layers have each format, such as "nvfp4".
        other_tensors: How many tensors are not part of a quantized layer.
        shards: The number of safetensors files.
        nbytes: The size of all tensors.
        findings: The faults, if any.
    """

    dialect: str
    formats: dict[str, int]
    other_tensors: int
    shards: int
    nbytes: int
    findings: list[Finding]


@in_default_float_mode
def inspect(source: str | os.PathLike[str], *, revision: str | None = None) -> Inspection:
    """Name a checkpoint's dialect, and look for faults. It reads every scale, but no codes.

    Args:
        source: A model folder, a safetensors file, or a hub name such as "owner/model".
        revision: The branch, tag or commit of a hub name.

    Returns:
        An `Inspection`.
    """
    checkpoint = open_checkpoint(source, revision)
    layers = quantized_layers(checkpoint)
    return Inspection(
        dialect=dialect_of(layers),
        formats=dict(Counter(layer.format for layer in layers)),
        other_tensors=len(checkpoint.tensors) - sum(len(layer.parts) for layer in layers),
        shards=len(checkpoint.shards),
        nbytes=sum(tensor.nbytes for tensor in checkpoint.tensors.values()),
        findings=findings(checkpoint, layers),
    )


def dialect_of(layers: list[QuantizedLayer]) -> str:
    return " and ".join(sorted({layer.dialect for layer in layers})) or DENSE


def findings(checkpoint: Checkpoint, layers: list[QuantizedLayer]) -> list[Finding]:
    found = list(_config_findings(checkpoint, layers))
    for layer in layers:
        for kind, tensor, message in layer.faults():
            found.append(Finding(kind, str(tensor.path), tensor.name, message))
    return [*found, *_fused_findings(layers), *_input_findings(checkpoint, layers)]


def is_fatal(finding: Finding, is_of_an_input_scale: bool, keeps_input_scales: bool) -> bool:
    """Tell whether a finding stops a conversion, which it does if the result would have it too."""
    if is_of_an_input_scale or finding.kind == MISSING_INPUT_SCALE:
        return keeps_input_scales
    return finding.kind in FATAL_KINDS


def _config_findings(checkpoint: Checkpoint, layers: list[QuantizedLayer]) -> Iterator[Finding]:
    declared, found = declaration(checkpoint), dialect_of(layers)
    name = declared.dialect.name if declared.dialect else DENSE
    if checkpoint.config and name != found:
        message = f"describes a {name} checkpoint, but the tensors are {found}"
        yield Finding("config_mismatch", str(declared.path), "", message)


def _fused_findings(layers: list[QuantizedLayer]) -> Iterator[Finding]:
    by_module = {layer.module: layer for layer in layers}
    stored = {layer.module: layer.tensor_scale for layer in layers if layer.tensor_scale}
    for group in fused_groups(stored):
        values = {
            module.rpartition(".")[2]: layer.factor(stored[module], 0, layer.scales_divide)
            for module in group
            for layer in [by_module[module]]
        }
        if len({value.tobytes() for value in values.values()}) > 1:
            listing = ", ".join(f"{name} {value!s}" for name, value in values.items())
            first = stored[group[0]]
            message = f"differs among layers that servers fuse under one scale: {listing}"
            yield Finding("fused_scales_differ", str(first.path), first.name, message)


def _input_findings(checkpoint: Checkpoint, layers: list[QuantizedLayer]) -> Iterator[Finding]:
    """Find the layers without an input scale where the config, or their siblings, call for one."""
    declared = declaration(checkpoint)
    is_static = declared.dialect.has_static_inputs(declared.section) if declared.dialect else None
    by_module = {layer.module: layer for layer in layers}
    blocks = defaultdict(list)
    for module in by_module:
        blocks[block_of(module)].append(module)
    blocks.pop(None, None)

    causes = dict.fromkeys(by_module, "the config declares one") if is_static else {}
    for group in [*fused_groups(by_module), *blocks.values()] if is_static is None else ():
        if having := next((module for module in group if by_module[module].input_scale), None):
            causes |= dict.fromkeys(group, f"{having}, which a server joins with it, has one")
    for module, cause in causes.items():
        if by_module[module].input_scale is None:
            codes, message = by_module[module].origin, f"has no input scale, but {cause}"
            yield Finding(MISSING_INPUT_SCALE, str(codes.path), codes.name, message)
