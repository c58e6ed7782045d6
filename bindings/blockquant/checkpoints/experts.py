"""Experts that a model stacks in two tensors, and the same experts as one matrix each."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._io.tensor_files import FLOAT_DTYPES
from .layers import Band, DenseLayer, Layer, Worker
from .sources import Checkpoint

# Shards whose experts we split say under this key how they were stacked.
FORM_KEY, FORM_VERSION = "blockquant.experts", 1

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_EXPERT = re.compile(r"(.*\.|)experts\.(\d{1,9})\.([^.]+)\.(weight|bias)")


class Form(NamedTuple):
    """How a model stacks its experts. The names follow that of the block which holds them."""

    gate_up: str = "experts.gate_up_proj"
    down: str = "experts.down_proj"
    outputs_last: bool = False
    is_interleaved: bool = False  # whether gate and up alternate, rather than gate coming first


_GRANITE = Form("input_linear.weight", "output_linear.weight")
GPT_OSS_FORM = Form(outputs_last=True, is_interleaved=True)

# The models whose dense checkpoints load only with stacked experts, by their model_type's start.
_FORM_OF_MODEL = {
    "gemma4": Form(),
    "gpt_oss": GPT_OSS_FORM,
    "granitemoe": _GRANITE,
    "llama4": Form(outputs_last=True),
    "qwen3_vl_moe": Form(outputs_last=True),
}


class Stacks(NamedTuple):
    """The experts of one block."""

    block: str  # such as "model.layers.0.mlp."
    form: Form
    gate_up: Layer
    down: Layer

    def split(self, stack: Layer, suffix: str = "weight") -> Iterator[Layer]:
        """Yield each expert's matrices of a stack, or each one's biases of a stack of biases."""
        for expert, rows in stack.matrices():
            half = len(rows) // 2
            if not stack.name.startswith(self.gate_up.name):
                parts = {"down_proj": rows}
            elif self.form.is_interleaved:
                parts = {"gate_proj": rows[0::2], "up_proj": rows[1::2]}
            else:
                parts = {"gate_proj": rows[:half], "up_proj": rows[half:]}
            for name, chosen in parts.items():
                yield stack.part(
                    f"{self.block}experts.{expert}.{name}.{suffix}", Band(expert, chosen)
                )


@dataclass(frozen=True, kw_only=True)
class Restacked(Layer):
    """A stack that is put together from each expert's down projection, or its gate and up."""

    members: list[list[Layer]]
    is_interleaved: bool

    @cached_property
    def own_dtype(self) -> str | None:
        dtypes = {member.own_dtype for members in self.members for member in members}
        return dtypes.pop() if len(dtypes) == 1 else None

    def values(self, band: Band, dtype: str, worker: Worker) -> NDArray[Any]:
        members, rows = self.members[band.expert], np.asarray(band.rows)
        if self.is_interleaved:
            within, which = np.divmod(rows, len(members))
        else:
            which, within = np.divmod(rows, members[0].shape[0])
        values = np.empty((len(rows), self.shape[-1]), FLOAT_DTYPES[dtype])
        for index, member in enumerate(members):
            if len(wanted := within[which == index]):
                span = Band(0, range(wanted[0], wanted[-1] + 1))
                values[which == index] = member.values(span, dtype, worker)[wanted - wanted[0]]
        return values


def model_type_of(checkpoint: Checkpoint) -> str:
    """Return the type of the language model, which may be a part of a larger one."""
    text = checkpoint.config.get("text_config")
    inner = text.get("model_type") if isinstance(text, dict) else None
    return str(inner or checkpoint.config.get("model_type"))


def dense_form(checkpoint: Checkpoint) -> Form | None:
    """Return how a dense copy of this checkpoint stacks its experts, or None if it need not."""
    try:
        recorded = json.loads(checkpoint.metadata[FORM_KEY])
        if recorded.pop("version") == FORM_VERSION:
            form = Form(**recorded)
            if form[:2] in (Form()[:2], _GRANITE[:2]):
                return form
    except (KeyError, ValueError, TypeError, AttributeError):
        pass  # Another program wrote the files, so the model's type has to say.
    return form_of_model(model_type_of(checkpoint))


def form_of_model(model_type: str) -> Form | None:
    """Return how a type of model stacks its experts, if its dense files load in no other way."""
    return next((f for name, f in _FORM_OF_MODEL.items() if model_type.startswith(name)), None)


def recorded(form: Form) -> str:
    return json.dumps({"version": FORM_VERSION, **form._asdict()})


def has_outputs_last(checkpoint: Checkpoint, name: str) -> bool:
    """Tell the orientation of a stack whose tensor has an element for each weight.

    Its own shape may fit both. Together with the other stack's it fits only one, and some models
    are published in either.
    """
    for form in (Form(), _GRANITE):
        for own in form[:2]:
            names = [name.removesuffix(own) + suffix for suffix in form[:2]]
            if name.endswith(own) and all(other in checkpoint.tensors for other in names):
                return _are_a_pair(*(_transposed(checkpoint.tensors[n].shape) for n in names))
    return is_dense_transposed(checkpoint)


def is_dense_transposed(checkpoint: Checkpoint) -> bool:
    """Tell whether a model of this type has its stacks' outputs last."""
    known = dense_form(checkpoint)
    return known is not None and known.outputs_last


def find_stacks(checkpoint: Checkpoint, quantized: Mapping[str, Layer]) -> list[Stacks]:
    """Find the blocks of stacked experts. `quantized` has the quantized layers, by their names."""

    def layer_named(name: str) -> Layer | None:
        tensor = checkpoint.tensors.get(name)
        if name in quantized or tensor is None:
            return quantized.get(name)
        if tensor.dtype not in FLOAT_DTYPES or len(tensor.shape) != 3 or not tensor.nbytes:
            return None
        if not has_outputs_last(checkpoint, name):
            return DenseLayer.of(tensor)
        shape = _transposed(tensor.shape)
        return replace(
            DenseLayer.of(tensor), whole_shape=shape, is_transposed=True, outputs_last=True
        )

    known, found = dense_form(checkpoint), []
    for form in [Form(), _GRANITE] if known and known[:2] == _GRANITE[:2] else [Form()]:
        for name in dict.fromkeys([*checkpoint.tensors, *quantized]):
            if not f".{name}".endswith(f".{form.gate_up}"):
                continue
            block = name.removesuffix(form.gate_up)
            gate_up, down = layer_named(name), layer_named(block + form.down)
            if gate_up and down and _are_a_pair(gate_up.shape, down.shape):
                # Without a config, gpt-oss is known by its biases.
                has_biases = not checkpoint.config and f"{name}_bias" in checkpoint.tensors
                is_interleaved = known.is_interleaved if known else has_biases
                own = Form(*form[:2], gate_up.outputs_last, is_interleaved)
                found.append(Stacks(block, own, gate_up, down))
    return found


def biases_of(checkpoint: Checkpoint, stack: Layer) -> Layer | None:
    """Return a stack's biases, if it has any, as matrices of one column."""
    tensor = checkpoint.tensors.get(f"{stack.name}_bias")
    if tensor is None or tensor.shape != stack.shape[:2] or tensor.dtype not in FLOAT_DTYPES:
        return None
    return replace(DenseLayer.of(tensor), whole_shape=(*tensor.shape, 1))


def restacked(
    checkpoint: Checkpoint, quantized: Mapping[str, Layer], form: Form
) -> list[Restacked]:
    """Stack the matrices, and any biases, of every block that has a whole set of experts."""
    blocks: dict[tuple[str, str], dict[tuple[int, str], Layer]] = defaultdict(dict)
    dense = {
        name: replace(DenseLayer.of(tensor), whole_shape=(*tensor.shape, 1)[:2])
        for name, tensor in checkpoint.tensors.items()
        if tensor.dtype in FLOAT_DTYPES and tensor.nbytes and len(tensor.shape) in (1, 2)
    }
    for name, layer in {**dense, **quantized}.items():
        if (match := _EXPERT.fullmatch(name)) and match[3] in _PROJECTIONS:
            blocks[match[1], match[4]][int(match[2]), match[3]] = layer

    stacks = []
    for (block, kind), layers in blocks.items():
        experts = range(len(layers) // len(_PROJECTIONS))
        shapes = {(name == "down_proj", layer.shape) for (_, name), layer in layers.items()}
        if len(shapes) != 2 or layers.keys() != {(n, p) for n in experts for p in _PROJECTIONS}:
            continue
        for suffix, names in ((form.gate_up, _PROJECTIONS[:2]), (form.down, _PROJECTIONS[2:])):
            members = [[layers[expert, name] for name in names] for expert in experts]
            rows, columns = members[0][0].shape
            stack = Restacked(
                name=block + suffix + ("_bias" if kind == "bias" else ""),
                whole_shape=(len(experts), rows * len(names), columns),
                origin=members[0][0].origin,
                outputs_last=form.outputs_last and kind == "weight",
                members=members,
                is_interleaved=form.is_interleaved,
            )
            stacks.append(stack)
    return stacks


def block_of(module: str) -> str | None:
    """Return the module that holds a routed expert, which a server runs as one, or else None."""
    match = re.match(r"((?:.*\.)?experts)\.(\d+\.|gate_up_proj$|down_proj$)", module)
    return match and match[1]


def module_of_stack(name: str) -> str | None:
    """Return the module in which a loader holds a stack of experts, if this names one."""
    for suffix in (*Form()[:2], *_GRANITE[:2]):
        if f".{name}".endswith(f".{suffix}"):
            return name.removesuffix(suffix) + "experts"
    return None


def _are_a_pair(gate_up: tuple[int, ...], down: tuple[int, ...]) -> bool:
    """Tell whether two shapes are [experts, 2I, H] and [experts, H, I]."""
    return len(down) == 3 and gate_up == (down[0], 2 * down[2], down[1])


def _transposed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-2], *shape[:-3:-1])
