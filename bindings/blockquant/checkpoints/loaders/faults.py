"""Where transformers 5.27, with compressed-tensors 0.21, fails on a checkpoint that is sound.

Each rule follows one step of its loading, and the tests' sweep of architectures holds it to that.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ..dialects import Layout, Scheme
from ..experts import Form, block_of
from .outline import Outline

Shapes = Mapping[str, tuple[int, ...]]

_CUTS_ROWS = {"Chunk", "Split", "Concatenate"}
_TILE = re.compile(r"fp8_(\d+)x(\d+)")


class Fault(NamedTuple):
    cause: str  # what transformers does
    remedy: str | None  # options of `convert` that avoid it


class Result(NamedTuple):
    """A converted checkpoint, as far as loading it goes."""

    scheme: Scheme
    shapes: Shapes  # of the tensors that are written
    outline: Outline
    model_type: str

    @property
    def experts(self) -> dict[str, Layout]:
        """The quantized matrices that transformers would have to stack."""
        scheme, outline = self.scheme, self.outline
        is_patched = scheme.dialect.name == "compressed-tensors" and (
            scheme.dialect.experts_as(Form(), self.model_type) == "always"
        )
        return {
            module: layout
            for module, layout in scheme.layouts.items()
            if block_of(module) and not (is_patched or outline.is_linear(module))
        }

    @property
    def layers(self) -> dict[str, Layout]:
        """The other quantized modules."""
        experts = self.experts
        return {name: each for name, each in self.scheme.layouts.items() if name not in experts}


def faults(result: Result) -> Iterator[Fault]:
    """Yield what no argument of `from_pretrained` avoids."""
    if result.scheme.dialect.name == "compressed-tensors":
        yield from _of_experts(result)
        yield from _of_dense_parts(result)
        yield from _of_rearranged_layers(result)
        if (module := read_while_loading(result)) and not can_decode_at_once(result):
            cause = (
                f"reads the weight of {module} before it is decoded, and cannot decode it sooner"
            )
            yield Fault(cause, "--recipe mxfp8")
    elif result.scheme.dialect.name == "fp8":
        for module, layout in result.scheme.layouts.items():
            shape = result.shapes.get(f"{module}.weight") or result.shapes[module]
            if any(size > side and size % side for size, side in _sides(shape, layout)):
                cause = f"misreads ragged tiles, as in {module}, unless it runs them on an FP8 GPU"
                yield Fault(cause, None if result.experts else "--recipe fp8")
                return


def read_while_loading(result: Result) -> str | None:
    """Name a packed layer whose `weight` the model's initializer reads, if there is one."""
    read = set(result.outline.read_by_initializer)
    packed = (name for name in result.layers if f"{name}.weight" not in result.shapes)
    return next((m for m in packed if read.intersection(result.outline.modules_of(m))), None)


def can_decode_at_once(result: Result) -> bool:
    """Tell whether `dequantize=True` works. It knows one format, and layers that stay whole."""
    layers = result.layers
    is_whole = not any(f"{module}.weight" in result.outline.operations for module in layers)
    return is_whole and len({layout.storage for layout in layers.values()}) <= 1


def _of_experts(result: Result) -> Iterator[Fault]:
    experts, outline = result.experts, result.outline
    found = {block_of(name) for name in experts if f"{name}.weight" in outline.parameters}
    if experts and not (found or outline.failure):
        cause = "takes this model's experts only in dense stacks, and leaves them at random values"
        yield Fault(cause, "--to gpt-oss" if result.model_type == "gpt_oss" else "--to fp8")
        return
    if len({layout.storage for layout in experts.values()}) > 1:
        yield Fault("decodes all experts in one format, and these have several", "--recipe mxfp4")
        return
    for module, layout in experts.items():
        if layout.has_tensor_scale:
            cause = f"drops the tensor scale of {layout.format} experts, and gives wrong values"
        elif f"{module}.weight_zero_point" in result.shapes:
            cause = "drops the zero points of int4 experts"
        elif (shape := result.shapes.get(f"{module}.weight")) and any(
            1 < count < size
            for count, size in zip(result.shapes[f"{module}.weight_scale"], shape, strict=False)
        ):
            cause = f"cannot apply the block scales of {layout.format} experts"
        else:
            continue
        yield Fault(cause, "--recipe mxfp4")
        return


def _of_dense_parts(result: Result) -> Iterator[Fault]:
    """Whatever it stacks or cuts is first given to the experts' decoder, unless it is a quantized
    layer of the model. That drops a dense weight, unless it expects 8-bit floats."""
    layouts, outline = result.scheme.layouts, result.outline
    if all("fp8" in layout.format for layout in (result.experts or layouts).values()):
        return
    for name in result.shapes:
        module = name.removesuffix(".weight")
        is_expert = outline.failure and module != name and block_of(module)
        if (is_expert or name in outline.decoded_first) and module not in layouts:
            yield Fault(f"expects {module}, which it rearranges, to be quantized too", "--to fp8")
            return


def _of_rearranged_layers(result: Result) -> Iterator[Fault]:
    """It cuts and joins each of a layer's tensors as it would the dense weight."""
    for module, layout in result.layers.items():
        name = f"{module}.weight"
        if not (operations := set(result.outline.operations.get(name, ()))):
            continue
        cuts_rows = operations <= _CUTS_ROWS
        if tile := _TILE.fullmatch(layout.format):
            rows = int(tile[1]) * len(result.outline.parameters[name])
            fits = "Split" not in operations and result.shapes[name][0] % rows == 0
        else:
            fits = layout.format.startswith("mx") or layout.format == "fp8_channel"
        if not (cuts_rows and fits):
            cause = f"rearranges {module} in a way that {layout.format} does not survive"
            yield Fault(cause, "--recipe mxfp4" if cuts_rows else None)
            return


def _sides(shape: tuple[int, ...], layout: Layout) -> Iterator[tuple[int, int]]:
    """Pair a matrix's sides with its tile's."""
    tile = _TILE.fullmatch(layout.format)
    return zip(shape[-2:], map(int, tile.groups() if tile else ()), strict=False)
