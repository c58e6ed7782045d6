"""A checkpoint as a dense model of transformers, and where each of its layers is in that model.

Quantized layers are decoded by our own readers, so every dialect runs, with `dequantize`'s values.
Only transformers' own classes are built, never code that comes with a checkpoint.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
import transformers

from blockquant_spec.records.devices import as_tensor

from .._arrays.numpy import NumpyBackend
from .._io.texts import DEFAULT_CONTEXT, Progress, Text
from ..checkpoints import plans, steps
from ..checkpoints.configs import config_files
from ..checkpoints.experts import Restacked
from ..checkpoints.file_names import CONFIG_FILE
from ..checkpoints.layers import Layer, Worker
from ..checkpoints.loaders import meta_model
from ..checkpoints.loaders.outline import Outline
from ..checkpoints.sources import Checkpoint
from ..errors import CheckpointError
from .products import Place

_DTYPES = ("F64", "F32", "BF16", "F16", "I64", "I32", "I16", "I8", "U8", "BOOL")
_PREDICTS_NEXT_TOKEN = ("AutoModelForCausalLM", "AutoModelForImageTextToText")
_EXPERT_NUMBER = re.compile(r"experts\.(\d+)\.")


class Model:
    """Making one reads only headers and scales, and `load` reads the weights.

    Attributes:
        layers: The checkpoint's quantized layers.
        module: The model of transformers, once it is loaded.
    """

    def __init__(self, checkpoint: Checkpoint, device: str, dtype: str | None) -> None:
        self.checkpoint, self.device = checkpoint, device
        self.dtype = dtype or ("float32" if device == "cpu" else "bfloat16")
        self.module: Any = None
        if not isinstance(checkpoint.config.get("model_type"), str):
            raise self._error(f"it has no {CONFIG_FILE} with a model_type")
        self.layers = plans.sound_layers(checkpoint)
        self._decoded: dict[str, Layer] = {}
        self._copied = list(checkpoint.tensors.values())
        if self.layers:
            self._decoded, self._copied = plans.dense_view(checkpoint, self.layers)
        # The dense tensor that each tensor of codes, or each expert's matrix, goes into.
        self._dense_names = {
            part.origin.name: name
            for name, layer in self._decoded.items()
            for part in (chain(*layer.members) if isinstance(layer, Restacked) else [layer])
        }

        config = config_files(checkpoint, None)[CONFIG_FILE]
        names = [*self._decoded, *(tensor.name for tensor in self._copied)]
        self._outline = Outline(
            **meta_model.describe(json.dumps({"config": config, "names": names}))
        )
        if self._outline.failure:
            raise self._error(self._outline.failure)
        settings = meta_model.settings_of(config)
        with torch.device("meta"):
            self._skeleton = meta_model.classes_of(settings)[0](settings)
        if self._skeleton.main_input_name != "input_ids":
            raise self._error(f"it takes {self._skeleton.main_input_name}, and not text")

    @property
    def predicts_next_token(self) -> bool:
        config = self._skeleton.config
        return self._outline.loader in _PREDICTS_NEXT_TOKEN and not config.is_encoder_decoder

    @property
    def vocabulary(self) -> int:
        return len(self._skeleton.get_input_embeddings().weight)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(x.shape) for name, x in self._skeleton.named_parameters()}

    def context_for(self, text: Text) -> int:
        """Return the length of a window, which the model's positions limit."""
        config = self._skeleton.config.get_text_config()
        positions = max(getattr(config, "max_position_embeddings", None) or 0, 0)
        if text.context and 0 < positions < text.context:
            raise ValueError(
                f"context is {text.context}, but {self.checkpoint.path} has {positions} positions"
            )
        return text.context or min(positions or DEFAULT_CONTEXT, DEFAULT_CONTEXT)

    def windows(self, text: Text, progress: Progress) -> Iterator[list[int]]:
        """Cut a text into windows with the checkpoint's tokenizer."""
        folder = self.checkpoint.folder
        with self._explaining("transformers could not load its tokenizer"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        # Without any of its files, transformers makes a tokenizer that knows no word.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise self._error("it has no tokenizer")
        return text.windows(tokenizer, self.context_for(text), progress)

    def load(self, threads: int | None) -> None:
        worker = Worker(NumpyBackend(), threads)
        dtype = plans.dtype_of(self.checkpoint, self.dtype)
        work = [steps.dense(layer, dtype) for layer in self._decoded.values()]
        tensors = dict(
            _tensor_of(step, worker) for step in [*work, *map(steps.copied, self._copied)]
        )
        self.checkpoint.check_is_unchanged()
        with self._explaining("transformers could not load it"):
            module, problems = type(self._skeleton).from_pretrained(
                None,
                config=self._skeleton.config,
                state_dict=tensors,
                dtype=getattr(torch, self.dtype),
                experts_implementation="eager",  # It makes one product for each expert.
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
            self.module = module.to(self.device).eval()
        # transformers fills these with random numbers.
        for name in sorted(problems["missing_keys"]):
            raise self._error(f"it lacks {name}")
        for name, found, wanted in sorted(problems["mismatched_keys"]):
            raise self._error(f"{name} has shape {list(found)}, but its config says {list(wanted)}")

    def run(self, window: list[int]) -> Any:
        """Return the model's output for one window."""
        if max(window) >= self.vocabulary:
            raise self._error(f"it has {self.vocabulary} tokens, but was given token {max(window)}")
        inputs = {"input_ids": torch.tensor([window], device=self.device)}
        if self.module.config.is_encoder_decoder:
            inputs["decoder_input_ids"] = inputs["input_ids"]
        with self._explaining("transformers failed on the text"):
            return self.module(**inputs, use_cache=False)

    def places_of(self, layer: Layer, expert: int) -> list[Place]:
        """Find one matrix of a layer of the checkpoint. A model may split it, or not load it."""
        origin = layer.origin.name
        if len(layer.whole_shape) == 2 and (number := _EXPERT_NUMBER.search(origin)):
            expert = int(number[1])
        names = self._outline.parameters.get(self._dense_names.get(origin, origin), ())
        return [Place(name, expert if self._is_stack(name) else 0) for name in names]

    def _is_stack(self, parameter: str) -> bool:
        return self._skeleton.get_parameter(parameter).ndim == 3

    @contextmanager
    def _explaining(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A model's code may raise anything.
            cause = next(iter(str(error).strip().splitlines()), "")
            raise self._error(f"{what} ({type(error).__name__}: {cause})") from error

    def _error(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.checkpoint.path} cannot be run: {cause}")


def _tensor_of(step: steps.Step, worker: Worker) -> tuple[str, torch.Tensor]:
    (entry,) = step.entries
    if entry.dtype not in _DTYPES:
        raise step.source.error(f"is {entry.dtype}, which a dense model does not hold")
    return entry.name, as_tensor(torch, entry.name, step.array(worker))
