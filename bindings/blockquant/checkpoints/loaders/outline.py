"""What transformers makes of a checkpoint's tensors, as far as that can be found out."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from importlib.util import find_spec
from typing import Any

from ..sources import Checkpoint
from . import meta_model

_TIMEOUT_SECONDS = 300
_EXPERT = re.compile(r"experts\.\d+\.")
_STACK = re.compile(r"(.*\.)(experts\.down_proj|output_linear)")

# transformers loads these models' tensors as they are named, so asking it would only cost time.
PLAIN_MODELS = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
_PLAIN_LINEAR = re.compile(
    r"lm_head|model\.layers\.\d+\.(self_attn\.[qkvo]|mlp\.(gate|up|down))_proj"
)
_PLAIN_EMBEDDING = "model.embed_tokens"
_PLAIN_OTHER = re.compile(r"model\.(layers\.\d+\.(\w+norm|self_attn(\.[qk]_norm)?)|norm)")


@dataclass(frozen=True)
class Outline:
    """A model as transformers builds it. Names are the model's, except where they are the file's.

    Attributes:
        failure: Why transformers could not be asked. The other fields are then empty.
        loader: The class whose `from_pretrained` loads the model.
        base_prefix: What the names gain when the model has a head.
        parameters: For each name in the file that is loaded, the parameters that it fills.
        operations: For a name in the file, how loading rearranges the tensor, if it does.
        decoded_first: The rearranged names that a quantizer's decoder is given beforehand.
        classes: For each module with a matrix, "Linear", "Embedding" or its own class.
        stacks: For each parameter that stacks experts, whether gate and up are interleaved, or
            None if the model does not say.
        tied: The parameters that are one tensor with another.
        heads: The output heads.
        towers: The linear layers outside the language model of a model that has other parts.
        read_by_initializer: The linear layers whose `weight` is read while the model is loaded.
        generates_in_parts: Whether `generate` calls an encoder before the model itself.
    """

    failure: str | None = None
    loader: str = "AutoModel"
    base_prefix: str = ""
    parameters: dict[str, list[str]] = field(default_factory=dict)
    operations: dict[str, list[str]] = field(default_factory=dict)
    decoded_first: Collection[str] = frozenset()
    classes: dict[str, str] = field(default_factory=dict)
    stacks: dict[str, bool | None] = field(default_factory=dict)
    tied: list[str] = field(default_factory=list)
    heads: list[str] = field(default_factory=list)
    towers: list[str] = field(default_factory=list)
    read_by_initializer: list[str] = field(default_factory=list)
    generates_in_parts: bool = False

    def modules_of(self, module: str) -> list[str]:
        """Return the modules that hold the weight of a module of the file."""
        parameters = self.parameters.get(f"{module}.weight", ())
        return [name.removesuffix(".weight") for name in parameters if name.endswith(".weight")]

    def stacks_of(self, module: str) -> list[str]:
        """Return the modules in whose stacks the weight of a module of the file ends up."""
        parameters = self.parameters.get(f"{module}.weight") or self.parameters.get(module) or []
        return [name.rpartition(".")[0] for name in parameters if name in self.stacks]

    def is_interleaved(self, stack: str) -> bool | None:
        """Tell whether gate and up alternate in a stack of the file, if that is known."""
        if not all(name.startswith("Transpose") for name in self.operations.get(stack, ())):
            return None
        return self.stacks.get(next(iter(self.parameters.get(stack, ())), ""))

    @cached_property
    def needs_stacks(self) -> bool:
        """Whether the model has stacks of experts, which it cannot fill from single matrices."""
        return bool(self.stacks) and not any(map(_EXPERT.search, self.parameters))

    def is_linear(self, module: str) -> bool:
        return {self.classes.get(name) for name in self.modules_of(module)} == {"Linear"}


def outline_of(checkpoint: Checkpoint) -> Outline:
    config = without_quantization(checkpoint.config)
    if not isinstance(config.get("model_type"), str):
        return Outline("there is no config.json with a model_type")
    if plain := _plain_outline(checkpoint):
        return plain
    if not (find_spec("torch") and find_spec("transformers")):
        return Outline("torch and transformers are not both installed")
    layers = config.get("num_hidden_layers")
    if isinstance(layers, int) and layers > max(len(checkpoint.tensors), 1000):
        return Outline(f"its config claims {layers} layers")
    names = sorted(set(_names_to_follow(checkpoint)))
    return _asked(json.dumps({"config": config, "names": names}))


def without_quantization(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: without_quantization(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key != "quantization_config"
    }


def _names_to_follow(checkpoint: Checkpoint) -> Iterator[str]:
    """Yield each matrix's name, and the names that it had or may get as a dense weight."""
    for name, tensor in checkpoint.tensors.items():
        if len(tensor.shape) >= 2:
            yield from (name, f"{name.rpartition('.')[0]}.weight", name.removesuffix("_blocks"))
        if len(tensor.shape) >= 3 and (stack := _STACK.match(name)):
            yield f"{stack[1]}experts.0.down_proj.weight"


def _plain_outline(checkpoint: Checkpoint) -> Outline | None:
    config = checkpoint.config
    architecture = PLAIN_MODELS.get(config["model_type"])
    if architecture is None or config.get("architectures") != [architecture]:
        return None
    classes = {"lm_head": "Linear"}
    for module in {name.rpartition(".")[0] for name in checkpoint.tensors}:
        if _PLAIN_LINEAR.fullmatch(module):
            classes[module] = "Linear"
        elif module == _PLAIN_EMBEDDING:
            classes[module] = "Embedding"
        elif not _PLAIN_OTHER.fullmatch(module):
            return None
    tied = ["lm_head.weight", f"{_PLAIN_EMBEDDING}.weight"]
    return Outline(
        loader="AutoModelForCausalLM",
        base_prefix="model",
        parameters={f"{module}.weight": [f"{module}.weight"] for module in classes},
        classes=classes,
        tied=tied if config.get("tie_word_embeddings") else [],
        heads=["lm_head"],
    )


@lru_cache(maxsize=1)
def _asked(request: str) -> Outline:
    """Ask transformers. Unless it is imported already, another process does, and takes the
    hundreds of megabytes that torch needs with it when it ends."""
    if "transformers" in sys.modules:
        return _outline(meta_model.describe(request))
    try:
        answer = subprocess.run(
            [sys.executable, meta_model.__file__],
            input=request.encode(),
            capture_output=True,
            env=os.environ | {"HF_HUB_OFFLINE": "1"},
            timeout=_TIMEOUT_SECONDS,
            check=True,
        )
    except subprocess.TimeoutExpired:
        return Outline(f"transformers did not build the model in {_TIMEOUT_SECONDS} s")
    except subprocess.CalledProcessError as error:
        return Outline(f"the process that ran transformers ended with status {error.returncode}")
    return _outline(json.loads(answer.stdout))


def _outline(answer: dict[str, Any]) -> Outline:
    answer["decoded_first"] = frozenset(answer.get("decoded_first", ()))
    return Outline(**answer)
