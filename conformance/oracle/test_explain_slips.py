"""`explain` names the slips of a kernel that is written from a format's description."""

import ml_dtypes
import numpy as np
import pytest

import blockquant_spec as spec
from blockquant_spec.casts.recipes import CHOICES
from blockquant_spec.oracle.glosses import GLOSSES

X = np.random.default_rng(0).standard_normal((64, 256), np.float32)
GRID = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)


def kernel(name, slip=None):
    """FP4 in plain numpy, with one slip."""
    blocks = X.reshape(64, -1, 16 if name == "nvfp4" else 32)
    amax = blocks.max(2, initial=0) if slip == "amax" else np.abs(blocks).max(2)
    if name == "nvfp4":
        encode = np.float32(2688) / np.abs(X).max()
        wanted = amax * (encode * (1 / np.float32(6)))
        stored = np.fmin(wanted, 448).astype(ml_dtypes.float8_e4m3fn)
        scale = wanted if slip == "scale_rounding" else stored.astype(np.float32)
        factor, stored = 1 / (scale * (1 / encode)), stored.view(np.uint8)
    else:
        exponent = np.frexp(amax)[1] - 3
        factor, stored = np.exp2(-exponent).astype(np.float32), (exponent + 127).astype(np.uint8)
    scaled = np.clip(blocks * factor[..., np.newaxis], -6, 6).reshape(X.shape)
    if slip == "rounding":
        scaled = np.copysign(GRID[np.digitize(np.abs(scaled), GRID) - 1], scaled)
    codes = scaled.astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
    return codes[:, ::2] | codes[:, 1::2] << 4, stored


@pytest.mark.parametrize(
    ("name", "slip"),
    [
        *((name, slip) for name in ("nvfp4", "mxfp4") for slip in (None, "amax", "rounding")),
        ("nvfp4", "scale_rounding"),
    ],
)
def test_the_slip_alone_is_named(name, slip):
    report = spec.explain(X, *kernel(name, slip), recipe=name)
    assert [departure.name for departure in report.departures] == [slip] * bool(slip)
    assert report.matches == (slip is None)


def test_a_rule_is_named_in_words():
    q = spec.quantize(X, "mxfp4:torchao-ceil")
    (departure,) = spec.explain(X, q.data, q.scales, "mxfp4").departures
    assert departure.detail == (
        "scale_rule is 'ceil', not 'floor': it should round the amax down to a power of two, but "
        "seems to round the amax up to a power of two"
    )


@pytest.mark.parametrize("field", GLOSSES)
def test_every_value_of_a_rule_has_words(field):
    assert GLOSSES[field].keys() == set(CHOICES[field]) - {None}
