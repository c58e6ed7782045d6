"""numpy and Python compute in the thread's floating-point mode, which a caller may have changed.

The definition needs the default: rounding to nearest even, and subnormals kept.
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

# Variables, so that the compiler cannot fold the sums below.
_least_normal, _small = sys.float_info.min, 2.0**-100

_DEFAULT_ENVIRONMENT = ctypes.c_void_p(-1)  # FE_DFL_ENV of Linux's C libraries
_ENVIRONMENT_WORDS = 32  # more than any fenv_t


def is_default() -> bool:
    return 1.0 - _small == 1.0 + _small and _least_normal / 3 > 0


@contextmanager
def default_float_mode() -> Iterator[None]:
    """The caller gets its own mode back."""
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
    """`default_float_mode` as a decorator, which costs far less when there is nothing to do."""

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
