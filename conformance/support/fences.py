"""Arrays that touch a guard page, so that any access past that side ends the process.

AddressSanitizer does not see masked, gathered or streaming vector accesses, but the page does.
"""

import ctypes
import math
import mmap

import numpy as np

SIDES = ("start", "end")
JUNK = 0xA5

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int


def array(shape, dtype, side="end", zeroed=False):
    """Against a fence at its end, an array starts as aligned as its size."""
    size, page = math.prod(shape) * np.dtype(dtype).itemsize, mmap.PAGESIZE
    pages = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, pages + page, mmap.MAP_PRIVATE), np.uint8)
    fence, start = (0, page) if side == "start" else (pages, pages - size)
    assert _mprotect(memory.ctypes.data + fence, page, 0) == 0
    memory[start : start + size] = 0 if zeroed else JUNK
    return np.ndarray(shape, dtype, memory, start)


def copy(values, side="end"):
    values = np.asarray(values)
    fenced = array(values.shape, values.dtype, side)
    fenced[...] = values
    return fenced
