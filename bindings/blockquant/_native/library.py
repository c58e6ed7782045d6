"""Loads libblockquant.so, with the declarations of its own header."""

import os
import re
from pathlib import Path
from typing import Any, TypeAlias

import cffi

from ..errors import DeviceError, UnsupportedError

# A cffi pointer, which owns the struct or array that it points to.
CData: TypeAlias = Any


def _locate() -> tuple[Path, Path]:
    """Find the header and the library: in the package if it is installed, else in the checkout."""
    package = Path(__file__).resolve().parents[1]
    header, library = package / "blockquant.h", package / "libblockquant.so"
    if not header.exists():
        checkout = package.parents[1]
        header, library = checkout / "native" / header.name, checkout / "build" / library.name
    library = Path(os.environ.get("BLOCKQUANT_LIBRARY", library))
    if not library.exists():
        raise ImportError(
            f"{library} does not exist; `make` or `pip install .` builds it, given Linux, make "
            "and a C compiler. blockquant_spec works without it."
        )
    return header, library


def _declarations(header: str) -> str:
    """Reduce the header to what cffi can parse: no comments, and no directives but constants."""
    text = re.sub(r"/\*.*?\*/", "", header, flags=re.DOTALL)
    text = re.sub(r"#ifdef __cplusplus.*?#endif", "", text, flags=re.DOTALL)
    text = re.sub(r"^#(?!define \w+ +\w).*$", "", text, flags=re.MULTILINE)
    return ";".join(map(_with_integer_addresses, text.split(";")))


def _with_integer_addresses(declaration: str) -> str:
    """Declare pointers to array data as integers, as frameworks give them, to save a cast each.

    A function that takes no context runs no kernel, so its pointers are ordinary out-parameters.
    """
    if "(" in declaration and "bq_context" not in declaration:
        return declaration
    return re.sub(r"(?:const )?\b(?:void|float|u?int\d+_t) \*(?=\w)", "uintptr_t ", declaration)


def _load(path: Path) -> Any:
    """Open the library, and check that its version serves the header."""
    loaded = ffi.dlopen(str(path))
    major, minor = divmod(loaded.bq_version(), 1000)
    if major != loaded.BQ_VERSION_MAJOR or minor < loaded.BQ_VERSION_MINOR:
        raise ImportError(
            f"{path} is version {major}.{minor}; these bindings need "
            f"{loaded.BQ_VERSION_MAJOR}.{loaded.BQ_VERSION_MINOR}"
        )
    return loaded


HEADER_PATH, LIBRARY_PATH = _locate()
ffi: Any = cffi.FFI()
ffi.cdef(_declarations(HEADER_PATH.read_text(encoding="utf-8")))
lib: Any = _load(LIBRARY_PATH)  # cffi releases the GIL around every call into it.


class Struct:
    """Makes structs of one versioned type, with `size` set and unnamed fields zero."""

    def __init__(self, name: str) -> None:
        self._pointer_type, self._size = ffi.typeof(f"{name} *"), ffi.sizeof(name)

    def __call__(self, *in_order: Any, **by_name: Any) -> CData:
        """Fill the fields by name or, like a C initializer, in the order that follows `size`."""
        if not by_name:
            return ffi.new(self._pointer_type, (self._size, *in_order))
        by_name["size"] = self._size
        return ffi.new(self._pointer_type, by_name)

    def copy(self, struct: CData) -> CData:
        """Return a new struct with the fields of another."""
        return ffi.new(self._pointer_type, struct[0])


def text(pointer: CData) -> str:
    """Return a C string as a str."""
    return str(ffi.string(pointer).decode(errors="replace"))


def check(status: int) -> None:
    """Raise the exception for a bq_status, with the library's message, unless it is BQ_OK."""
    if status:
        kinds = {lib.BQ_INVALID_ARGUMENT: ValueError, lib.BQ_UNSUPPORTED: UnsupportedError}
        raise kinds.get(status, DeviceError)(text(lib.bq_last_error()))
