"""Ways to put an array on a device as a strided view. `put` moves the memory that it views."""

import numpy as np


def left_half(put, a):
    return put(np.concatenate([a, np.ones_like(a)], -1))[..., : a.shape[-1]]


def every_other_column(put, a):
    return put(np.stack([a, np.ones_like(a)], -1))[..., 0]


def every_other_row(put, a):
    return put(np.stack([a, np.ones_like(a)], 1))[:, 0]


def transposed(put, a):
    return put(a.swapaxes(0, -1).copy()).swapaxes(0, -1)
