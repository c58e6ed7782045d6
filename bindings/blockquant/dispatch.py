"""Which kernel does a call, on which device, and on how many threads."""

import importlib.util
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from blockquant_spec._support import checks

from ._arrays import GPU_BACKENDS
from ._arrays.base import ArrayBackend
from ._arrays.numpy import NumpyBackend
from ._native.call import checked_threads, overridden, overrides
from ._native.library import Struct, check, ffi, lib, text
from .errors import UnsupportedError

_IMPORTING_PROCESS = os.getpid()


@dataclass(frozen=True)
class Kernel:
    """A row of a kernel table.

    Attributes:
        name: The name that `use_kernel` takes and `last_kernel` returns.
        op: The operation that it serves, such as "quantize".
        backend: "cpu" or "cuda".
        runnable: Whether this machine can run it.
        reason: Why this machine cannot, or "".
        limits: The calls that it takes, or "" if it takes all.
    """

    name: str
    op: str
    backend: str
    runnable: bool
    reason: str
    limits: str


def kernels() -> list[Kernel]:
    """List the library's kernels.

    Returns:
        Every kernel, fastest first within an op and a backend.
    """
    rows = []
    for index in range(lib.bq_kernel_count()):
        info = Struct("bq_kernel_info")()
        check(lib.bq_kernel_at(index, info))
        backend = "cuda" if info.backend == lib.BQ_CUDA else "cpu"
        reason = text(info.reason) if info.reason else ""
        rows.append(
            Kernel(text(info.name), text(info.op), backend, not reason, reason, text(info.limits))
        )
    return rows


@contextmanager
def use_kernel(name: str | Kernel) -> Iterator[Kernel]:
    """Force one kernel for its op, in this thread. Other ops are dispatched as usual.

    Args:
        name: A kernel from `kernels()`, or its name.

    Returns:
        A context manager, which gives the `Kernel`.
    """
    by_name = {kernel.name: kernel for kernel in kernels()}
    name = name.name if isinstance(name, Kernel) else name
    kernel = checks.lookup("kernel", name, by_name)
    if not kernel.runnable:
        raise UnsupportedError(f"{name} cannot run: {kernel.reason}")
    with overridden(
        kernels={**overrides.get().kernels, kernel.op: ffi.new("char[]", name.encode())}
    ):
        yield kernel


def last_kernel() -> str:
    """Tell which kernel did this thread's last call.

    Returns:
        Its name, or "" before the first call.
    """
    return text(lib.bq_last_kernel())


def set_threads(threads: int | None) -> None:
    """Set the default number of CPU threads. Results never depend on it.

    Args:
        threads: From 1 to 1024, or None for one on each CPU that the process may use.
    """
    check(lib.bq_set_threads(checked_threads(threads)))


def share_openmp_threads() -> None:
    """Run later CPU calls on OpenMP's threads, if the process has them, as torch's usually does.

    Those threads spin between torch's operators, so ours would find no free core. A forked child
    keeps to our own, since OpenMP would wait there for ever for the threads of its parent.
    """
    if os.getpid() == _IMPORTING_PROCESS:
        lib.bq_set_pool(lib.BQ_POOL_OPENMP)  # If it is refused, nothing spins and nothing changes.


def get_threads() -> int:
    """Read the default number of CPU threads.

    Returns:
        The most threads that a call uses unless it is given `threads`.
    """
    return int(lib.bq_get_threads())


def open_device(name: str, framework: str | None = None, default_gpu: int = 0) -> ArrayBackend:
    """Return a backend for "cpu", "cuda" or "cuda:N". torch or CuPy holds a GPU's memory."""
    checks.choice("framework", framework, (None, *GPU_BACKENDS))
    if name == "cpu":
        return NumpyBackend()
    match = re.fullmatch(r"cuda(?::(\d+))?", name)
    if match is None:
        raise ValueError(f"device is {name!r}; expected 'cpu', 'cuda' or 'cuda:N'")
    if reason := cuda_unsupported_reason():
        raise UnsupportedError(f"device is {name!r}, but {reason}")
    wanted = list(GPU_BACKENDS) if framework is None else [framework]
    for module in filter(importlib.util.find_spec, wanted):
        importlib.import_module(module)
        if count := GPU_BACKENDS[module].gpu_count():
            ordinal = default_gpu % count if match[1] is None else int(match[1])
            if ordinal >= count:
                raise ValueError(f"device is {name!r}; the last GPU is cuda:{count - 1}")
            return GPU_BACKENDS[module](ordinal)
    raise UnsupportedError(f"device is {name!r}, which needs a CUDA build of {' or '.join(wanted)}")


def cuda_unsupported_reason() -> str | None:
    """Say why no CUDA kernel can run here, or return None if one can."""
    on_gpu = [kernel for kernel in kernels() if kernel.backend == "cuda"]
    if any(kernel.runnable for kernel in on_gpu):
        return None
    return on_gpu[0].reason if on_gpu else "this library was built without nvcc"
