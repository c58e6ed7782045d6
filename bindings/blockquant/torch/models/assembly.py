"""Has transformers build a checkpoint's model and load its dense tensors, and packs the rest."""

import re
from collections.abc import Collection, Iterable
from typing import Any

import torch
import transformers
from torch import Tensor

from ..._arrays.numpy import NumpyBackend
from ..._io.tensor_files import FLOAT_DTYPES
from ...checkpoints import plans, steps
from ...checkpoints.file_names import CONFIG_FILE
from ...checkpoints.layers import Layer, Worker
from ...checkpoints.loaders import meta_model
from ...checkpoints.loaders.outline import without_quantization
from ...checkpoints.sources import Checkpoint
from ...errors import CheckpointError
from ..layers import experts, linear
from ..records import tensor_of
from . import quantizer
from .packing import Part, Rows, packed_experts, packed_matrix
from .placement import Matrix, destinations

_GENERATION_FILE = "generation_config.json"
_TRAINING_STATE = "products.random_state"
_EXPERT = re.compile(r"(.*\bexperts)\.(\d{1,9})\.")
_NAMED = 4  # how many tensors a message names


class Assembly:
    """The making of one model.

    Args:
        source: The checkpoint.
        dtype: The name of the model's float type, or None for the config's.

    Attributes:
        notes: What the user should be warned of.
    """

    def __init__(self, source: Checkpoint, dtype: str | None) -> None:
        self.source = source
        self._settings, self._model_class = self._architecture()
        self._layers, dense = plans.dense_view(source, plans.sound_layers(source))
        self.notes = list(source.notes)
        self._check_numbering([*self._layers, *(tensor.name for tensor in dense)])
        self._spelling = plans.dtype_of(source, dtype)
        self._dtype = getattr(torch, FLOAT_DTYPES[self._spelling].name)
        self._state = {
            tensor.name: tensor_of(tensor.read())
            for tensor in dense
            if not tensor.name.endswith(_TRAINING_STATE)
        }
        self._placed: dict[str, list[Matrix]] = {}
        self._unused: list[str] = []

    def model(self, device: torch.device, attention: str | None) -> Any:
        """Build the model on a device."""
        options = {} if attention is None else {"attn_implementation": attention}
        with meta_model.quiet():
            try:
                model, report = self._model_class.from_pretrained(
                    None,
                    config=self._settings,
                    state_dict=self._state,
                    dtype=self._dtype,
                    quantization_config=quantizer.Config(lambda model: self._prepare(model)),
                    generation_config=self._generation_config(),
                    ignore_mismatched_sizes=True,
                    output_loading_info=True,
                    **options,
                )
            except CheckpointError:
                raise
            except Exception as error:  # A model's constructor or converters may raise anything.
                raise self._error(
                    f"could not be loaded by transformers: {_cause(error)}"
                ) from error
        self._state.clear()
        self._check(report)
        for name, matrices in self._placed.items():
            self._pack(model, name, matrices, device)
        if not self._placed:
            model.hf_quantizer.remove_quantization_config(model)
            self.notes.append(f"no layer of {self.source.path} is packed; see quantize_model")
        self.source.check_is_unchanged()
        model.name_or_path = model.config.name_or_path = str(self.source.folder)
        return model.to(device).eval()

    def _error(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.source.path} {cause}")

    def _check_numbering(self, names: Iterable[str]) -> None:
        """Refuse a gap among a block's experts, which transformers would close up."""
        blocks: dict[str, set[int]] = {}
        for match in filter(None, map(_EXPERT.match, names)):
            blocks.setdefault(match[1], set()).add(int(match[2]))
        for block, numbers in blocks.items():
            if absent := set(range(len(numbers))) - numbers:
                raise self._error(f"lacks weights that its model needs: {block}.{min(absent)}")

    def _architecture(self) -> tuple[Any, Any]:
        model_type = self.source.config.get("model_type")
        if not isinstance(model_type, str):
            raise self._error(f"has no {CONFIG_FILE} with a model_type, so its model is unknown")
        if model_type not in transformers.CONFIG_MAPPING:
            raise self._error(
                f"is a model of type {model_type!r}, which transformers "
                f"{transformers.__version__} does not have"
            )
        try:
            with meta_model.quiet():
                settings = meta_model.settings_of(without_quantization(self.source.config))
                return settings, meta_model.classes_of(settings)[0]
        except Exception as error:
            raise self._error(f"has a config that transformers refuses: {_cause(error)}") from error

    def _generation_config(self) -> Any:
        if not (self.source.folder / _GENERATION_FILE).is_file():
            return None
        return transformers.GenerationConfig.from_pretrained(self.source.folder)

    def _prepare(self, model: Any) -> None:
        """Take from the model the parameters that will be packed, and decode the other layers."""
        decoded = []
        for layers, parameters in list(destinations(model, self._layers, list(self._state))):
            if parameters is None:
                self._state |= {layer.name: self._decoded(layer) for layer in layers}
                decoded += [layer.name for layer in layers if layer.own_dtype is None]
            elif not parameters:
                self._unused += [layer.name for layer in layers]
            self._placed |= parameters or {}
        for name in self._placed:
            module, attribute = _owner(model, name)
            # A model's initializer may still look at the weight, but leaves one with this mark.
            absent = module._parameters.pop(attribute).detach()
            absent._is_hf_initialized = True
            setattr(module, attribute, absent)
        if decoded:
            self.notes.append(
                "these layers were decoded, since the model writes to them, or does not use them "
                f"as wholly quantized linear layers or experts of their shape: {', '.join(decoded)}"
            )

    def _decoded(self, layer: Layer) -> Tensor:
        """Return a layer as a dense checkpoint would hold it."""
        return tensor_of(steps.dense(layer, self._spelling).array(Worker(NumpyBackend(), None)))

    def _check(self, report: dict[str, Any]) -> None:
        for name, found, wanted in sorted(report["mismatched_keys"]):
            raise self._error(f"has {name} in shape {list(found)}; its model needs {list(wanted)}")
        if missing := report["missing_keys"]:
            raise self._error(f"lacks weights that its model needs: {_some(missing)}")
        if unused := [*self._unused, *report["unexpected_keys"]]:
            self.notes.append(f"the model has no place for these tensors: {_some(unused)}")

    def _pack(self, model: Any, name: str, matrices: list[Matrix], device: torch.device) -> None:
        module, attribute = _owner(model, name)
        inputs = matrices[0].parts[0].shape[-1]
        rows = [
            Rows([Part(part.read(), part.input_order()) for part in parts], order)
            for parts, order in matrices
        ]
        if attribute != "weight":
            experts.make_packed(module, attribute, packed_experts(rows, inputs, device))
            return
        # T5 and its kin cast a layer's input to its weight's type, where float16 would overflow.
        kept = model._get_dtype_plan(self._dtype).items()
        dtypes: Iterable[Any] = (
            own for key, own in kept if re.search(key.replace("*", ".*"), name)
        )
        dtype = next(iter(dtypes), self._dtype)
        linear.make_packed(module, packed_matrix(rows[0], inputs, device), dtype)


def _owner(model: Any, name: str) -> tuple[Any, str]:
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__


def _some(names: Collection[str]) -> str:
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return ", ".join(sorted(names)[:_NAMED]) + more
