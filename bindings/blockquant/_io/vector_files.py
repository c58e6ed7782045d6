"""Files of test cases: safetensors or npz, with each array named `<case>.<field>`."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import blockquant_spec as spec
from blockquant_spec._support.floats import FLOAT_TYPES
from blockquant_spec.casts.geometry import Direction
from blockquant_spec.casts.layouts import ScaleLayoutName
from blockquant_spec.oracle.probes import probe_importance

from .tensor_files import (
    FLOAT_DTYPES,
    PICKLE_REFUSAL,
    Entry,
    StoredTensor,
    read_header,
    write_tensors,
)

FORMAT = "blockquant-vectors"
VERSION = "1"
GIVEN_SCALES = ("amax", "encode_scale", "decode_scale")
FIELDS = ("x", "data", "scales", "tensor_scale", "importance", *GIVEN_SCALES)

Cases = dict[str, dict[str, NDArray[Any]]]

_HEADER_DTYPES = {dtype.name: name for name, dtype in FLOAT_DTYPES.items()} | {"uint8": "U8"}


def write_vectors(
    path: Path,
    inputs: dict[str, NDArray[Any]],
    recipe: str,
    direction: Direction,
    scale_layout: ScaleLayoutName,
    weighted: bool = False,
) -> None:
    """Write each input with the spec's bytes for it. `path` must not exist."""
    arrays: dict[str, NDArray[Any]] = {}
    for case, x in inputs.items():
        weights = probe_importance(spec.recipe(recipe), x, direction) if weighted else None
        q = spec.quantize(
            x, recipe, direction=direction, scale_layout=scale_layout, importance=weights
        )
        arrays |= {f"{case}.x": x, f"{case}.data": q.data, f"{case}.scales": q.scales}
        if q.tensor_scale is not None:
            arrays[f"{case}.tensor_scale"] = q.tensor_scale.reshape(-1)
        if weights is not None:
            arrays[f"{case}.importance"] = weights
    metadata = {
        "format": FORMAT,
        "version": VERSION,
        "recipe": recipe,
        "direction": direction,
        "scale_layout": scale_layout,
    }
    if kind := spec.recipe(recipe).tensor_scale_kind:
        metadata["tensor_scale_kind"] = kind
    entries = [
        Entry(name, _HEADER_DTYPES[array.dtype.name], array.shape, array.nbytes)
        for name, array in arrays.items()
    ]
    write_tensors(path, entries, arrays.items(), metadata)


def read_cases(path: Path) -> tuple[Cases, dict[str, str]]:
    """Return the arrays by case and field, and the metadata. A bare field has an empty case."""
    with path.open("rb") as file:
        is_zip = file.read(4) in (b"PK\3\4", b"PK\5\6")
    metadata: dict[str, str] = {}
    if is_zip:
        names, arrays = _read_npz(path)
    else:
        tensors, metadata = read_header(path)
        if metadata.get("format") != FORMAT:
            metadata = {}
        elif metadata.get("version") != VERSION:
            raise ValueError(
                f"{path} has vectors of version {metadata.get('version')!r}; expected {VERSION!r}"
            )
        names = list(tensors)
        arrays = {name: _read(tensors[name]) for name in names if _is_field(name)}
    if not arrays:
        found = ", ".join(map(repr, names[:5])) + ", ..." * (len(names) > 5)
        raise ValueError(
            f"{path} holds {found or 'nothing'}; expected arrays named x, data, scales and "
            "tensor_scale, alone or after a case's name and a dot"
        )
    cases: Cases = {}
    for name, array in arrays.items():
        case, _, field = name.rpartition(".")
        if not case.isprintable():
            raise ValueError(f"{path} has a case named {case!r}; expected printable characters")
        cases.setdefault(case, {})[field] = array
    return cases, metadata


def _is_field(name: str) -> bool:
    return name.rpartition(".")[2] in FIELDS


def _read(tensor: StoredTensor) -> NDArray[Any]:
    if not tensor.dtype.startswith((*FLOAT_DTYPES, "F64", "U8", "I8", "F4", "F6", "F8")):
        raise tensor.error(f"is {tensor.dtype}; expected F32, BF16, F16 or a one-byte type")
    array = tensor.read()
    return array.view(np.uint8) if tensor.dtype == "I8" else array


def _read_npz(path: Path) -> tuple[list[str], dict[str, NDArray[Any]]]:
    arrays = {}
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            names = archive.files
            is_pickle = any(name.endswith(".pkl") for name in names)
            for name in filter(_is_field, names):
                arrays[name] = np.asarray(archive[name])
    except (MemoryError, OverflowError):
        # numpy allocates what an array's header claims before it reads the array.
        raise ValueError(f"{path}: {name} claims a shape that does not fit in memory") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        is_pickle = "pickle" in str(error)
        if not is_pickle:
            raise ValueError(f"{path} is not a valid npz file: {error}") from None
    if is_pickle:
        raise ValueError(f"{path} {PICKLE_REFUSAL}")
    # numpy saves the types of ml_dtypes as anonymous bytes of their size.
    anonymous = {"|V2": FLOAT_TYPES["bfloat16"], "|V1": np.dtype(np.uint8)}
    return names, {
        name: array.view(anonymous.get(array.dtype.str, array.dtype))
        for name, array in arrays.items()
    }
