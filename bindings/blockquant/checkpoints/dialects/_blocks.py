"""NVFP4 and the MX formats, in which each short block of a row has a scale of one byte.

Codes are packed low bits first, and scales are row-major.
"""

import math
from abc import abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockquant_spec import E2M1, E4M3, RECIPES, Grouped, Quantized, Recipe, stack
from blockquant_spec._support.floats import LARGEST, LEAST_NORMAL, Bytes
from blockquant_spec.casts.scales import E4M3_NAN

from ... import casts
from ..._arrays.base import transfer
from ..._io.tensor_files import BAND_BYTES, FLOAT_DTYPES, Entry, StoredTensor
from ..experts import is_dense_transposed
from ..layers import NOT_FINITE, Band, Layer, Worker, is_finite
from ..sources import Checkpoint
from ._base import (
    Faults,
    Layout,
    Pieces,
    QuantizedLayer,
    Source,
    entry,
    nan_scale_count,
    width_refusal,
)

# E4M3's powers of two go from 2^8 down to 2^-9.
_TOP, _BOTTOM = 8, -9
_E8M0_BIAS = 127

# compressed-tensors takes a float16 amax below 2^-14 for zero, which under this tensor amax is
# the amax of many blocks.
_LEAST_FLOAT16_MX_AMAX = 2.0**-10


@dataclass(frozen=True, kw_only=True)
class FloatLayer(QuantizedLayer):
    """A layer whose bands the casts decode."""

    @abstractmethod
    def band(self, band: Band) -> Quantized:
        """Return a band's codes and scales."""

    def values(self, band: Band, dtype: str, worker: Worker) -> NDArray[Any]:
        return decoded(self.band(band), dtype, worker)

    def read(self) -> Quantized | Grouped:
        return in_memory([self.band(band) for band in self.matrices()], len(self.shape) == 3)


@dataclass(frozen=True, kw_only=True)
class BlockLayer(FloatLayer):
    recipe: Recipe

    def band(self, band: Band) -> Quantized:
        data, scales = self.rows_of(self.origin, band), self.rows_of(self.scales, band)
        stored = self.tensor_scale
        factor = stored and self.factor(stored, band.expert, self.scales_divide)
        return Quantized(self.recipe, (len(data), self.shape[-1]), data, scales, factor)

    def negative_count(self, scales: NDArray[Any]) -> int:
        if self.recipe.scale_format != "e4m3":
            return 0
        return int(np.count_nonzero((scales > E4M3.sign_bit) & (scales != 0xFF)))

    def faults(self) -> Faults:
        yield from super().faults()
        if self.tensor_scale is None:
            return
        value = self.factor(self.tensor_scale, 0, self.scales_divide)
        if not LEAST_NORMAL <= value <= LARGEST:
            return
        factor = 1 / float(value) if self.scales_divide else float(value)
        # A right factor exceeds 1 only if a weight exceeds 2688, which trained ones never do.
        if factor > 1:
            bands = self.scales.bands(BAND_BYTES)
            largest = max(band.max(where=band < E4M3_NAN, initial=0) for band in bands)
            peak = float(E4M3.decode(np.array([largest], np.uint8))[0]) * E2M1.max_value
            use = f"{self.dialect} {'divides' if self.scales_divide else 'multiplies'} by it"
            message = (
                f"looks inverted: {use}, and {value:g} gives weights up to {peak * factor:.3g}, "
                f"where its reciprocal gives {peak / factor:.3g}"
            )
            yield "inverted_tensor_scale", self.tensor_scale, message


@dataclass(frozen=True)
class BlockLayout(Layout):
    """The tensors' names follow the module's, or a stack's."""

    recipe: Recipe
    codes: str
    codes_dtype: str = "U8"
    scales: str = ".weight_scale"
    tensor_scale: str | None = None
    input_scale: str | None = None
    scalar_shape: tuple[int, ...] = ()
    has_block_axis: bool = False  # whether codes are [..., blocks, bytes]
    is_strict: bool = False  # whether the recipe was asked for by its full name
    # The kind of tensor scale in the files, if the recipe keeps the amax in its place.
    stored_kind: str | None = None

    @property
    def name(self) -> str:
        return self.recipe.name

    @property
    def format(self) -> str:
        return _FORMATS[self.recipe.element.name, self.recipe.scale_format]

    @property
    def has_tensor_scale(self) -> bool:
        return self.tensor_scale is not None

    @property
    def scales_divide(self) -> bool:
        return (self.stored_kind or self.recipe.tensor_scale_kind) == "encode"

    @property
    def searches(self) -> bool:
        return self.recipe.searches

    @property
    def sharing(self) -> Hashable:
        recipe = self.recipe
        rule = recipe.tensor_rule, recipe.bound, recipe.work_dtype, self.is_strict
        return (self.format, rule) if self.tensor_scale else self.format

    def layer_at(
        self,
        dialect: str,
        scales: StoredTensor,
        checkpoint: Checkpoint,
        is_transposed: bool = False,
    ) -> BlockLayer | None:
        """Return the layer in this layout whose scales these are, if there is one."""
        if not scales.name.endswith(self.scales) or len(scales.shape) not in (2, 3):
            return None

        def oriented(shape: tuple[int, ...]) -> tuple[int, ...]:
            return (*shape[:-2], *shape[:-3:-1]) if is_transposed else shape

        module = scales.name.removesuffix(self.scales)
        *rows, blocks = oriented(scales.shape)
        shape = (*rows, blocks * self.recipe.block)
        codes, tensor_scale, input_scale = (
            checkpoint.tensors.get(module + name) if name is not None else None
            for name in (self.codes, self.tensor_scale, self.input_scale)
        )
        if codes is None or (self.tensor_scale and tensor_scale is None):
            return None
        for found, wanted in zip((codes, scales), self._entries(module, shape), strict=False):
            dtypes = ("U8", "I8", "F8_E8M0") if wanted.dtype == "U8" else (wanted.dtype,)
            if found.dtype not in dtypes or oriented(found.shape) != wanted.shape:
                return None
        return BlockLayer(
            name=dense_name(module, shape),
            whole_shape=shape,
            origin=codes,
            is_transposed=is_transposed,
            outputs_last=is_transposed or (len(shape) == 3 and is_dense_transposed(checkpoint)),
            dialect=dialect,
            format=self.format,
            scales=scales,
            tensor_scale=tensor_scale,
            input_scale=input_scale,
            scales_divide=self.scales_divide,
            recipe=self.recipe,
        )

    def with_recipe(self, recipe: Recipe) -> Layout | None:
        fields = ("element", "block", "scale_format", "square", "per_line")
        if any(getattr(recipe, name) != getattr(self.recipe, name) for name in fields):
            return None
        kind = self.recipe.tensor_scale_kind
        if recipe.tensor_scale_kind == kind:
            return replace(self, recipe=recipe, is_strict=True)
        # No dialect has its own recipe that chooses among scales, so these get its tensor scale.
        if recipe.tensor_scale_kind == "amax" and recipe.candidates != "one":
            return replace(self, recipe=recipe, is_strict=True, stored_kind=kind)
        return None

    def scale_for(self, amax: float) -> np.float32:
        return self._factor(amax, RECIPES["nvfp4"].bound)

    def refusal(self, layer: Layer) -> str | None:
        return width_refusal(layer, self.recipe.block)

    def entries(self, layer: Layer, dtype: str, is_kept: bool) -> list[Entry]:
        return self._entries(layer.module, layer.shape)

    def quantized(self, source: Source, fused: Sequence[Source], worker: Worker) -> Pieces:
        recipe, amax = self.recipe, None
        if recipe.tensor_rule:
            amax = max(_amax(sibling, worker) for sibling in fused)
            if len({sibling.dtype for sibling in fused}) > 1:
                # Otherwise each would round the shared tensor scale to its own dtype.
                recipe = recipe.replace(work_dtype="float32")
        if recipe.work_dtype == "input" and _underflows(recipe, source, amax, worker):
            if self.is_strict:
                remark = f"lost most of their weights, which are too small for {self.name}; "
                remark += f"--recipe {self.format} keeps them"
            else:
                remark = f"were computed in float32, since {self.name} would make zeros of them"
                rule = recipe.tensor_rule and "range/amax"  # It cannot overflow.
                recipe = recipe.replace(work_dtype="float32", tensor_rule=rule)
            worker.remarks[remark].append(source.layer.module)
        bands = rounded(source, recipe, amax, worker)
        if self.stored_kind and amax is not None:
            factor = self._factor(amax, recipe.bound)
            bands = (Quantized(recipe, q.shape, q.data, q.scales, factor) for q in bands)
        return self._pieces(source.layer, bands)

    def can_keep(self, layer: QuantizedLayer) -> bool:
        widens = (layer.format, self.format) == ("mxfp4", "nvfp4")
        return isinstance(layer, BlockLayer) and (layer.format == self.format or widens)

    def kept(self, source: Source, fused: Sequence[Source], worker: Worker) -> Pieces:
        layer = source.layer
        assert isinstance(layer, BlockLayer)
        if layer.format != self.format:
            return self._pieces(layer, self._as_nvfp4(source, fused, worker))
        stored, expert = layer.tensor_scale, layer.matrices()[0].expert
        factor = stored and layer.factor(stored, expert, self.scales_divide)
        bands = map(layer.band, source.bands())
        return self._pieces(
            layer, (Quantized(self.recipe, q.shape, q.data, q.scales, factor) for q in bands)
        )

    def _as_nvfp4(
        self, source: Source, fused: Sequence[Source], worker: Worker
    ) -> Iterator[Quantized]:
        """Give MXFP4's codes NVFP4's scales. The largest block scale becomes 2^8."""
        layer = source.layer
        assert isinstance(layer, BlockLayer)
        largest = max(_largest_exponent(sibling, worker) for sibling in fused)
        shift = int(np.clip(largest - _TOP, -126, 126)) if largest > -_E8M0_BIAS else 0
        factor = np.float32(2.0 ** (-shift if self.scales_divide else shift))
        exponents = np.arange(256) - _E8M0_BIAS - shift
        scale_of = E4M3.encode(np.exp2(exponents.clip(_BOTTOM, _TOP)).astype(np.float32))
        is_exact = True
        for band in source.bands():
            q = layer.band(band)
            data = q.data
            if (is_low := q.scales < _BOTTOM + _E8M0_BIAS + shift).any():
                data = data.copy()
                blocks = data.reshape(*q.scales.shape, -1)
                is_exact &= not (blocks[is_low] & 0x77).any()
                deficits = _BOTTOM - exponents[q.scales[is_low]]
                blocks[is_low] = _HALVED[
                    deficits.clip(max=len(_HALVED) - 1)[:, None], blocks[is_low]
                ]
            yield Quantized(self.recipe, q.shape, data, scale_of[q.scales].repeat(2, 1), factor)
        remark = "went from mxfp4 to nvfp4 without loss"
        if not is_exact:
            remark = "went from mxfp4 to nvfp4 without loss, but for blocks whose scale is more "
            remark += "than 2^17 times less than the largest, which were rounded again"
        worker.remarks[remark].append(layer.module)

    def _factor(self, amax: float, bound: int) -> np.float32:
        """Return the g that `nvfp4` derives from an amax, or its d if the dialect multiplies."""
        recipe = RECIPES["nvfp4"].replace(tensor_rule="range/amax", bound=bound)
        block = np.zeros((1, recipe.block), np.float32)
        g = np.float32(casts.quantize(block, recipe, amax=amax, threads=1).tensor_scale)
        return g if self.scales_divide else max(np.float32(1) / g, LEAST_NORMAL)

    def _entries(self, module: str, shape: tuple[int, ...]) -> list[Entry]:
        *rows, columns = shape
        recipe = self.recipe
        blocks, block_bytes = columns // recipe.block, recipe.block * recipe.element.bits // 8
        line = (blocks, block_bytes) if self.has_block_axis else (blocks * block_bytes,)
        scales_dtype = "F8_E4M3" if recipe.scale_format == "e4m3" else "U8"
        entries = [
            entry(module + self.codes, self.codes_dtype, (*rows, *line)),
            entry(module + self.scales, scales_dtype, (*rows, blocks)),
        ]
        if self.tensor_scale:
            entries.append(entry(module + self.tensor_scale, "F32", self.scalar_shape))
        return entries

    def _pieces(self, layer: Layer, bands: Iterable[Quantized]) -> Pieces:
        for q in bands:
            yield layer.module + self.codes, q.data
            yield layer.module + self.scales, q.scales
        if self.tensor_scale:
            yield layer.module + self.tensor_scale, q.tensor_scale


_FORMATS = {
    (RECIPES[name].element.name, RECIPES[name].scale_format): name
    for name in ("nvfp4", "mxfp4", "mxfp6_e2m3", "mxfp8")
}


def _halving_table() -> Bytes:
    """Return what each byte of two E2M1 codes becomes if its values are halved 0 to 5 times."""
    values = E2M1.decode(np.arange(16, dtype=np.uint8))
    codes = E2M1.encode(values * np.exp2(-np.arange(6, dtype=np.float32))[:, None])
    return (codes[:, :, None] << 4 | codes[:, None, :]).reshape(-1, 256).astype(np.uint8)


_HALVED = _halving_table()


def dense_name(module: str, shape: Sequence[int]) -> str:
    """Name a layer's dense tensor. A stack of experts is a parameter, and not a module."""
    return module if len(shape) == 3 and module.endswith("_proj") else f"{module}.weight"


def decoded(q: Quantized, dtype: str, worker: Worker) -> NDArray[Any]:
    """Decode a band on the worker's device, and return its values on the host."""
    q = transfer(q, worker.device.upload)
    return worker.device.download(casts.dequantize(q, FLOAT_DTYPES[dtype], threads=worker.threads))


def rounded(
    source: Source, recipe: Recipe, amax: float | None, worker: Worker
) -> Iterator[Quantized]:
    """Quantize a layer's bands, and refuse values that are not finite."""
    device = worker.device
    for band, values in zip(source.bands(), source.values(worker), strict=True):
        weights = worker.importance.get((source.layer.name, band.expert))
        x, importance = device.upload(values), weights if recipe.searches else None
        q = casts.quantize(x, recipe, amax=amax, importance=importance, threads=worker.threads)
        q = transfer(q, device.download)
        # Where the recipe marks such blocks, the few scales can be searched in place of the values.
        if recipe.non_finite == "nan_block":
            is_sound = not nan_scale_count(q.scales, recipe.scale_format == "e4m3")
        else:
            is_sound = is_finite(values)
        if not is_sound:
            raise source.layer.origin.error(NOT_FINITE)
        yield q


def in_memory(members: Sequence[Quantized], is_stack: bool) -> Quantized | Grouped:
    """Copy one matrix, or a stack's matrices into the shared buffers of a Grouped."""
    return stack(members) if is_stack else transfer(members[0], np.array)


def _amax(source: Source, worker: Worker) -> float:
    key = "amax", source.layer.name
    if key not in worker.known:
        bands = map(worker.device.upload, source.values(worker))
        worker.known[key] = max(float(casts.amax(band, threads=worker.threads)) for band in bands)
    if math.isinf(worker.known[key]):
        raise source.layer.origin.error(NOT_FINITE)
    return worker.known[key]


def _underflows(recipe: Recipe, source: Source, amax: float | None, worker: Worker) -> bool:
    """Tell whether a recipe that works in the weights' dtype would round most of them to zero."""
    if amax is None:
        return source.dtype == "F16" and 0 < _amax(source, worker) < _LEAST_FLOAT16_MX_AMAX
    # A tensor scale that overflows is replaced by 1.
    block = np.zeros((1, recipe.block), FLOAT_DTYPES[source.dtype])
    return 0 < amax < 1 and casts.quantize(block, recipe, amax=amax, threads=1).tensor_scale == 1


def _largest_exponent(source: Source, worker: Worker) -> int:
    """Return the exponent of the largest scale of an MXFP4 layer's blocks that are not all zero."""
    key, layer = ("exponent", source.layer.name), source.layer
    assert isinstance(layer, BlockLayer)
    if key not in worker.known:
        largest = 0
        for q in map(layer.band, source.bands()):
            words = q.data.view(np.uint64) & np.uint64(0x7777777777777777)
            is_used = (words[:, 0::2] | words[:, 1::2]) != 0
            largest = max(largest, int((q.scales * is_used).max()))
        worker.known[key] = largest - _E8M0_BIAS
    return worker.known[key]
