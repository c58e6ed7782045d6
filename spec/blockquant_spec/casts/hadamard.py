"""The 16-point random Hadamard transform along the last axis."""

import numpy as np

from .._support.floats import Floats
from .geometry import RUN

# TransformerEngine's signs. Element i of a run is negated if bit i is set.
DEFAULT_SIGNS = 0xD7E8


def transform(x: Floats, signs: int) -> Floats:
    """Negate the elements that `signs` names, then multiply each run by the Hadamard matrix / 4."""
    return _butterfly(_runs(x) * _sign_vector(signs)).reshape(x.shape)


def inverse(y: Floats, signs: int) -> Floats:
    """Undo `transform`, up to rounding. The scaled matrix is its own inverse."""
    return (_butterfly(_runs(y)) * _sign_vector(signs)).reshape(y.shape)


def _runs(x: Floats) -> Floats:
    return x.reshape(x.size // RUN, RUN)


def _sign_vector(signs: int) -> Floats:
    return np.array([-1 if signs >> i & 1 else 1 for i in range(RUN)], np.float32)


def _butterfly(runs: Floats) -> Floats:
    """Multiply by the matrix in four stages. Their order matters, since each addition rounds."""
    for stride in (1, 2, 4, 8):
        pairs = runs.reshape(len(runs), RUN // (2 * stride), 2, stride)
        first, second = pairs[:, :, 0], pairs[:, :, 1]
        runs = np.stack([first + second, first - second], axis=2).reshape(runs.shape)
    return runs * np.float32(0.25)
