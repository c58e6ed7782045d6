"""Calls from many threads at once, from a child that was forked while they ran, and on OpenMP."""

import ctypes
import ctypes.util
import gc
import itertools
import os
import platform
import signal
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import blockquant as bq
from blockquant._native.library import lib
from blockquant.dispatch import share_openmp_threads
from support import cases
from support.calls import CALLS, HOST
from support.float_modes import LIBM
from support.paths import run_python

# Large enough for a call to be shared among the library's own threads.
SHAPE = (512, 1024)
OPENMP = ctypes.util.find_library("gomp")
UPWARD = 0x800 if platform.machine() == "x86_64" else 0x400000  # glibc's FE_UPWARD


def thread_count():
    return len(os.listdir("/proc/self/task"))


def calls_for(backend):
    """Two of each, on different values."""
    inputs = [cases.random_values(SHAPE, cases.BFLOAT16, seed) for seed in range(2)]
    return [(name, make(x)) for name, make in CALLS[backend].items() for x in inputs]


def test_many_threads_at_once(device):
    jobs = [(call, call.placed(device.put)) for _, call in calls_for(device.name) for _ in range(3)]
    start = threading.Barrier(6)

    def run(job):
        call, inputs = job
        start.wait(60)
        return call(inputs, threads=3)

    with ThreadPoolExecutor(start.parties) as pool:
        results = list(pool.map(run, jobs))
    for (call, _), result in zip(jobs, results, strict=True):
        call.check(device, result, call.function)


def check_in_a_child(calls):
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        gc.disable()  # The garbage of earlier tests may hold CUDA objects.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        share_openmp_threads()  # A packed layer that is made in the child does this.
        for name, call in calls:
            call.check(HOST, call(threads=4), name)
        assert thread_count() > 1, "the child started no threads"
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_during_other_calls():
    calls = calls_for("cpu")
    for name, call in calls:
        call.check(HOST, call(threads=4), name)
    stop = threading.Event()

    def keep_busy():
        while not stop.is_set():
            for _, call in calls:
                call(threads=4)

    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(keep_busy)
        try:
            statuses = [check_in_a_child(calls) for _ in range(4)]
        finally:
            stop.set()
        busy.result()
    assert statuses == [0] * 4


def check_on_openmps_threads():
    """It needs a new process, in which no runtime is loaded and no worker has been started."""
    assert lib.bq_set_pool(2) == lib.BQ_INVALID_ARGUMENT
    assert lib.bq_set_pool(lib.BQ_POOL_OPENMP) == lib.BQ_UNSUPPORTED
    openmp = ctypes.CDLL(OPENMP, os.RTLD_GLOBAL)
    assert lib.bq_set_pool(lib.BQ_POOL_OPENMP) == lib.BQ_OK
    openmp.omp_set_num_threads(3)

    def on_the_team(function):
        openmp.GOMP_parallel(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function), None, 0, 0)

    before, calls, modes = thread_count(), calls_for("cpu")[::2], []
    on_the_team(lambda _: openmp.omp_get_thread_num() and LIBM.fesetround(UPWARD))
    for (name, call), threads in itertools.product(calls, (2, 6)):
        call.check(HOST, call(threads=threads), name)
    on_the_team(lambda _: modes.append(LIBM.fegetround()))
    assert sorted(modes) == [0, UPWARD, UPWARD] and thread_count() == before + 2
    assert check_in_a_child(calls) == 0
    before = thread_count()  # OpenBLAS has stopped its own threads for the fork.
    bq.amax(np.ones((1024, 1024), np.float32), threads=7)
    assert thread_count() == before + 6, "our own workers did not take the larger call"


@pytest.mark.skipif(not OPENMP, reason="needs libgomp")
def test_openmps_threads_give_the_same_bytes_and_keep_their_rounding():
    result = run_python("-c", f"import {__name__} as own; own.check_on_openmps_threads()")
    assert result.returncode == 0, result.stderr
