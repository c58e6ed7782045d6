"""Floating-point modes other than the default, for the calling thread."""

import ctypes
import ctypes.util
import platform
from contextlib import contextmanager

from blockquant_spec._support import float_mode

LIBM = ctypes.CDLL(ctypes.util.find_library("m"))


# The word of glibc's fenv_t that holds MXCSR or FPCR, its control bits, and those of each mode.
WORD, CONTROL, MODES = {
    "x86_64": (7, 0xFFC0, {"ftz": 0x8000, "daz": 0x40, "down": 0x2000, "up": 0x4000}),
    "aarch64": (0, 0xFFFFFFFF, {"ftz": 1 << 24, "down": 2 << 22, "up": 1 << 22}),
}.get(platform.machine(), (0, 0, {}))


def environment():
    words = (ctypes.c_uint32 * 8)()
    LIBM.fegetenv(words)
    return words


@contextmanager
def in_mode(mode):
    saved, odd = environment(), environment()
    odd[WORD] |= MODES[mode]
    LIBM.fesetenv(odd)
    try:
        assert not float_mode.is_default()
        yield
        assert environment()[WORD] & CONTROL == odd[WORD] & CONTROL, "the mode was not restored"
    finally:
        LIBM.fesetenv(saved)
