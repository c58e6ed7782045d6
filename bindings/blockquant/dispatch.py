"""Which kernel does a call, and on how many threads."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from blockquant_spec._support import checks

from ._arrays.base import Place
from ._native.library import Struct, UnsupportedError, check, ffi, lib, text

_new_context = Struct("bq_context")
_forced: ContextVar[Mapping[str, Any]] = ContextVar("forced", default=MappingProxyType({}))
forced_kernels = _forced.get
_PLANNING = "planning"  # a key of _forced that is no op


@dataclass(frozen=True)
class Kernel:
    """A row of a kernel table."""

    name: str
    op: str
    backend: str  # "cpu" or "cuda"
    runnable: bool
    reason: str  # why it is not runnable here, or ""
    limits: str  # the calls that it takes, or "" if it takes all


def kernels() -> list[Kernel]:
    """Every kernel in the library, fastest first within an op and a backend."""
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
    """Force one kernel for its op, in this thread. Other ops are dispatched as usual."""
    by_name = {kernel.name: kernel for kernel in kernels()}
    name = name.name if isinstance(name, Kernel) else name
    checks.choice("kernel", name, by_name)
    kernel = by_name[name]
    if not kernel.runnable:
        raise UnsupportedError(f"{name} cannot run: {kernel.reason}")
    token = _forced.set({**_forced.get(), kernel.op: ffi.new("char[]", name.encode())})
    try:
        yield kernel
    finally:
        _forced.reset(token)


@contextmanager
def planning(card: Any, planned: Any) -> Iterator[None]:
    """In this thread, plan calls for a bq_card, into a bq_plan, instead of running them."""
    token = _forced.set({**_forced.get(), _PLANNING: (card, planned)})
    try:
        yield
    finally:
        _forced.reset(token)


def last_kernel() -> str:
    """The name of the kernel that did this thread's last call."""
    return text(lib.bq_last_kernel())


def set_threads(threads: int | None) -> None:
    """Set the default CPU thread count. None restores one for each CPU that we may run on."""
    check(lib.bq_set_threads(_thread_count(threads)))


def get_threads() -> int:
    return int(lib.bq_get_threads())


def context(op: str, place: Place, threads: int | None) -> Any:
    """The bq_context of one call."""
    count = 0 if threads is None else _thread_count(threads)
    choices = _forced.get()
    forced, planned = choices.get(op, ffi.NULL), choices.get(_PLANNING, ())
    if place.on_gpu:
        return _new_context(lib.BQ_CUDA, place.device, count, place.stream, forced, *planned)
    return _new_context(lib.BQ_CPU, 0, count, 0, forced, *planned)


def _thread_count(threads: int | None) -> int:
    return 0 if threads is None else checks.integer("threads", threads, lib.BQ_MAX_THREADS + 1, 1)
