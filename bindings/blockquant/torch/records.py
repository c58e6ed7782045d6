"""Makes records pytrees, which `torch.load` opens with its default safety."""

import os
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

import blockquant as bq
from blockquant_spec import Int4Weights
from blockquant_spec._support.arrays import Array
from blockquant_spec._support.docstrings import shares_arguments_with
from blockquant_spec.records import plain_pickles
from blockquant_spec.records.description import (
    KINDS,
    Description,
    Record,
    put_together,
    taken_apart,
)
from blockquant_spec.records.devices import as_tensor


def tensor_of(array: Array) -> Tensor:
    """Return any array as a tensor, which shares a contiguous numpy array's memory."""
    return as_tensor(torch, "an array", array)


def with_tensors(record: Record) -> Record:
    """Return a record whose arrays are tensors. Int4Weights on a CPU always hold numpy's."""
    if isinstance(record, Int4Weights):
        return record
    description, arrays = taken_apart(record)
    return put_together(description, [tensor_of(array) for array in arrays])


@shares_arguments_with(bq.load_file)
def load_file(path: str | os.PathLike[str], device: Any = "cpu") -> dict[str, Record | Tensor]:
    """Do `blockquant.load_file`, with tensors on the CPU too.

    Args:
        device: Where to put the tensors.

    Returns:
        The records and the plain tensors, by name.
    """
    return {
        name: with_tensors(value) if isinstance(value, Record) else tensor_of(value)
        for name, value in bq.load_file(path, device).items()
    }


def _flattened(record: Record) -> tuple[list[Array], Description]:
    description, arrays = taken_apart(record)
    return arrays, description


def _flattened_with_keys(record: Record) -> tuple[list[tuple[Any, Array]], Description]:
    description, arrays = taken_apart(record)
    keys = map(pytree.GetAttrKey, description.arrays)
    return list(zip(keys, arrays, strict=True)), description


for _name, _kind in KINDS.items():
    pytree.register_pytree_node(
        _kind,
        _flattened,
        lambda arrays, description: put_together(description, list(arrays)),
        serialized_type_name=f"blockquant.{_name}",
        to_dumpable_context=Description.text,
        from_dumpable_context=Description.from_text,
        flatten_with_keys_fn=_flattened_with_keys,
    )
torch.serialization.add_safe_globals([plain_pickles.unpickled, bq.prepack])
