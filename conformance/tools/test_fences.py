"""The checks of `make sanitize` can fail: a call that strays by one element ends its process."""

import os
import signal
import subprocess
import sys

import pytest

from blockquant._native.library import LIBRARY_PATH
from support import fences
from support.paths import ROOT, checkout_environment

# Takes the amax of a matrix that is said to lie `shift` elements from where it does.
PROGRAM = """
import resource, numpy as np
from support import devices
from blockquant._native.library import Struct, check, ffi, lib

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
devices.Host.fence = {side!r}
x = devices.Guarded(devices.Host(), (3, 700), np.float32, offset=1, gap=5).array
if not devices.Host.fence:
    x = np.array(x)
amax = np.zeros((), np.float32)
for shift in (0, {shift}):
    matrix = Struct("bq_matrix")(lib.BQ_FLOAT32, x.ctypes.data + 4 * shift, *x.shape, x.strides[0])
    check(lib.bq_amax(ffi.NULL, matrix, ffi.NULL, amax.ctypes.data))
    print(shift, flush=True)
"""


def stray(side, shift):
    command = [sys.executable, "-c", PROGRAM.format(side=side, shift=shift)]
    where = {"env": checkout_environment(), "cwd": ROOT / "conformance"}
    ended = subprocess.run(command, capture_output=True, text=True, **where)
    assert ended.stdout == "0\n", "only the call that strays may fail, and it must"
    return ended


@pytest.mark.parametrize("side", fences.SIDES)
def test_a_fence_stops_a_read_just_past_it(side):
    ended = stray(side, -1 if side == "start" else 1)
    assert ended.returncode == -signal.SIGSEGV or "AddressSanitizer: SEGV" in ended.stderr


if "libasan" in os.environ.get("LD_PRELOAD", ""):

    def test_the_library_is_instrumented():
        assert "heap-buffer-overflow" in stray(None, 1).stderr
        assert b"__ubsan_handle_float_cast_overflow_abort" in LIBRARY_PATH.read_bytes()
