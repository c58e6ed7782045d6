"""The ways in which libraries store quantized layers.

Each module here whose name has no leading underscore is one dialect, and is found by being here.
It defines `DIALECT`, which detects, reads, writes and configures. The others hold the base classes,
and the kinds of layer and layout from which dialects are made.
"""

import importlib
import json
import pkgutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from blockquant_spec import RECIPES, Recipe
from blockquant_spec._support import checks

from ..._io.tensor_files import StoredTensor
from ...errors import CheckpointError
from ..file_names import CONFIG_FILE
from ..sources import Checkpoint, read_json
from ._base import (
    FATAL_KINDS,
    FP8_CACHE,
    SECTION,
    Declaration,
    Dialect,
    Layout,
    Pieces,
    QuantizedLayer,
    Scheme,
    Source,
    entry,
)

__all__ = [
    "DENSE",
    "DIALECTS",
    "FATAL_KINDS",
    "FP8_CACHE",
    "SECTION",
    "Declaration",
    "Dialect",
    "Layout",
    "Pieces",
    "QuantizedLayer",
    "Scheme",
    "Source",
    "declaration",
    "entry",
    "layout_for",
    "quantized_layers",
    "split_off_quantized",
]

DENSE = "dense"

DIALECTS: Mapping[str, Dialect] = {
    dialect.name: dialect
    for module in pkgutil.iter_modules(__path__)
    if not module.name.startswith("_")
    for dialect in [importlib.import_module(f"{__name__}.{module.name}").DIALECT]
}

_BY_METHOD = {method: dialect for dialect in DIALECTS.values() for method in dialect.methods}
_MARKS = tuple(mark for dialect in DIALECTS.values() for mark in dialect.marks)


def declaration(checkpoint: Checkpoint) -> Declaration:
    """Return what the config says. Its dialect is None if it names none that we know."""
    return next(_declarations(checkpoint), Declaration(None, {}, checkpoint.folder / CONFIG_FILE))


def _find(checkpoint: Checkpoint) -> tuple[list[QuantizedLayer], list[StoredTensor]]:
    """Return the quantized layers, and the other tensors.

    Layers are found from their tensors. The config only settles what those leave open, such as a
    tile's size, or which of two dialects wrote a form that they share.
    """
    declared = declaration(checkpoint)
    readers = [(declared.dialect, declared.section)] if declared.dialect else []
    readers += [(dialect, {}) for dialect in DIALECTS.values() if dialect is not declared.dialect]
    layers: list[QuantizedLayer] = []
    claimed: set[str] = set()
    for dialect, section in readers:
        for tensor in checkpoint.tensors.values():
            if tensor.name in claimed or not tensor.nbytes:
                continue
            layer = dialect.layer_at(tensor, checkpoint, section)
            if layer and layer.origin.name not in claimed:
                layers.append(layer)
                claimed.update(part.name for part in layer.parts)
    return layers, [tensor for name, tensor in checkpoint.tensors.items() if name not in claimed]


def split_off_quantized(checkpoint: Checkpoint) -> tuple[int, list[StoredTensor]]:
    """Count the quantized weights, in any scheme, and list the tensors that belong to none."""
    layers, others = _find(checkpoint)
    unread = {tensor.name.rpartition(".")[0] for tensor in others if _shows_quantization(tensor)}
    return len(layers) + len(unread), [
        tensor for tensor in others if not _shows_quantization(tensor)
    ]


def quantized_layers(checkpoint: Checkpoint) -> list[QuantizedLayer]:
    """Find the quantized layers, and refuse a checkpoint that has any which we would misread."""
    for declared in _declarations(checkpoint):
        if declared.dialect is None:
            method = declared.section.get("quant_method")
            expected = ", ".join(dialect.methods[0] for dialect in DIALECTS.values())
            raise declared.error(f"has quant_method {method!r}; expected one of {expected}")
        declared.dialect.check_config(declared)
    layers, others = _find(checkpoint)
    for tensor in filter(_shows_quantization, others):
        raise tensor.error(
            f"({tensor.dtype}, shape {list(tensor.shape)}) is not part of a complete layer of any "
            f"dialect that is read ({', '.join(DIALECTS)})"
        )
    for name in sorted({layer.dialect for layer in layers}):
        DIALECTS[name].check_tensors(others)
    return layers


def layout_for(dialect: Dialect, wanted: str | Recipe) -> Layout:
    """Return how a dialect writes a recipe.

    A format's bare name, such as "nvfp4", stands for the arithmetic of the dialect's own library.
    """
    if layout := _storing(dialect.layouts, wanted):
        return layout
    layouts = [layout for other in DIALECTS.values() for layout in other.layouts]
    short_names = (layout.short_name for layout in layouts)
    names = dict.fromkeys([*short_names, *RECIPES, *(layout.name for layout in layouts)])
    if not isinstance(wanted, Recipe):
        if not isinstance(wanted, str):
            raise TypeError(f"recipe is {wanted!r}; expected a name such as 'nvfp4', or a Recipe")
        checks.choice("recipe", wanted, names)
    accepted = ", ".join(name for name in names if _storing(dialect.layouts, name))
    raise ValueError(
        f"recipe is {str(wanted)!r}, which {dialect.name} cannot store; expected one of {accepted}"
    )


def _storing(layouts: Sequence[Layout], wanted: str | Recipe) -> Layout | None:
    for layout in layouts:
        if wanted == layout.short_name:
            return layout
    recipe = RECIPES.get(wanted) if isinstance(wanted, str) else wanted
    if not isinstance(recipe, Recipe):
        return next((layout for layout in layouts if layout.name == wanted), None)
    return next(filter(None, (layout.with_recipe(recipe) for layout in layouts)), None)


def _declarations(checkpoint: Checkpoint) -> Iterator[Declaration]:
    """Yield the config's sections, in transformers' order, or else that of a dialect's own file."""
    config, path = checkpoint.config, checkpoint.folder / CONFIG_FILE
    text = config.get("text_config")
    sections = [config.get(SECTION), text.get(SECTION) if isinstance(text, dict) else None]
    sections.append(config.get("compression_config"))
    if not config and SECTION in checkpoint.metadata:
        path = checkpoint.shards[0]
        try:
            sections.append(json.loads(checkpoint.metadata[SECTION]))
        except (ValueError, RecursionError):
            sections.append(checkpoint.metadata[SECTION])
    for section in filter(None, sections):
        yield _declared(section, path, None)
    for dialect in () if any(sections) else DIALECTS.values():
        path = checkpoint.path / (dialect.side_file or "")
        if (
            dialect.side_file
            and path.is_file()
            and (section := dialect.section_in(read_json(path)))
        ):
            yield _declared(section, path, dialect)


def _declared(section: Any, path: Path, owner: Dialect | None) -> Declaration:
    if not isinstance(section, dict):
        raise CheckpointError(
            f"{path} describes its quantization as {section!r}; expected an object"
        )
    if "quant_method" in section:
        return Declaration(_BY_METHOD.get(str(section["quant_method"]).lower()), section, path)
    by_key = (dialect for dialect in DIALECTS.values() if dialect.own_key in section)
    return Declaration(owner or next(by_key, None), section, path)


def _shows_quantization(tensor: StoredTensor) -> bool:
    is_weight = tensor.name.endswith((".weight", "_proj"))
    return (is_weight and tensor.dtype.startswith(("F4", "F8", "U8", "I8", "I32"))) or (
        tensor.name.endswith(_MARKS)
    )
