"""Runs the spec in the default floating-point mode: rounding to nearest even, subnormals kept.

numpy and Python compute in the thread's own mode, which a caller may have changed.
"""

import ctypes
import ctypes.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# These are variables so that Python cannot fold the sums of `is_default` when it compiles them.
_least_normal, _small = sys.float_info.min, 2.0**-100

_DEFAULT_ENVIRONMENT = ctypes.c_void_p(-1)  # FE_DFL_ENV of Linux's C libraries
_ENVIRONMENT_WORDS = 32  # more than any fenv_t


def is_default() -> bool:
    """Return whether this thread rounds to nearest and keeps subnormals."""
    return 1.0 - _small == 1.0 + _small and _least_normal / 3 > 0


@contextmanager
def default_float_mode() -> Iterator[None]:
    """Enter the default mode, and restore the caller's own mode afterwards."""
    if is_default():
        yield
        return
    libm, saved = _libm(), (ctypes.c_uint64 * _ENVIRONMENT_WORDS)()
    if libm is None or libm.fegetenv(saved):
        raise _refusal()
    try:
        if libm.fesetenv(_DEFAULT_ENVIRONMENT) or not is_default():
            raise _refusal()
        yield
    finally:
        libm.fesetenv(saved)


def in_default_float_mode(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Run a function in `default_float_mode`, at almost no cost if that is the mode already."""

    @wraps(function)
    def guarded(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        if is_default():
            return function(*arguments, **options)
        with default_float_mode():
            return function(*arguments, **options)

    return guarded


@cache
def _libm() -> ctypes.CDLL | None:
    if sys.platform != "linux":
        return None
    libm = ctypes.CDLL(ctypes.util.find_library("m"))
    return libm if hasattr(libm, "fesetenv") else None


def _refusal() -> RuntimeError:
    return RuntimeError(
        "this thread flushes subnormals to zero or does not round to nearest, and its mode cannot "
        "be changed here; restore it first, for example with torch.set_flush_denormal(False)"
    )
