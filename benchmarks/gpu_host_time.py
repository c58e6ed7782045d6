"""The host time of small calls on torch tensors, in microseconds and in torch adds.

Each call is first repeated until it is replayed, and that result is checked against the spec.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import blockquant as bq
import blockquant_spec as spec
from blockquant._native.call import overridden
from blockquant._native.recording import Recording

try:
    import torch

    import blockquant.torch as bt
    from gpu_timing import Job, has_usable_gpu, to_host
except ImportError:
    print("GPU benchmarks skipped: they need torch")
    sys.exit()

ROUNDS = 7
CALLS = 80  # in a round: few enough that a GPU's launch queue never fills


class Case(NamedTuple):
    name: str
    call: Callable[..., Any]
    expected: Any
    target: float | None = None  # in adds, without `out`
    takes_out: bool = True


def bias_relu(x: Any, bias: Any) -> Any:
    return bq.ops.relu(x + bias)


def cases(x: torch.Tensor) -> Iterator[Case]:
    values, bias, leaf = to_host(x), x[0].clone(), x.clone().requires_grad_()
    for library, prefix, target in ((bq, "bq", 2.5), (bt, "bt", 5)):
        for recipe in ("mxfp8", "nvfp4"):
            call, expected = partial(library.quantize, x, recipe), spec.quantize(values, recipe)
            yield Case(f'{prefix}.quantize(x, "{recipe}")', call, expected, target)
    for recipe, amax in (("mxfp8", None), ("nvfp4", 6.1)):
        given: Any = {"scale_layout": "128x4"} | ({"amax": amax} if amax else {})
        name = f"bq.quantize, {recipe} with {' and '.join(given)}"
        call = partial(bq.quantize, x, recipe, **given)
        yield Case(name, call, spec.quantize(values, recipe, **given), 2.5)
    options: Any = {"direction": ("row", "col"), "scale_layout": "128x4"}
    pair = partial(bq.quantize, x, "nvfp4", **options)
    yield Case("bq.quantize, an NVFP4 pair", pair, spec.quantize(values, "nvfp4", **options))

    q, wanted = bq.quantize(x, "nvfp4"), spec.quantize(values, "nvfp4")
    yield Case("bq.dequantize(q), NVFP4", partial(bq.dequantize, q), spec.dequantize(wanted), 2.5)
    w, product = bq.prepack(q), spec.matmul(values, wanted, recipe=bq.matmul_recipe(x))
    yield Case("bq.matmul(x, w)", partial(bq.matmul, x, w), product, 2.5)
    yield Case("bt.matmul(x, w)", partial(bt.matmul, x, w), product, takes_out=False)
    for name, source in (("", x), (", with a gradient", leaf)):
        call = partial(bt.fake_quantize, source, "nvfp4")
        yield Case(f"bt.fake_quantize{name}", call, spec.dequantize(wanted, values.dtype), 5, False)

    # The host checks sizes that are on the CPU in each call, so there the members have one shape.
    members = x if x.is_cuda else x.view(2, -1, x.shape[1])
    sizes = {"group_rows": torch.tensor([5, len(x) - 5], device=x.device)} if x.is_cuda else {}
    on_host = {name: to_host(tensor) for name, tensor in sizes.items()}
    group = spec.quantize_grouped(to_host(members), "mxfp8", **on_host)
    for library, prefix in ((bq, "bq"), (bt, "bt")):
        call = partial(library.quantize_grouped, members, "mxfp8", **sizes)
        yield Case(f"{prefix}.quantize_grouped", call, group, 5)

    fused = spec.quantize_fused(bias_relu, (values, to_host(bias)), "mxfp8")
    for name, function in (("function", bias_relu), ("program", bq.trace(bias_relu))):
        call = partial(bq.quantize_fused, function, (x, bias), "mxfp8")
        yield Case(f"bq.quantize_fused, a {name}", call, fused, 5)
    yield Case(
        "bt.quantize_fused", partial(bt.quantize_fused, bias_relu, (x, bias), "mxfp8"), fused, 5
    )
    yield Case("bq.transpose(x)", partial(bq.transpose, x), values.T)


def check(name: str, got: Any, expected: Any) -> None:
    if isinstance(expected, (tuple, spec.Grouped)):
        for part, wanted in zip(got, expected, strict=True):
            check(name, part, wanted)
    elif isinstance(expected, spec.Quantized):
        for array in ("data", "scales", "tensor_scale"):
            check(name, getattr(got, array), getattr(expected, array))
    elif expected is not None and to_host(got.detach()).tobytes() != np.asarray(expected).tobytes():
        raise AssertionError(f"{name} differs from the spec")


def microseconds(jobs: list[Job], on_gpu: bool) -> list[float]:
    """Return each job's median time. The jobs take turns, so that all meet the same noise."""
    times: list[list[float]] = [[] for _ in jobs]
    for _ in range(ROUNDS):
        for job, own in zip(jobs, times, strict=True):
            if on_gpu:
                torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(CALLS):
                job()
            own.append((time.perf_counter() - start) / CALLS * 1e6)
    return [statistics.median(own) for own in times]


def warmed(case: Case, **keywords: Any) -> Job:
    job = partial(case.call, **keywords)
    check(case.name, [job() for _ in range(3)][-1], case.expected)
    return job


def print_times(all_cases: list[Case], x: torch.Tensor) -> None:
    print("| Call | us | Adds | Target | With `out=`, us | Adds |\n|---|--:|--:|--:|--:|--:|")
    adds = []
    microseconds([lambda: x + x] * 20, x.is_cuda)  # An idle core takes a while to speed up.
    for case in all_cases:
        jobs = [warmed(case), *([warmed(case, out=case.call())] if case.takes_out else [])]
        add, *times = microseconds([lambda: x + x, *jobs], x.is_cuda)
        new, *reused = (f"{each:.1f} | {each / add:.1f}" for each in times)
        print(f"| `{case.name}` | {new} | {case.target or ''} | {reused[0] if reused else '|'} |")
        adds.append(add)
    print(f"\n`x + x` takes {statistics.median(adds):.1f} us.")


def bare_parts(job: Job) -> tuple[Job, Job, Recording]:
    """Return jobs that make only this job's C calls and its allocations, and what they use."""
    with overridden(recording=(recording := Recording())):
        job()
    allocators = [backend.allocator(a, zeroed) for a, backend, zeroed in recording.allocations]

    def call() -> None:
        for function, arguments in recording.steps:
            if function(*arguments):
                raise AssertionError("a bare C call failed")

    return call, lambda: [allocate() for allocate in allocators], recording


def print_profile(all_cases: list[Case], x: torch.Tensor) -> None:
    print("\n| Call | us | In C | Allocating | Arrays | The rest |\n|---|--:|--:|--:|--:|--:|")
    for case in all_cases:
        *parts, recording = bare_parts(case.call)
        whole, in_c, allocating = microseconds([case.call, *parts], x.is_cuda)
        figures = f"{whole:.1f} | {in_c:.1f} | {allocating:.1f} | {len(recording.allocations)}"
        print(f"| `{case.name}` | {figures} | {whole - in_c - allocating:.1f} |")


def print_small_layer() -> None:
    """Time one row through a 576 x 576 layer on the CPU, beside its C call."""
    rng = np.random.default_rng(0)
    q = bq.quantize(rng.standard_normal((576, 576), np.float32), "nvfp4")
    w, row = bq.prepack(q), rng.standard_normal((1, 576), np.float32)
    expected = spec.matmul(row, q, recipe="i16")
    print("\n| 576 x 576 on the CPU, M = 1 | us | In C | Over that |\n|---|--:|--:|--:|")
    for name, x in (("numpy", row), ("torch", torch.from_numpy(row))):
        job = partial(bq.matmul, x, w, threads=1)
        check(name, torch.as_tensor([job() for _ in range(3)][-1]), expected)
        whole, in_c = microseconds([job, bare_parts(job)[0]], on_gpu=False)
        print(f"| {name} | {whole:.1f} | {in_c:.1f} | {whole - in_c:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--profile", action="store_true", help="also say where the time goes")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not has_usable_gpu():
        return
    shape = (16, 256) if arguments.device == "cuda" else (4, 32)
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    x = x.to(arguments.device, torch.bfloat16)
    all_cases = list(cases(x))
    print_times(all_cases, x)
    if arguments.profile:
        print_profile(all_cases, x)
    print_small_layer()


if __name__ == "__main__":
    main()
