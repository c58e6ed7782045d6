"""Keeps quantized tensors in a safetensors file, each with the recipe that decodes it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from blockquant_spec._support import checks
from blockquant_spec._support.arrays import Array, host_array
from blockquant_spec._support.files import replacing
from blockquant_spec._support.floats import type_name
from blockquant_spec.records.description import Description, Record, restored, taken_apart
from blockquant_spec.records.devices import array_on

from .errors import CheckpointError

# The metadata holds each record's description under this and the record's name.
_PREFIX = "blockquant.record."


def save_file(
    tensors: Mapping[str, Record | Array],
    path: str | os.PathLike[str],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write quantized tensors, and any plain arrays beside them, as one safetensors file.

    Args:
        tensors: By name, each a `Quantized`, a `Grouped`, `Int4Weights` or an array, on any device.
            A record named "w" is stored as "w.data", "w.scales" and so on.
        path: The file. An existing one is replaced only by a complete one.
        metadata: Text to keep in the file's header too.
    """
    # It imports safetensors, which takes time.
    from ._io.tensor_files import ARRAY_DTYPES, Entry, write_tensors

    arrays, header = _flattened(tensors)
    for key, text in (metadata or {}).items():
        if not (isinstance(key, str) and isinstance(text, str)) or key.startswith(_PREFIX):
            raise ValueError(
                f"metadata has {key!r}: {text!r}; expected strings, and no key that starts with "
                f"{_PREFIX!r}"
            )
        header[key] = text
    entries, spellings = [], {dtype.name: spelling for spelling, dtype in ARRAY_DTYPES.items()}
    for name, array in arrays.items():
        spelling = checks.lookup(f"the dtype of {name!r}", type_name(array.dtype), spellings)
        entries.append(Entry(name, spelling, tuple(array.shape), array.nbytes))
    pieces = (
        (e.name, np.ascontiguousarray(host_array(e.name, arrays[e.name]), ARRAY_DTYPES[e.dtype]))
        for e in entries
    )
    with replacing(path) as partial:
        write_tensors(partial, entries, pieces, header)


def load_file(path: str | os.PathLike[str], device: Any = "cpu") -> dict[str, Record | Array]:
    """Read a file that `save_file` wrote.

    Args:
        path: The file. One that is damaged or of a later version raises ValueError.
        device: Where to put the arrays, as for `Quantized.to`. On the CPU they are numpy's.

    Returns:
        The records and the plain arrays, by name.
    """
    from ._io.tensor_files import ARRAY_DTYPES, read_header

    stored, metadata = read_header(Path(path))

    def read(name: str) -> Array:
        tensor = stored.pop(name)
        if tensor.dtype not in ARRAY_DTYPES:
            raise tensor.error(f"is {tensor.dtype}; expected one of {', '.join(ARRAY_DTYPES)}")
        return (
            tensor.runs(0, tensor.nbytes)[0].view(ARRAY_DTYPES[tensor.dtype]).reshape(tensor.shape)
        )

    loaded: dict[str, Record | Array] = {}
    for key, text in metadata.items():
        if not key.startswith(_PREFIX):
            continue
        name = key.removeprefix(_PREFIX)
        try:
            description = Description.from_text(text)
            parts = [part for part in description.arrays if f"{name}.{part}" in stored]
            record = restored(description, {part: read(f"{name}.{part}") for part in parts})
        except CheckpointError:
            raise
        except (ValueError, TypeError) as error:
            raise CheckpointError(f"{path}: {name} cannot be read: {error}") from None
        loaded[name] = record.to(device)
    return loaded | {name: array_on(read(name), device) for name in list(stored)}


def _flattened(tensors: Mapping[str, Record | Array]) -> tuple[dict[str, Array], dict[str, str]]:
    """Return every array under its name in the file, and the records' metadata."""
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors is a {type(tensors).__name__}; expected a dict of them by name")
    arrays: dict[str, Array] = {}
    header = {}
    for name, value in tensors.items():
        if not isinstance(name, str) or name == "__metadata__":
            raise ValueError(f"a tensor's name is {name!r}; expected any string but '__metadata__'")
        if isinstance(value, Record):
            description, parts = taken_apart(value)
            header[_PREFIX + name] = description.text()
            own = dict(zip([f"{name}.{part}" for part in description.arrays], parts, strict=True))
        elif hasattr(value, "dtype"):
            own = {name: value}
        else:
            advice = "; store its unpack()" if hasattr(value, "unpack") else ""
            raise TypeError(
                f"{name!r} is a {type(value).__name__}; expected a Quantized, a Grouped, "
                f"Int4Weights or an array{advice}"
            )
        for taken in own.keys() & arrays.keys():
            raise ValueError(f"two arrays would be named {taken!r}; rename one")
        arrays |= own
    return arrays, header
