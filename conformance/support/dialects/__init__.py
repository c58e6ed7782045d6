"""One list of cases for each dialect, in a module that is named like the dialect's own.

A case's tensors and values are made with numpy and the spec, and never by the code under test.
"""

import importlib
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

from support import models
from support.models import BF16, F8

E8M0 = ml_dtypes.float8_e8m0fnu
LAYER = "model.layers.0.self_attn.o_proj"
EXPERTS = "model.layers.0.mlp.experts"


@dataclass
class Case:
    """A checkpoint as a dialect's library stores it, and the float32 tensors that it stands for."""

    name: str
    formats: dict
    tensors: dict
    values: dict
    section: dict
    config: dict = field(default_factory=dict)
    needs_config: bool = False  # whether the tensors alone would be read otherwise
    recipe: str | None = None  # with which `convert` makes exactly these tensors of `source`
    source: dict | None = None
    refusal: str | None = None  # a part of the message, if it cannot be read

    def save(self, folder, shards=2):
        config = self.config | {"dtype": "bfloat16", "quantization_config": self.section}
        return models.save(folder, self.tensors, config, shards)


def cases_of(dialect):
    return importlib.import_module(f"{__name__}.{dialect.replace('-', '_')}").CASES


def case_named(dialect, name):
    return next(case for case in cases_of(dialect) if case.name == name)


def refused(name, message, tensors, section):
    return Case(name, {}, tensors, {}, section, refusal=message)


def weights(*shape, dtype=BF16):
    """Each row has a size of its own, and so do columns, so that a misplaced scale shows."""
    random = np.random.default_rng(shape)
    sizes = random.uniform(0.1, 1, (*shape[:-1], 1)) * random.uniform(0.02, 0.2, shape[-1])
    return (random.standard_normal(shape) * sizes).astype(dtype)


def named(module, **parts):
    return {f"{module}.{name}": array for name, array in parts.items()}


def turned(x):
    return np.ascontiguousarray(np.swapaxes(x, -1, -2))


def tiles(shape, tile, dtype=np.float32):
    """Returns random FP8 codes, a scale for each tile, and their values."""
    random = np.random.default_rng([*shape, *tile])
    codes = random.uniform(-448, 448, shape).astype(F8)
    rows, columns = (np.arange(size) // side for size, side in zip(shape[-2:], tile, strict=True))
    grid = (*shape[:-2], rows[-1] + 1, columns[-1] + 1)
    scales = np.exp2(random.uniform(-14, -8, grid)).astype(dtype)
    return codes, scales, codes.astype("f4") * scales.astype("f4")[..., rows[:, None], columns]


def integers(shape, group_of, zero=None, dtype=np.float16):
    """Returns random 4-bit codes, each group's scale and zero point, and their values."""
    random = np.random.default_rng(shape)
    codes, grid = random.integers(0, 16, shape), (*shape[:-1], group_of.max() + 1)
    scales = random.uniform(0.001, 0.02, grid).astype(dtype)
    zeros = random.integers(0, 16, grid) if zero is None else np.full(grid, zero)
    values = (codes - zeros[..., group_of]).astype("f4") * scales[..., group_of].astype("f4")
    return codes, scales, zeros, values


def words(codes, order=range(8), bits=4):
    """Packs the last axis into int32 words. `order` lists the element in each field, from bit 0."""
    count = len(order)
    padding = [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % count)]
    fields = np.pad(codes, padding).reshape(*codes.shape[:-1], -1, count).astype(np.uint32)
    packed = sum(fields[..., element] << bits * place for place, element in enumerate(order))
    return np.ascontiguousarray(packed).view(np.int32)
