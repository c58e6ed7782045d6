"""Compares results that hold torch tensors with the spec's."""

import numpy as np
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import blockquant.torch as bt
import blockquant_spec as spec
from blockquant_spec.oracle.storage import to_numpy
from support.devices import assert_same_bits

ARRAYS = ("data", "scales", "tensor_scale", "unquantized", "dbias")
GROUP_ARRAYS = ("data_offsets", "scale_offsets", "member_rows", "member_cols", "status")


def randn(*shape, seed=0, device="cpu", dtype=torch.bfloat16):
    """Rows of different magnitudes, so that a scale in the wrong place shows."""
    rng = np.random.default_rng(seed)
    values = rng.standard_normal(shape) * 2.0 ** rng.integers(-4, 5, (*shape[:-1], 1))
    return torch.from_numpy(values).to(dtype).to(device)


def host(value):
    """Tensors as numpy arrays, within tuples and dicts too."""
    if isinstance(value, dict):
        return {key: host(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(host, value))
    return to_numpy("value", value.detach())[0] if isinstance(value, torch.Tensor) else value


def put(value, device):
    if isinstance(value, dict):
        return {key: put(item, device) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(put(item, device) for item in value)
    is_array = isinstance(value, np.generic | np.ndarray)
    return torch.tensor(np.asarray(value), device=device.name) if is_array else value


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def assert_same(got, want):
    """Tensors, results and tuples of them."""
    got, want = host(got), host(want)
    assert type(got) is type(want)
    if isinstance(want, tuple):
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
    elif isinstance(want, np.ndarray):
        assert_same_bits(got, want, "values")
    else:
        assert (got.geometry, tuple(got.shape)) == (want.geometry, tuple(want.shape))
        assert getattr(got, "partition", None) == getattr(want, "partition", None)
        for name in (*ARRAYS, *GROUP_ARRAYS):
            ours, theirs = (host(getattr(result, name, None)) for result in (got, want))
            if ours is not None or theirs is not None:
                assert_same_bits(ours, theirs, f"{name} of {want!r}")


def check_one_graph_serves_every_shape(step, step_inputs, backend, device):
    """`step(library, *inputs)` is compiled once, and gives the spec's results at each shape."""
    counter, counts = CompileCounterWithBackend(backend), []
    run = compiled(step, counter, dynamic=True)
    for shape in ((40, 70), (129, 200), (256, 64)):
        inputs = step_inputs(*shape, device)
        assert_same(run(bt, *inputs), step(spec, *host(inputs)))
        counts.append(counter.frame_count)
    assert 0 < counts[0] == counts[-1]  # older torch restarts the first compilation
