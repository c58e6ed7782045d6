"""How each dialect stores a quantized layer: the names, dtypes and shapes of its tensors."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from blockquant_spec import RECIPES, Quantized, Recipe

from .._io.tensor_files import FLOAT_DTYPES, Entry, StoredTensor
from .sources import Checkpoint

COMPRESSED_TENSORS, MODELOPT, GPT_OSS, DENSE = "compressed-tensors", "modelopt", "gpt-oss", "dense"


@dataclass(frozen=True)
class Layout:
    """How one dialect stores one format. The tensors' names follow a layer's prefix.

    Codes are packed low bits first, and scales are row-major.
    """

    dialect: str
    recipe: Recipe  # the arithmetic of the dialect's own library
    codes: str
    codes_dtype: str = "U8"
    scales: str = "weight_scale"
    tensor_scale: str | None = None
    input_scale: str | None = None  # of the same kind as the tensor scale; optional
    scalar_shape: tuple[int, ...] = ()

    @property
    def format(self) -> str:
        return self.recipe.name.partition(":")[0]

    @property
    def scales_dtype(self) -> str:
        return "F8_E4M3" if self.recipe.scale_format == "e4m3" else "U8"

    def entries(self, prefix: str, shape: tuple[int, ...]) -> list[Entry]:
        """List the codes, the scales and any tensor scale of a [..., rows, columns] weight."""
        *rows, columns = shape
        blocks, block_bytes = columns // self.recipe.block, self.block_bytes
        line = (blocks, block_bytes) if self.dialect == GPT_OSS else (blocks * block_bytes,)
        count = math.prod(rows) * blocks
        entries = [
            Entry(prefix + self.codes, self.codes_dtype, (*rows, *line), count * block_bytes),
            Entry(prefix + self.scales, self.scales_dtype, (*rows, blocks), count),
        ]
        if self.tensor_scale:
            entries.append(self.scalar(prefix + self.tensor_scale))
        return entries

    def scalar(self, name: str) -> Entry:
        return Entry(name, "F32", self.scalar_shape, 4)

    @property
    def block_bytes(self) -> int:
        return self.recipe.block * self.recipe.element.bits // 8


LAYOUTS = (
    Layout(
        COMPRESSED_TENSORS,
        RECIPES["nvfp4:compressed-tensors"],
        "weight_packed",
        tensor_scale="weight_global_scale",
        input_scale="input_global_scale",
        scalar_shape=(1,),
    ),
    Layout(COMPRESSED_TENSORS, RECIPES["mxfp4:compressed-tensors"], "weight_packed"),
    Layout(COMPRESSED_TENSORS, RECIPES["mxfp6_e2m3:compressed-tensors"], "weight_packed"),
    Layout(COMPRESSED_TENSORS, RECIPES["mxfp8:compressed-tensors"], "weight", "F8_E4M3"),
    Layout(
        MODELOPT,
        RECIPES["nvfp4:modelopt"],
        "weight",
        tensor_scale="weight_scale_2",
        input_scale="input_scale",
    ),
    Layout(GPT_OSS, RECIPES["mxfp4"], "_blocks", scales="_scales"),
)

# A tensor with one of these names changes what its layer's codes mean.
_QUANTIZATION_PARTS = (
    "weight_packed",
    "weight_scale",
    "weight_scale_2",
    "weight_global_scale",
    "weight_scale_inv",
    "weight_zero_point",
    "weight_g_idx",
    "pre_quant_scale",
    "qweight",
    "proj_blocks",
    "proj_scales",
)


@dataclass(frozen=True)
class QuantizedLayer:
    prefix: str  # such as "model.layers.0.mlp.up_proj."
    layout: Layout
    shape: tuple[int, ...]  # [rows, columns], after an axis of experts in gpt-oss
    codes: StoredTensor
    scales: StoredTensor
    tensor_scale: StoredTensor | None
    input_scale: StoredTensor | None

    @property
    def module(self) -> str:
        return self.prefix.removesuffix(".")

    @property
    def parts(self) -> list[StoredTensor]:
        parts = (self.codes, self.scales, self.tensor_scale, self.input_scale)
        return [part for part in parts if part is not None]

    def bands(self, rows: int) -> Iterator[Quantized]:
        """Yield the layer in consecutive bands of this many rows."""
        recipe, columns = self.layout.recipe, self.shape[-1]
        blocks = columns // recipe.block
        width = blocks * self.layout.block_bytes
        tensor_scale = self.tensor_scale and scalar_of(self.tensor_scale)
        pairs = zip(self.codes.bands(rows * width), self.scales.bands(rows * blocks), strict=True)
        for codes, scales in pairs:
            data, scales = codes.reshape(-1, width), scales.reshape(-1, blocks)
            yield Quantized(recipe, (len(data), columns), data, scales, tensor_scale)


def scalar_of(tensor: StoredTensor) -> np.float32:
    return np.float32(next(tensor.bands(1))[0])


def quantized_layers(checkpoint: Checkpoint) -> list[QuantizedLayer]:
    """Find the quantized layers from the tensors alone, and refuse a scheme not in LAYOUTS."""
    tensors = checkpoint.tensors
    layers = []
    for name in tensors:
        for layout in LAYOUTS:
            if name.endswith(layout.scales):
                layer = _layer_at(name.removesuffix(layout.scales), layout, tensors)
                layers += [layer] if layer else []

    claimed = {part.name for layer in layers for part in layer.parts}
    for tensor in tensors.values():
        has_codes = tensor.name.endswith(".weight") and tensor.dtype[:2] in ("F8", "U8", "I8")
        if tensor.name not in claimed and (has_codes or tensor.name.endswith(_QUANTIZATION_PARTS)):
            raise tensor.error(
                f"({tensor.dtype}, shape {list(tensor.shape)}) is not part of a complete NVFP4 or "
                "MX layer of compressed-tensors, ModelOpt or gpt-oss"
            )
    return layers


def _layer_at(
    prefix: str, layout: Layout, tensors: dict[str, StoredTensor]
) -> QuantizedLayer | None:
    scales = tensors[prefix + layout.scales]
    if len(scales.shape) != (3 if layout.dialect == GPT_OSS else 2) or scales.nbytes == 0:
        return None
    shape = (*scales.shape[:-1], scales.shape[-1] * layout.recipe.block)
    for entry in layout.entries(prefix, shape)[:2]:
        found = tensors.get(entry.name)
        if found is None or (found.dtype, found.shape) != (entry.dtype, entry.shape):
            return None
    tensor_scale, input_scale = (
        tensors.get(prefix + name) if name else None
        for name in (layout.tensor_scale, layout.input_scale)
    )
    if layout.tensor_scale and tensor_scale is None:
        return None
    for scalar in filter(None, (tensor_scale, input_scale)):
        if scalar.dtype not in FLOAT_DTYPES or math.prod(scalar.shape) != 1:
            raise scalar.error(f"is {scalar.dtype} of shape {list(scalar.shape)}; expected a float")
    codes = tensors[prefix + layout.codes]
    return QuantizedLayer(prefix, layout, shape, codes, scales, tensor_scale, input_scale)
