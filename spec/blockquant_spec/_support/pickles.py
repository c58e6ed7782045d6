"""Keeps old pickles loading. A pickle names the module of each class, and modules have moved."""

import sys

# The modules that earlier releases had at the package's root, by the folder that has them now.
_MOVED = {
    "casts": ("formats", "geometry", "partition", "recipes"),
    "fusion": ("tracing",),
    "products": ("scaled_matmul",),
    "records": ("grouped", "int4_weights", "quantized"),
}


def alias_moved_modules(package: str) -> None:
    """Make each moved module importable under its old name. It must be loaded already."""
    for folder, names in _MOVED.items():
        for name in names:
            sys.modules[f"{package}.{name}"] = sys.modules[f"{package}.{folder}.{name}"]
