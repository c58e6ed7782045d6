"""What a dialect's module defines: its layers, its layouts, and the dialect itself."""

import math
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from blockquant_spec import Grouped, Int4Weights, Quantized, Recipe
from blockquant_spec._support.floats import LARGEST, LEAST_NORMAL
from blockquant_spec.casts.scales import E4M3_NAN, E8M0_NAN

from ..._io.tensor_files import BAND_BYTES, FLOAT_DTYPES, Entry, StoredTensor
from ...errors import CheckpointError
from ..experts import Form
from ..layers import Band, Layer, Worker, is_finite
from ..sources import Checkpoint

SECTION = "quantization_config"
FP8_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}

NAN_SCALE, INVALID_TENSOR_SCALE = "nan_scale", "invalid_tensor_scale"
INVALID_GROUP_INDEX = "invalid_group_index"
# With a fault of one of these kinds, the weights cannot be decoded to finite values.
FATAL_KINDS = (NAN_SCALE, INVALID_TENSOR_SCALE, INVALID_GROUP_INDEX)

Pieces = Iterator[tuple[str, NDArray[Any]]]
Faults = Iterator[tuple[str, StoredTensor, str]]  # the kind, the tensor, and what is wrong with it


@dataclass(frozen=True, kw_only=True)
class QuantizedLayer(Layer):
    """A layer as a dialect has stored it. Its `origin` is the tensor of codes."""

    dialect: str
    format: str  # such as "nvfp4", "fp8_128x128" or "int4"
    scales: StoredTensor
    tensor_scale: StoredTensor | None = None
    input_scale: StoredTensor | None = None
    scales_divide: bool = False  # whether those two are divisors, rather than multipliers

    @property
    def parts(self) -> list[StoredTensor]:
        """All the tensors that belong to the layer."""
        parts = (self.origin, self.scales, self.tensor_scale, self.input_scale)
        return [part for part in parts if part is not None]

    @abstractmethod
    def read(self) -> Quantized | Grouped | Int4Weights | list[Int4Weights]:
        """Return the layer in memory, as `prepack` and `matmul` take it, without decoding it.

        Outputs are rows, whatever the files' orientation, and columns are in `input_order`. A
        stack of experts is a Grouped, or a list if it is int4, and `part` gives one of them. The
        arrays are copies, which outlive the files.
        """

    def input_order(self) -> NDArray[np.intp] | None:
        """Return the input that each column of `read` meets, or None if they are in order.

        The product is then `matmul(x[..., order], weights)`. Groups that the kernels cannot take
        as they lie, such as GPTQ's shuffled ones, are brought together and padded with zeros.
        """
        return None

    def factor(self, scale: StoredTensor, expert: int, divides: bool) -> np.float32:
        """Return an expert's tensor scale or input scale, as a divisor or as a multiplier."""
        values = scale.read().reshape(-1)
        value = np.float32(values[expert % len(values)])
        return value if divides == self.scales_divide else np.float32(1) / value

    def faults(self) -> Faults:
        """Read every scale, and yield what is wrong with them."""
        counts: Counter[str] = Counter()
        for band in self.scales.bands(BAND_BYTES // self.scales.array_dtype.itemsize):
            counts[NAN_SCALE] += nan_scale_count(band, self.scales.dtype == "F8_E4M3")
            counts["negative_scale"] += self.negative_count(band)
        for kind, count in (+counts).items():
            what = (
                "negative" if kind != NAN_SCALE else "NaN" if band.itemsize == 1 else "NaN or Inf"
            )
            yield (
                kind,
                self.scales,
                f"has {count} of its {math.prod(self.scales.shape)} scales {what}",
            )
        for scale in filter(None, (self.tensor_scale, self.input_scale)):
            for value in scale.read().astype(np.float32).flat:
                if not LEAST_NORMAL <= value <= LARGEST:
                    message = f"is {value:g}; expected a positive, finite, normal number"
                    yield INVALID_TENSOR_SCALE, scale, message
                    break

    def negative_count(self, scales: NDArray[Any]) -> int:
        """Count the scales below zero, if the format has no use for such."""
        return 0

    def __post_init__(self) -> None:
        for scale in filter(None, (self.tensor_scale, self.input_scale)):
            if scale.dtype not in FLOAT_DTYPES or math.prod(scale.shape) not in (1, self.experts):
                raise scale.error(
                    f"is {scale.dtype} of shape {list(scale.shape)}; expected a float"
                )


class Source(NamedTuple):
    """A layer on its way into a layout."""

    layer: Layer
    dtype: str  # of its values, as a safetensors header spells it
    height: int  # how many rows are in memory at once

    def bands(self) -> Iterator[Band]:
        return self.layer.bands(self.height)

    def values(self, worker: Worker) -> Iterator[NDArray[Any]]:
        return (self.layer.values(band, self.dtype, worker) for band in self.bands())


class Layout(ABC):
    """How one dialect writes one format, and the arithmetic with which it rounds to it."""

    input_scale: str | None = None  # what follows a module's name, if the format can have one
    scalar_shape: tuple[int, ...] = ()
    is_strict: bool = False  # whether it is asked for by a full name, which allows no other

    @property
    @abstractmethod
    def format(self) -> str:
        """The format's name, as a layer that is read back has it."""

    @property
    @abstractmethod
    def name(self) -> str:
        """The recipe's full name."""

    @property
    def short_name(self) -> str:
        """The name that asks for this layout with the arithmetic of the dialect's own library."""
        return self.format

    @property
    def row_multiple(self) -> int:
        """The rows that have to be in one band."""
        return 1

    @property
    def has_tensor_scale(self) -> bool:
        """Whether it has a scale that layers which a server joins must share."""
        return False

    @property
    def searches(self) -> bool:
        """Whether its rounding takes the importance of each input channel into account."""
        return False

    @property
    def scales_divide(self) -> bool:
        """Whether tensor scales and input scales are divisors, rather than multipliers."""
        return False

    @property
    def storage(self) -> Hashable:
        """What is equal among layouts that one scheme of a config describes."""
        return self.format

    @property
    def sharing(self) -> Hashable:
        """What must be equal among layers that a server joins."""
        return self.storage

    def with_recipe(self, recipe: Recipe) -> "Layout | None":
        """Return this layout with a recipe's arithmetic, or None if it cannot store the result."""
        return None

    def scale_for(self, amax: float) -> np.float32:
        """Return the tensor scale, or input scale, of values up to `amax`, if it has such."""
        raise NotImplementedError(f"{self.name} has no tensor scale")

    def refusal(self, layer: Layer) -> str | None:
        """Say why a layer's shape does not fit, or return None if it does."""
        return None

    @abstractmethod
    def entries(self, layer: Layer, dtype: str, is_kept: bool) -> list[Entry]:
        """List a layer's tensors, but for an input scale."""

    @abstractmethod
    def quantized(self, source: Source, fused: Sequence[Source], worker: Worker) -> Pieces:
        """Round a layer's values. `fused` are those that a server joins, itself among them."""

    @abstractmethod
    def can_keep(self, layer: QuantizedLayer) -> bool:
        """Tell whether a quantized layer's codes can be stored as they are."""

    @abstractmethod
    def kept(self, source: Source, fused: Sequence[Source], worker: Worker) -> Pieces:
        """Move the codes and scales of a layer that `can_keep` has accepted."""


class Scheme(NamedTuple):
    """What a config has to say of a quantized checkpoint."""

    dialect: "Dialect"
    layouts: Mapping[str, Layout]  # of each quantized module
    ignore: Sequence[str]  # the modules that are not quantized, under all their names
    names_of: Callable[[str], list[str]]  # gives every name that loaders have for a module
    heads: Sequence[str] = ()  # quantized heads, named because a server's are not of class Linear
    static_inputs: frozenset[str] = frozenset()  # the modules that have an input scale
    dynamic_inputs: bool = False  # whether the others' inputs are quantized as they come
    has_fp8_cache: bool = False


class Declaration(NamedTuple):
    """What a checkpoint's config says of its quantization."""

    dialect: "Dialect | None"
    section: dict[str, Any]
    path: Path

    def error(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.path} {cause}")

    def expect(self, key: str, *accepted: Any) -> None:
        """Refuse a section that has a key with another value. Letter case does not count."""
        value = self.section.get(key)
        if value is not None and (value.lower() if type(value) is str else value) not in accepted:
            expected = " or ".join(map(repr, accepted))
            raise self.error(f"has {key} {value!r}; only {expected} is read")


class Dialect(ABC):
    """One library's way to name, store and describe quantized layers.

    A dialect that is only read leaves `layouts` empty, and needs nothing that follows them.
    """

    name: ClassVar[str]
    methods: ClassVar[tuple[str, ...]]  # its values of quant_method
    own_key: ClassVar[str | None] = None  # shows a section to be its own, if that has no method
    # A tensor whose name ends in one of these changes what its layer's codes mean.
    marks: ClassVar[tuple[str, ...]] = ()
    side_file: ClassVar[str | None] = None  # where its config is, if not in config.json

    @abstractmethod
    def layer_at(
        self, scales: StoredTensor, checkpoint: Checkpoint, section: dict[str, Any]
    ) -> QuantizedLayer | None:
        """Return the layer of which this tensor holds the scales, if there is one.

        The section is empty unless the config names this dialect.
        """

    def section_in(self, side_file: dict[str, Any]) -> Any:
        """Return the part of the side file that stands for a config's section."""
        return side_file

    def check_config(self, declared: Declaration) -> None:  # noqa: B027
        """Refuse a config of this dialect under which we would misread the weights."""

    def check_tensors(self, others: Sequence[StoredTensor]) -> None:  # noqa: B027
        """Refuse any tensor that belongs to no layer, but changes what this dialect's compute."""

    def has_static_inputs(self, section: dict[str, Any]) -> bool | None:
        """Tell whether the config gives every layer an input scale or none, or else return None."""
        return None

    # The first is the default.
    layouts: ClassVar[Sequence[Layout]] = ()
    has_linear_layers: ClassVar[bool] = True  # False if it quantizes only experts
    can_stack: ClassVar[bool] = False  # whether any model's experts may stay stacked, if need be

    def layout_keeping(self, layer: QuantizedLayer) -> Layout | None:
        """Return a layout of the layer's own format that stores its codes as they are."""
        same = (layout for layout in self.layouts if layout.format == layer.format)
        return next((layout for layout in same if layout.can_keep(layer)), None)

    def experts_as(self, form: Form, model_type: str) -> Literal["stacks", "matrices", "always"]:
        """Say whether quantized experts stay "stacks" or become "matrices".

        "always" means that loaders expect matrices even of experts that are not quantized.
        """
        return "matrices"

    def cache_scale(self, attention: str, letter: str) -> Entry | None:
        """Describe the scale of an FP8 cache's keys ("k") or values ("v"), if it can have one."""
        return None

    def config_files(self, scheme: Scheme) -> tuple[dict[str, Any], dict[str, Any] | None]:
        """Return the config's section, and any side file. Refuse a scheme that they cannot say."""
        raise NotImplementedError(f"{self.name} is only read")


def entry(name: str, dtype: str, shape: Sequence[int]) -> Entry:
    itemsize = {"I64": 8, "I32": 4, "F32": 4, "BF16": 2, "F16": 2}.get(dtype, 1)
    return Entry(name, dtype, tuple(shape), math.prod(shape) * itemsize)


def nan_scale_count(scales: NDArray[Any], is_e4m3: bool) -> int:
    """Count the scales that are not finite, among floats or bytes. Bytes are E4M3 or E8M0."""
    if scales.dtype != np.uint8:
        return 0 if is_finite(scales) else int(np.count_nonzero(~np.isfinite(scales)))
    return int(np.count_nonzero(scales & 0x7F == E4M3_NAN if is_e4m3 else scales == E8M0_NAN))


def width_refusal(layer: Layer, block: int) -> str | None:
    width = layer.shape[-1]
    return f"its width, {width}, is not a multiple of {block}" if width % block else None


def as_regex(module: str) -> str:
    """Spell a name for a list that transformers reads as regexes, and servers as plain names."""
    return ".".join(map(re.escape, module.split(".")))
