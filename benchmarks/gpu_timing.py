"""Timing on a CUDA card, and the check that precedes every reported time."""

import itertools
import statistics
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import torch

import blockquant as bq
import blockquant_spec as spec
from blockquant_spec.casts.quantize import scale_matrix

Job = Callable[[], Any]
BAND = 128  # rows that are checked: whole blocks in every direction


def has_usable_gpu() -> bool:
    """Tell whether torch and blockquant can both use a CUDA device, and say so if they cannot."""
    if torch.cuda.is_available() and any(k.backend == "cuda" and k.runnable for k in bq.kernels()):
        return True
    print("GPU benchmarks skipped: no CUDA device that both torch and blockquant can use")
    return False


def milliseconds(job: Job, repeats: int = 15) -> float:
    """The median time of back-to-back calls, between CUDA events."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for _ in range(3):
        job()
    for event in events:
        job()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events))


def replayed_milliseconds(jobs: list[Job]) -> float:
    """The time for each job when all are replayed from one graph, so with no host time."""
    for job in jobs:
        job()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for job in jobs:
            job()
    return milliseconds(graph.replay) / len(jobs)


def copy_rate(x: torch.Tensor) -> float:
    """Bytes read and written per millisecond by a device copy."""
    y = torch.empty_like(x)
    return 2 * x.nbytes / milliseconds(lambda: y.copy_(x))


def to_host(tensor: Any) -> Any:
    if tensor is None:
        return None
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).cpu().numpy().view(ml_dtypes.bfloat16)
    return tensor.cpu().numpy()


def check_last_band(x: torch.Tensor, q: spec.Quantized, **options: Any) -> spec.Quantized:
    """Raise unless q has the spec's bytes for x's last rows. Returns the spec's result for them."""
    geometry, recipe = q.geometry, q.recipe
    first = max(len(x) - 1, 0) // BAND * BAND
    options |= {"direction": q.direction, "scale_layout": "linear", "origin": (first, 0)}
    options["hadamard"] = None if q.hadamard_signs is None else q.direction
    want = spec.quantize(to_host(x[first:]), recipe, **options)
    scales = scale_matrix(spec.Quantized.of(geometry, q.shape, None, to_host(q.scales), None))
    if q.direction == "row":
        scales = scales[first // geometry.lines_per_scale :]
    else:
        scales = scales[:, first // recipe.block :]
    transposed = q.direction == "transpose"
    data = q.data[:, first * recipe.element.bits // 8 :] if transposed else q.data[first:]
    if not (
        np.array_equal(to_host(data), want.data) and np.array_equal(scales, scale_matrix(want))
    ):
        raise AssertionError(f"{q} differs from the spec")
    return want
