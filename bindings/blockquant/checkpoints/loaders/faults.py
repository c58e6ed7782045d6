"""Where transformers 5.27, with compressed-tensors 0.21, fails on a checkpoint that is sound.

Each rule follows one step of its loading, and the tests' sweep of architectures holds it to that.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from ..dialects import Layout, Scheme
from ..experts import Form, block_of
from .outline import Outline

Shapes = Mapping[str, tuple[int, ...]]

_CUTS_ROWS = {"Chunk", "Split", "Concatenate"}
_BLOCK_OF_STACK = re.compile(r"(\w+)\.(down_proj|output_linear\.weight)$")


class Fault(NamedTuple):
    cause: str  # what transformers does
    remedy: str | None  # options of `convert` that avoid it


class Result(NamedTuple):
    """A converted checkpoint, as far as loading it goes."""

    scheme: Scheme
    shapes: Shapes  # of the tensors that are written
    source_shapes: Shapes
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


def first_fault(result: Result) -> Fault | None:
    """Return a fault that no argument of `from_pretrained` avoids, if there is one."""
    rules = {
        "compressed-tensors": (
            _of_uneven_stacks,
            _of_experts,
            _of_dense_parts,
            _of_rearranged,
            _of_initializer,
        ),
        "fp8": (_of_uneven_stacks, _of_fp8_decoder),
    }
    found = (rule(result) for rule in rules.get(result.scheme.dialect.name, ()))
    return next(filter(None, found), None)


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


def _of_uneven_stacks(result: Result) -> Fault | None:
    if module := _dense_expert_among_quantized(result):
        return Fault(f"cannot stack {module}, which is dense, with quantized experts", None)
    return None


def _dense_expert_among_quantized(result: Result) -> str | None:
    def stack(module: str) -> tuple[str | None, str]:
        return block_of(module), module.rpartition(".")[2]

    quantized = set(map(stack, result.experts))
    modules = (name.removesuffix(".weight") for name in result.shapes if name.endswith(".weight"))
    dense = (module for module in modules if module not in result.scheme.layouts)
    return next((module for module in dense if stack(module) in quantized), None)


def _of_experts(result: Result) -> Fault | None:
    experts = result.experts
    if experts and result.outline.needs_stacks:
        cause = "takes this model's experts only in dense stacks, and leaves them at random values"
        return Fault(cause, _for_stacks(result))
    causes = (_expert_fault(module, layout, result.shapes) for module, layout in experts.items())
    if len({layout.storage for layout in experts.values()}) > 1:
        cause = "decodes all experts in one format, and these have several"
    elif not (cause := next(filter(None, causes), "")):
        return None
    return Fault(cause, _for_dense_parts(result) if _dense_part(result) else "--recipe mxfp4")


def _expert_fault(module: str, layout: Layout, shapes: Shapes) -> str | None:
    if layout.has_tensor_scale:
        return f"drops the tensor scale of {layout.format} experts, and gives wrong values"
    if f"{module}.weight_zero_point" in shapes:
        return "drops the zero points of int4 experts"
    # It multiplies 8-bit codes by their scales as they are, which suits only one tile or one row.
    sides = zip(shapes.get(f"{module}.weight", ()), shapes[f"{module}.weight_scale"], strict=False)
    if any(1 < count < size for size, count in sides):
        return f"cannot apply the block scales of {layout.format} experts"
    return None


def _of_dense_parts(result: Result) -> Fault | None:
    """What it stacks or cuts goes through the experts' decoder, which drops a dense weight unless
    it expects 8-bit floats."""
    layouts = (result.experts or result.scheme.layouts).values()
    expects_fp8 = all("fp8" in layout.format for layout in layouts)
    if not (module := _dense_part(result)) or (expects_fp8 and not _split_after_decoding(result)):
        return None
    cause = f"expects {module}, which it rearranges, to be quantized too"
    return Fault(cause, _for_dense_parts(result))


def _dense_part(result: Result) -> str | None:
    outline = result.outline
    # Once any layer of a kind is quantized, that kind is rearranged without the decoder.
    rearranged = (m for m in result.layers if f"{m}.weight" in outline.decoded_first)
    exempt = {module.rpartition(".")[2] for module in rearranged}
    for name in result.shapes:
        module = name.removesuffix(".weight")
        if module.rpartition(".")[2] in exempt:
            continue
        is_expert = outline.failure and module != name and block_of(module)
        if (is_expert or name in outline.decoded_first) and module not in result.scheme.layouts:
            return module
    return None


def _split_after_decoding(result: Result) -> str | None:
    """Name a weight that it would decode from several tensors and split, which it refuses to do."""
    outline = result.outline
    split = (name for name in outline.decoded_first if len(outline.parameters[name]) > 1)
    return min(filter(result.shapes.__contains__, split), default=None)


def _of_rearranged(result: Result) -> Fault | None:
    """It cuts and joins each of a layer's tensors as it would the dense weight."""
    for module, layout in result.layers.items():
        name = f"{module}.weight"
        if not (operations := set(result.outline.operations.get(name, ()))):
            continue
        cuts_rows = operations <= _CUTS_ROWS
        if tile := _tile_of(layout):
            rows = tile[0] * len(result.outline.parameters[name])
            fits = "Split" not in operations and result.shapes[name][0] % rows == 0
        else:
            fits = layout.format.startswith("mx") or layout.format == "fp8_channel"
        if not (cuts_rows and fits):
            cause = f"rearranges {module} in a way that {layout.format} does not survive"
            return Fault(cause, "--recipe mxfp4" if cuts_rows else None)
    return None


def _of_initializer(result: Result) -> Fault | None:
    if not (module := read_while_loading(result)) or can_decode_at_once(result):
        return None
    cause = f"reads the weight of {module} before it is decoded, and cannot decode it sooner"
    return Fault(cause, "--recipe mxfp8")


def _of_fp8_decoder(result: Result) -> Fault | None:
    """Without a GPU for FP8 it decodes. It then guesses the tile, and knows only matrices."""
    if split := _split_after_decoding(result):
        return Fault(
            f"cannot split {split} when it decodes FP8, as on a CPU", _for_any_layer(result)
        )
    outline = result.outline
    for module, layout in result.scheme.layouts.items():
        name = f"{module}.weight"
        if len(result.shapes.get(name, ())) != 2:
            what, remedy = "stacks of experts", _for_stacks(result)
        elif _is_ragged(result.shapes[name], _tile_of(layout)):
            what, remedy = "ragged tiles", _for_any_layer(result)
        elif name in outline.operations and name not in outline.decoded_first:
            what, remedy = "layers that it splits", _for_any_layer(result)
        else:
            continue
        return Fault(f"misreads {what}, such as {module}, when it decodes FP8, as on a CPU", remedy)
    return None


def _for_stacks(result: Result) -> str | None:
    if result.model_type == "gpt_oss":
        return "--to gpt-oss"
    stacks = (name for name, shape in result.source_shapes.items() if len(shape) == 3)
    blocks = (match[1] for name in stacks if (match := _BLOCK_OF_STACK.search(name)))
    return next((f"--exclude {block}" for block in blocks), None)


def _for_dense_parts(result: Result) -> str | None:
    shapes = (result.source_shapes.get(f"{module}.weight", ()) for module in result.scheme.layouts)
    is_ragged = any(_is_ragged(shape, (128, 128)) for shape in shapes)
    is_hopeless = is_ragged or result.outline.needs_stacks or _split_after_decoding(result)
    return None if is_hopeless else "--to fp8"


def _for_any_layer(result: Result) -> str | None:
    is_hopeless = result.outline.needs_stacks or _dense_part(result)
    return None if is_hopeless else "--to compressed-tensors --recipe mxfp4"


def _tile_of(layout: Layout) -> tuple[int, ...]:
    tile = re.fullmatch(r"fp8_(\d+)x(\d+)", layout.format)
    return tuple(map(int, tile.groups())) if tile else ()


def _is_ragged(shape: tuple[int, ...], tile: tuple[int, ...]) -> bool:
    return any(size > side and size % side for size, side in zip(shape, tile, strict=False))
