"""Names a checkpoint's dialect, and looks for the faults that make a served model talk nonsense."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockquant_spec import E4M3
from blockquant_spec._support.float_mode import in_default_float_mode
from blockquant_spec._support.floats import LARGEST, LEAST_NORMAL, Bytes
from blockquant_spec.casts.scales import E4M3_NAN, E8M0_NAN

from .._io.tensor_files import BAND_BYTES
from .configs import declared_method
from .dialects import DENSE, GPT_OSS, QuantizedLayer, quantized_layers, scalar_of
from .roles import fused_groups
from .sources import CONFIG_FILE, Checkpoint, open_checkpoint

# With a finding of one of these kinds, the weights cannot be decoded to finite values.
NAN_SCALE, INVALID_TENSOR_SCALE = "nan_scale", "invalid_tensor_scale"


@dataclass(frozen=True)
class Finding:
    """One fault of a checkpoint.

    Attributes:
        kind: Its name, such as "nan_scale". docs/checkpoints.md lists them.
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
        dialect: "compressed-tensors", "modelopt", "gpt-oss" or "dense".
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
    declared_method(checkpoint)
    layers = quantized_layers(checkpoint)
    return Inspection(
        dialect=dialect_of(layers),
        formats=dict(Counter(layer.layout.format for layer in layers)),
        other_tensors=len(checkpoint.tensors) - sum(len(layer.parts) for layer in layers),
        shards=len(checkpoint.shards),
        nbytes=sum(tensor.nbytes for tensor in checkpoint.tensors.values()),
        findings=findings(checkpoint, layers),
    )


def dialect_of(layers: list[QuantizedLayer]) -> str:
    return " and ".join(sorted({layer.layout.dialect for layer in layers})) or DENSE


def findings(checkpoint: Checkpoint, layers: list[QuantizedLayer]) -> list[Finding]:
    found = list(_config_findings(checkpoint, layers))
    for layer in layers:
        found += _scale_findings(layer)
    return [*found, *_fused_findings(layers)]


def _config_findings(checkpoint: Checkpoint, layers: list[QuantizedLayer]) -> Iterator[Finding]:
    method, dialect = declared_method(checkpoint), dialect_of(layers)
    declared = GPT_OSS if method == "mxfp4" else method or DENSE
    if checkpoint.config and declared != dialect:
        message = f"describes a {declared} checkpoint, but the tensors are {dialect}"
        yield Finding("config_mismatch", str(checkpoint.folder / CONFIG_FILE), "", message)


def _scale_findings(layer: QuantizedLayer) -> Iterator[Finding]:
    recipe, scales = layer.layout.recipe, layer.scales
    nans = negatives = largest = 0
    for band in scales.bands(BAND_BYTES):
        nans += nan_scale_count(band, recipe.scale_format)
        if recipe.scale_format == "e4m3":
            negatives += int(np.count_nonzero((band > E4M3.sign_bit) & (band != 0xFF)))
            largest = max(largest, int(band.max(where=band < E4M3_NAN, initial=0)))
    for kind, count, what in ((NAN_SCALE, nans, "NaN"), ("negative_scale", negatives, "negative")):
        if count:
            message = f"has {count} of its {scales.nbytes} scales {what}"
            yield Finding(kind, str(scales.path), scales.name, message)

    for tensor in filter(None, (layer.tensor_scale, layer.input_scale)):
        value = scalar_of(tensor)
        if not LEAST_NORMAL <= value <= LARGEST:
            message = f"is {value:g}; expected a positive, finite, normal number"
            yield Finding(INVALID_TENSOR_SCALE, str(tensor.path), tensor.name, message)
        elif tensor is layer.tensor_scale:
            divides = recipe.tensor_scale_kind == "encode"
            factor = 1 / float(value) if divides else float(value)
            # A right factor exceeds 1 only if a weight exceeds 2688, which trained ones never do.
            if factor > 1:
                peak = float(E4M3.decode(np.array([largest], np.uint8))[0])
                peak *= recipe.element.max_value
                use = f"{layer.layout.dialect} {'divides' if divides else 'multiplies'} by it"
                message = (
                    f"looks inverted: {use}, and {value:g} gives weights up to "
                    f"{peak * factor:.3g}, where its reciprocal gives {peak / factor:.3g}"
                )
                yield Finding("inverted_tensor_scale", str(tensor.path), tensor.name, message)


def _fused_findings(layers: list[QuantizedLayer]) -> Iterator[Finding]:
    stored = {layer.module: layer.tensor_scale for layer in layers if layer.tensor_scale}
    for group in fused_groups(stored):
        values = {module.rpartition(".")[2]: scalar_of(stored[module]) for module in group}
        if len({value.tobytes() for value in values.values()}) > 1:
            listing = ", ".join(f"{name} {value!s}" for name, value in values.items())
            first = stored[group[0]]
            message = f"differs among layers that servers fuse under one scale: {listing}"
            yield Finding("fused_scales_differ", str(first.path), first.name, message)


def nan_scale_count(scales: Bytes, scale_format: str) -> int:
    is_nan = scales == E8M0_NAN if scale_format == "e8m0" else (scales & 0x7F) == E4M3_NAN
    return int(np.count_nonzero(is_nan))


def is_finite(x: NDArray[Any]) -> bool:
    """Tell whether a float array holds neither NaN nor Inf.

    It compares bit patterns, which is many times faster than np.isfinite and allocates nothing.
    """
    signed, unsigned = (np.dtype(f"{kind}{x.itemsize}") for kind in "iu")
    infinities = np.array([np.inf, -np.inf], x.dtype)
    return bool(
        x.view(signed).max(initial=0) < infinities.view(signed)[0]
        and x.view(unsigned).max(initial=0) < infinities.view(unsigned)[1]
    )
