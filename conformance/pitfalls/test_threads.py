"""Calls from many threads at once, and from a child that was forked while they ran."""

import gc
import os
import signal
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import cases
from support.calls import CALLS, HOST

# Large enough for a call to be shared among the library's own threads.
SHAPE = (512, 1024)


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
        for name, call in calls:
            call.check(HOST, call(threads=4), name)
        assert len(os.listdir("/proc/self/task")) > 1, "the child started no threads"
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
