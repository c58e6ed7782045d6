"""Checks each kernel against the spec's bytes, with nothing but the installed package."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import blockquant as bq
import blockquant_spec as spec

from .._arrays.base import ArrayBackend
from ..dispatch import open_device
from . import casts, fusion, integer_products, products
from .cases import Case, OpCases, is_declined

# The one list of each op's cases, which the conformance suite and its sanitizer script share. A
# kernel whose op is missing is reported as not checked.
CASES: dict[str, OpCases] = casts.CASES | fusion.CASES | integer_products.CASES | products.CASES

_POISON = 5  # a value of every dtype


@dataclass
class Outcome:
    kernel: str
    status: str = "passed"  # or "FAILED", "NOT CHECKED", "cannot run here"
    cases: int = 0
    detail: str = ""


def check_kernels(
    kernels: Sequence[bq.Kernel],
    device: str | None = None,
    framework: str | None = None,
    progress: Callable[[], object] = lambda: None,
    with_sweep: bool = True,
) -> list[Outcome]:
    """Run the cases on these kernels, or only on those of `device`, and return their outcomes."""
    devices: dict[str, ArrayBackend] = {}
    if device is not None:
        devices[device.partition(":")[0]] = open_device(device, framework)
        kernels = [kernel for kernel in kernels if kernel.backend in devices]
        if not kernels:
            raise ValueError(f"none of these kernels is for device {device!r}")
    outcomes = {kernel: Outcome(kernel.name) for kernel in kernels}
    for kernel, outcome in outcomes.items():
        if not kernel.runnable:
            outcome.status, outcome.detail = "cannot run here", kernel.reason
        elif kernel.op not in CASES:
            outcome.status, outcome.detail = "NOT CHECKED", f"no cases exist for op {kernel.op!r}"
        elif kernel.backend not in devices:
            try:
                devices[kernel.backend] = open_device(kernel.backend, framework)
            except (bq.UnsupportedError, ImportError) as error:
                outcome.status, outcome.detail = "NOT CHECKED", str(error)

    for op, cases in CASES.items():
        pending = [
            kernel for kernel in kernels if kernel.op == op and outcomes[kernel].status == "passed"
        ]
        for case in cases.cases(with_sweep) if pending else ():
            for kernel in pending:
                if case.only_on in (None, kernel.backend):
                    _check_case(kernel, case, devices[kernel.backend], outcomes[kernel])
                    progress()
            pending = [kernel for kernel in pending if outcomes[kernel].status == "passed"]
            if not pending:
                break
    for outcome in outcomes.values():
        if outcome.status == "passed" and not outcome.cases:
            outcome.status, outcome.detail = "NOT CHECKED", "it took none of the cases"
    return list(outcomes.values())


def _check_case(kernel: bq.Kernel, case: Case, device: ArrayBackend, outcome: Outcome) -> None:
    """Run a case as the kernel would choose to, and on a GPU also with each of its plans."""
    for plan in (None, *case.plans) if device.on_gpu else (None,):
        try:
            fault = _fault_of(kernel, case, device, {"plan": plan} if plan else {})
        except (RuntimeError, ValueError) as error:
            if is_declined(error, kernel, plan):
                continue
            fault = f"{type(error).__name__}: {error}"
        outcome.cases += 1
        if fault:
            call = f"{case} with {plan}" if plan else case
            outcome.status, outcome.detail = "FAILED", f"{call}: {fault}"
            return


def _fault_of(
    kernel: bq.Kernel, case: Case, device: ArrayBackend, options: dict[str, Any]
) -> str | None:
    def new_inputs() -> Any:
        """A result may share arrays with its inputs, and is about to be poisoned."""
        return case.placed(lambda array: device.upload(array.copy()))

    with bq.use_kernel(kernel):
        result = case(new_inputs(), **options)
        # New memory may still hold the last kernel's answer, so a second call must overwrite.
        if case.takes_out:
            for _, array in _arrays(result):
                array[...] = _POISON
            result = case(new_inputs(), out=result, **options)
    if bq.last_kernel() != kernel.name:
        return f"{bq.last_kernel()} ran instead"
    if isinstance(result, bq.PackedWeights):
        result = result.unpack()
    got = {name: device.download(array) for name, array in _arrays(result)}
    return _difference(got, dict(_arrays(case.expected_like(result))))


def _arrays(result: Any, name: str = "result") -> Iterator[tuple[str, Any]]:
    """Yield every array in a result that is not empty, each with the expression that names it."""
    own = () if isinstance(result, spec.Grouped) else ("data", "scales", "tensor_scale", "zeros")
    for field in (*own, "unquantized", "dbias") if hasattr(result, "scales") else ():
        yield from _arrays(getattr(result, field, None), f"{name}.{field}")
    if isinstance(result, tuple | spec.Grouped):
        for index, item in enumerate(result):
            yield from _arrays(item, f"{name}[{index}]")
    elif result is not None and not hasattr(result, "scales") and 0 not in result.shape:
        yield name, result


def _difference(got: dict[str, NDArray[Any]], expected: dict[str, NDArray[Any]]) -> str | None:
    if got.keys() != expected.keys():
        return f"it gave {', '.join(got)}; expected {', '.join(expected)}"
    for name, want in expected.items():
        have = got[name]
        if (have.shape, have.dtype) != (want.shape, want.dtype):
            return f"{name} is {have.dtype} {have.shape}; expected {want.dtype} {want.shape}"
        have, want = (array.view(f"u{array.itemsize}") for array in (have, want))
        if (wrong := have != want).any():
            at = tuple(np.argwhere(wrong)[0].tolist())
            return (
                f"{wrong.sum():,} of {wrong.size:,} elements of {name} differ; "
                f"{list(at)} is {have[at]:#x}, expected {want[at]:#x}"
            )
    return None
