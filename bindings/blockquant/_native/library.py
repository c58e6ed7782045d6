"""Loads libblockquant.so, with the declarations of its own header."""

import os
import re
from pathlib import Path
from typing import Any

import cffi

from _blockquant_launcher import exit_if_run_as_module


class UnsupportedError(RuntimeError):
    """A valid call that this build, this machine or the forced kernel cannot run."""


class DeviceError(RuntimeError):
    """CUDA reported a failure."""


def _locate() -> tuple[Path, Path]:
    """The header and the library: beside this file when installed, else in the checkout."""
    package = Path(__file__).resolve().parents[1]
    header, library = package / "blockquant.h", package / "libblockquant.so"
    if not header.exists():
        checkout = package.parents[1]
        header, library = checkout / "native" / header.name, checkout / "build" / library.name
    library = Path(os.environ.get("BLOCKQUANT_LIBRARY", library))
    if not library.exists():
        raise ImportError(
            f"{library} does not exist; `make` or `pip install .` builds it, given make and a "
            "C compiler. blockquant_spec works without it."
        )
    return header, library


def _declarations(header: str) -> str:
    text = re.sub(r"/\*.*?\*/", "", header, flags=re.DOTALL)
    text = re.sub(r"#ifdef __cplusplus.*?#endif", "", text, flags=re.DOTALL)
    text = re.sub(r"^#(?!define \w+ +\w).*$", "", text, flags=re.MULTILINE)
    # Frameworks give addresses as integers. Declaring data pointers so saves a cast for each.
    return re.sub(r"(?:const )?\b(?:void|float|u?int\d+_t) \*(?=\w)", "uintptr_t ", text)


def _load(path: Path) -> Any:
    """cffi releases the GIL around every call into it."""
    loaded = ffi.dlopen(str(path))
    major, minor = divmod(loaded.bq_version(), 1000)
    if major != loaded.BQ_VERSION_MAJOR or minor < loaded.BQ_VERSION_MINOR:
        raise ImportError(
            f"{path} is version {major}.{minor}; these bindings need "
            f"{loaded.BQ_VERSION_MAJOR}.{loaded.BQ_VERSION_MINOR}"
        )
    return loaded


ffi: Any = cffi.FFI()
try:
    HEADER_PATH, LIBRARY_PATH = _locate()
    ffi.cdef(_declarations(HEADER_PATH.read_text(encoding="utf-8")))
    lib: Any = _load(LIBRARY_PATH)
except (ImportError, OSError) as error:
    exit_if_run_as_module(error)
    raise


class Struct:
    """Makes a versioned struct from the fields that follow `size`, in the header's order."""

    def __init__(self, name: str) -> None:
        self._pointer_type = ffi.typeof(f"{name} *")
        self._size = ffi.sizeof(name)

    def __call__(self, *fields: Any) -> Any:
        return ffi.new(self._pointer_type, (self._size, *fields))


def text(pointer: Any) -> str:
    return str(ffi.string(pointer).decode(errors="replace"))


def check(status: int) -> None:
    if status:
        kinds = {lib.BQ_INVALID_ARGUMENT: ValueError, lib.BQ_UNSUPPORTED: UnsupportedError}
        raise kinds.get(status, DeviceError)(text(lib.bq_last_error()))
