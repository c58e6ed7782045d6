"""A tensor whose rows are divided among the ranks of a process group, in rank order.

Every rank knows every shard's shape before it checks any, so all of them raise the same error,
and none is left waiting in a collective.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from blockquant_spec import Quantized, Recipe
from blockquant_spec._support import cast_arguments, checks, importance
from blockquant_spec._support.cast_arguments import CastOptions
from blockquant_spec._support.docstrings import shares_arguments_with
from blockquant_spec.casts.geometry import Direction, Geometry
from blockquant_spec.casts.hadamard import DEFAULT_SIGNS
from blockquant_spec.casts.stochastic import POSITION_LIMIT

from . import casts


@shares_arguments_with(casts.quantize)
def quantize_sharded(
    shard: Tensor,
    recipe: str | Recipe,
    *,
    group: Any = None,
    shard_rows: Sequence[int] | None = None,
    out: Any = None,
    **options: Any,
) -> Any:
    """Do this rank's part of `quantize(torch.cat(shards), recipe, **options)`. All ranks call it.

    Args:
        shard: This rank's rows of the tensor.
        group: The process group, or None for the default one.
        shard_rows: The rows of every rank's shard. Without it the ranks exchange their shapes
            first, which synchronizes the host.
        **options: Those of `quantize`, for the whole tensor, so with all of any `importance`.

    Returns:
        The `Quantized` of this rank's rows, or a pair of them for a pair of directions.
    """
    rows, cols = cast_arguments.matrix_shape(casts.checked_tensor("shard", shard).shape)
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    if shard_rows is None:
        shapes = _exchange_shapes(shard.shape, str(shard.dtype), group)
        shard_rows = [math.prod(shape[:-1]) for shape in shapes]
    else:
        shard_rows = [checks.integer("shard_rows", size, POSITION_LIMIT) for size in shard_rows]
        if len(shard_rows) != ranks or shard_rows[rank] != rows:
            raise ValueError(
                f"shard_rows is {shard_rows}; expected {ranks} entries, with {rows} for rank {rank}"
            )
    wanted, _ = casts.flatten((sum(shard_rows), cols), shard.device, recipe, options)
    for geometry in wanted:
        _check_boundaries(geometry, shard_rows)

    if options.get("importance") is not None:
        start = sum(shard_rows[:rank])
        options["importance"] = _own_importance(options["importance"], wanted, start, rows)
    if wanted[0].recipe.tensor_rule is not None and not wanted[0].recipe.per_line:
        options.update(_whole_amax(shard, wanted, group, CastOptions(recipe, **options)))
    if rows:
        row, col = options.get("origin", (0, 0))
        options["origin"] = (row + sum(shard_rows[:rank]), col)
    return casts.quantize(shard, recipe, out=out, **options)


@shares_arguments_with(quantize_sharded)
def gather(q: Quantized, *, group: Any = None) -> Quantized:
    """Join the ranks' results from `quantize_sharded`. All ranks call it.

    Args:
        q: This rank's result.

    Returns:
        The whole tensor's `Quantized`, with the bytes that one process would have made.
    """
    local = casts.convert_scales(q, "linear")
    kind = f"{q.recipe}, {q.direction}, {q.scale_layout}, hadamard_signs={q.hadamard_signs}"
    if q.tensor_scale is not None and not q.recipe.per_line:
        kind += f", tensor_scale={float(q.tensor_scale)}"
    shapes = _exchange_shapes(q.shape, kind, group)
    shard_rows = [math.prod(shape[:-1]) for shape in shapes]
    whole = local.geometry.resized(sum(shard_rows), q.shape[-1])
    _check_boundaries(whole, shard_rows)

    parts = [whole.resized(rows, whole.cols) for rows in shard_rows]
    axis = 1 if q.direction == "transpose" else 0
    data = _concatenate(local.data, [part.data_shape for part in parts], axis, group)
    scales = _concatenate(local.scales, [part.scales_shape for part in parts], axis, group)
    shape = (sum(shape[0] for shape in shapes), *q.shape[1:])
    tensor_scale = q.tensor_scale
    if q.recipe.per_line:
        tensor_scale = _concatenate(tensor_scale, [(rows,) for rows in shard_rows], 0, group)
    linear = Quantized.of(whole, shape, data, scales, tensor_scale)
    return casts.convert_scales(linear, q.scale_layout)


def _exchange_shapes(shape: Sequence[int], kind: str, group: Any) -> list[tuple[int, ...]]:
    """Return every rank's shape, after checking that they are shards of one tensor."""
    shards: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(shards, (tuple(shape), kind), group)
    first_shape, first_kind = shards[0]
    for rank, (its_shape, its_kind) in enumerate(shards):
        if len(its_shape) < 2:
            raise ValueError(
                f"rank {rank}'s shard has shape {its_shape}; expected two axes or more"
            )
        if (its_shape[1:], its_kind) != (first_shape[1:], first_kind):
            raise ValueError(
                f"rank {rank}'s shard is {its_shape} of {its_kind}, and rank 0's is {first_shape} "
                f"of {first_kind}; expected them to differ only in the first axis"
            )
    return [its_shape for its_shape, _ in shards]


def _check_boundaries(whole: Geometry, shard_rows: Sequence[int]) -> None:
    """Refuse shards that split a block, or lines that each have a tensor scale.

    A block is a multiple of 16 elements, so no Hadamard transform or Philox call is split either.
    """
    recipe = whole.recipe
    if whole.direction == "row" and not recipe.square:
        return
    if recipe.per_line:
        raise ValueError(
            f"{recipe} has a tensor scale for each line, and in direction {whole.direction!r} a "
            "line crosses the shards; expected direction 'row', or a recipe with one tensor scale"
        )
    start = 0
    for rank, rows in enumerate(shard_rows):
        if rows and start % recipe.block:
            raise ValueError(
                f"rank {rank}'s shard starts at row {start}, which splits a block of {recipe} in "
                f"direction {whole.direction!r}; expected a multiple of {recipe.block} (the "
                f"shards have {list(shard_rows)} rows)"
            )
        start += rows


def _own_importance(given: Any, wanted: Sequence[Geometry], start: int, rows: int) -> Any:
    """Return the `importance` option for a shard. Down columns, that is its rows' part of it."""
    own = []
    each = importance.by_direction(wanted[0].recipe, len(wanted), given)
    for whole, values in zip(wanted, each, strict=True):
        weights = casts.to_tensor(values, "float64")
        if weights is not None and whole.direction != "row":
            importance.check_shape(tuple(weights.shape), [(whole.length,)])
            # The operator sees only this rank's part, but all ranks must refuse a bad weight.
            if not _is_recorded(weights):
                importance.checked(weights, [(whole.length,)])
            weights = weights[start : start + rows]
        own.append(weights)
    return cast_arguments.one_or_pair(own)


def _is_recorded(tensor: Tensor) -> bool:
    """Whether a graph is being traced or captured, so that the tensor's values cannot be read."""
    is_traced = torch.compiler.is_compiling()
    return bool(is_traced or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()))


def _whole_amax(
    shard: Tensor, wanted: Sequence[Geometry], group: Any, options: CastOptions
) -> dict[str, Any]:
    """Return the `amax` option, with one all-reduce for the directions that have no given scale."""
    given = options.given_scales(wanted)
    named = [scale.argument for scale in given if scale is not None]
    if len(named) == len(wanted):
        return {}
    if named and named[0] != "amax":
        raise ValueError(f"{named[0]} was given for one direction; on shards, expected both")

    # Directions without a transform have the same amax, and "col" and "transpose" one transform.
    transforms: list[Direction | None] = [
        None if geometry.hadamard_signs is None else "row" if geometry.direction == "row" else "col"
        for geometry in wanted
    ]
    needed: list[Direction | None] = []
    for transform, scale in zip(transforms, given, strict=True):
        if scale is None and transform not in needed:
            needed.append(transform)
    signs, threads, own = options.hadamard_signs, options.threads, []
    for transform in needed:
        used = signs if transform else DEFAULT_SIGNS
        own.append(casts.amax(shard, hadamard=transform, hadamard_signs=used, threads=threads))
    maxima = torch.stack(own)
    dist.all_reduce(maxima, dist.ReduceOp.MAX, group)
    values = [
        maxima[needed.index(transform)] if scale is None else scale.value
        for transform, scale in zip(transforms, given, strict=True)
    ]
    return {"amax": cast_arguments.one_or_pair(values)}


def _concatenate(own: Tensor, shapes: Sequence[Sequence[int]], axis: int, group: Any) -> Tensor:
    """Join every rank's piece. Each is broadcast, since gloo gathers only tensors of one size."""
    pieces = []
    for rank, shape in enumerate(shapes):
        pieces.append(own.contiguous() if rank == dist.get_rank(group) else own.new_empty(shape))
        if math.prod(shape):
            dist.broadcast(pieces[-1], group=group, group_src=rank)
    return torch.cat(pieces, axis)
