"""What a tensor is for, and what loaders call it.

transformers' own model answers where it can be built. Names, shapes and the config answer for the
rest, and for what only a server minds.
"""

import re
from collections.abc import Collection, Iterable

from .._io.tensor_files import FLOAT_DTYPES, StoredTensor
from .loaders.outline import outline_of
from .loaders.servers import NEVER_QUANTIZED
from .loaders.servers import fused_groups as fused_groups
from .patterns import Patterns
from .sources import Checkpoint

# Each is matched against a module's whole name.
_EMBEDDING = re.compile(
    r"(.*\.)?([^.]*embed[^.]*|[^.]*_embs?|emb|wte|wpe|shared|codebook|(rel|relative)_[^.]*bias)"
    r"(\.\d+)?",
    re.IGNORECASE,
)
_NORM = re.compile(r"(.*\.)?([^.]*norm[^.]*|ln(_?\d+|_f)?)", re.IGNORECASE)
_ROUTER = re.compile(r"(.*\.)?(gate|gate\.wg|[^.]*expert_gate|[^.]*router(\.[^.]*)?)")
_HEAD = re.compile(r"(.*\.)?(lm_heads?(\.\d+)?|embed_out|shared_head\.head)|output|head")
_ADAPTER = re.compile(r"(.*\.)?lora_(A|B|up|down)(\.[^.]*)?")
_TOWER = re.compile(
    r"(.*\.)?((vision|audio|image|video|speech)_(tower|model|encoder|backbone|adapter|projection)"
    r"|visual|vision|vpm|apm|[^.]*projector|connector|aligner|resampler|mlp1|embed_(vision|audio))"
    r"(\..*)?"
)
_PREDICTOR = re.compile(r"(.*\.)?(mtp|nextn)(_[^.]*)?(\..*)?")
_LAYER_NUMBER = re.compile(r"(?:.*\.)?layers\.(\d{1,9})\..*")
_UNQUANTIZED = re.compile(rf"(.*\.)?({'|'.join(map(re.escape, NEVER_QUANTIZED))})")
_CONV1D = re.compile(r"(.*\.)?(c_attn|q_attn|c_proj|c_fc)")
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")

# A tied head is not in the file, but loaders must be told that it is not quantized.
_HEAD_OF_MODEL = {
    "albert": "predictions.decoder",
    "bert": "cls.predictions.decoder",
    "biogpt": "output_projection",
    "camembert": "lm_head.decoder",
    "distilbert": "vocab_projector",
    "electra": "generator_lm_head",
    "modernbert": "decoder",
    "roberta": "lm_head.decoder",
    "whisper": "proj_out",
    "xlm-roberta": "lm_head.decoder",
}

# How transformers has moved the parts of models with towers. They stand in if it cannot be asked.
_USUAL_MOVES = (
    (r"^language_model\.model\.", "model.language_model."),
    (r"^language_model\.(?=lm_head)", ""),
    (r"^model\.(?=layers\.)", "model.language_model."),
    (r"^(?!model\.|language_model\.|lm_head)", "model."),
    (r"^(model\.)?vision_tower\.vision_model\.", "model.vision_tower."),
)


def module_of(weight: str) -> str:
    return weight.removesuffix(".weight")


def is_adapter(weight: str) -> bool:
    return _ADAPTER.fullmatch(module_of(weight)) is not None


def is_router(weight: str) -> bool:
    return _ROUTER.fullmatch(module_of(weight)) is not None


def is_conv1d(checkpoint: Checkpoint, module: str) -> bool:
    """Tell whether the config makes a module one of GPT-2's, whose weights are transposed."""
    return checkpoint.config.get("model_type") in _CONV1D_MODELS and bool(_CONV1D.fullmatch(module))


class Roles:
    """Tells the linear layers of one checkpoint from its other tensors."""

    def __init__(self, checkpoint: Checkpoint, patterns: Patterns | None = None) -> None:
        self._tensors = checkpoint.tensors
        self._patterns = patterns or Patterns((), ())
        self.outline = outline = outline_of(checkpoint)
        self._tied, self._towers = set(map(module_of, outline.tied)), set(outline.towers)

        text_config = checkpoint.config.get("text_config")
        config = (text_config if isinstance(text_config, dict) else {}) | checkpoint.config
        model_type = str(config.get("model_type"))
        self.head = next(iter(outline.heads), _HEAD_OF_MODEL.get(model_type, "lm_head"))
        self._may_be_tied = outline.failure and config.get("tie_word_embeddings", True)
        self._vocabulary = config.get("vocab_size")
        self._has_conv1d = model_type in _CONV1D_MODELS or any(
            map(_is_transposed_conv1d, self._tensors.values())
        )
        # DeepSeek and its kin number their prediction layers after the model's own.
        self._layers = config.get("num_nextn_predict_layers") and config.get("num_hidden_layers")
        # A model that is only a vision encoder has no tower.
        modules = [name.rpartition(".")[0] for name, x in self._tensors.items() if len(x.shape) > 1]
        kinds = {bool(_TOWER.fullmatch(module)) for module in modules if not self.is_head(module)}
        self._has_towers = len(kinds) == 2

    def is_head(self, module: str) -> bool:
        return self.head in (module, *self.outline.modules_of(module)) or bool(
            _HEAD.fullmatch(module)
        )

    def reason_to_skip(self, tensor: StoredTensor, quantize_head: bool) -> str | None:
        """Say why a tensor stays as it is, or return None for a linear layer's weight."""
        module = module_of(tensor.name)
        loaded = self.outline.modules_of(module)
        classes = {self.outline.classes.get(name) for name in loaded}
        if tensor.name.rpartition(".")[2] == "bias":
            return "bias"
        if _NORM.fullmatch(module) and classes != {"Linear"}:
            return "norm"
        if len(tensor.shape) != 2 or tensor.nbytes == 0:
            return "not a matrix"
        if module == tensor.name:
            return "not named *.weight, so not a linear layer's"
        if tensor.dtype not in FLOAT_DTYPES:
            return f"dtype {tensor.dtype}"
        if is_adapter(tensor.name):
            return "adapter"
        if is_router(tensor.name):
            return "router"
        if self.is_head(module) and classes <= {"Linear"}:
            if self._tied.intersection(loaded):
                return "output head, tied to the embedding"
            if self._may_be_tied:
                return "output head, tied to the embedding unless the config says otherwise"
            if not quantize_head:
                return "output head (see --quantize-head)"
        elif reason := self._why_not_linear(tensor, classes):
            return reason
        elif self._tied.intersection(loaded):
            return "tied to another layer"
        return self.reason_to_spare(tensor.name)

    def reason_to_spare(self, name: str) -> str | None:
        """Say why a weight that could be quantized is not, unless `--include` asks for it."""
        if self._patterns.asks_for(name):
            return None
        module = module_of(name)
        number = _LAYER_NUMBER.fullmatch(module)
        if self._towers.intersection(self.outline.modules_of(module)) or (
            self._has_towers and _TOWER.fullmatch(module)
        ):
            return "vision or audio tower, or its projector (see --include)"
        if _PREDICTOR.fullmatch(module) or (
            number and isinstance(self._layers, int) and 0 < self._layers <= int(number[1])
        ):
            return "prediction layer (see --include)"
        if _UNQUANTIZED.fullmatch(module):
            return "servers keep it dense (see --include)"
        return None

    def names_of(self, module: str) -> list[str]:
        """List the names under which loaders know a module of the file, its own first."""
        if self.outline.failure is None:
            loaded = self.outline.modules_of(module)
        elif self._has_towers:
            loaded = [re.sub(pattern, new, module) for pattern, new in _USUAL_MOVES]
        else:
            loaded = []
        return list(dict.fromkeys([module, *loaded, *self._in_other_classes(loaded)]))

    def ignored(self, kept: Iterable[str], quantized: Collection[str]) -> list[str]:
        """List every name that a loader could take for a quantized layer's, but must not."""
        taken = {name for module in quantized for name in self.names_of(module)}
        kept = list(kept)
        names = {self.head, *(name for module in kept for name in self.names_of(module))}
        # A block of experts is one module in transformers.
        stacks = self.outline.stacks_of
        taken.update(name for module in quantized for name in stacks(module))
        names.update(name for module in kept for name in stacks(module))
        # The file lacks some linear layers, such as tied ones.
        linear = [name for name, kind in self.outline.classes.items() if kind == "Linear"]
        return sorted(names.union(linear) - taken)

    def _in_other_classes(self, modules: list[str]) -> Iterable[str]:
        """Yield linear layers' names in the model without its head or towers, or with a head."""
        prefix = self.outline.base_prefix
        for module in modules:
            if self.outline.classes.get(module) == "Linear" and not self.is_head(module):
                is_bare = self.outline.loader == "AutoModel"
                yield f"{prefix}.{module}" if is_bare else module.removeprefix(f"{prefix}.")
                yield module.replace("model.language_model.", "model.", 1)

    def _why_not_linear(self, tensor: StoredTensor, classes: set[str | None]) -> str | None:
        module = module_of(tensor.name)
        if classes == {"Linear"}:
            return None
        if "Embedding" in classes:
            return "embedding"
        if "Conv1D" in classes or (self._has_conv1d and _CONV1D.fullmatch(module)):
            return "Conv1D weight, stored transposed"
        if classes:
            return f"{min(map(str, classes - {'Linear'}))} in transformers, not a linear layer"
        if _EMBEDDING.fullmatch(module) or self._spans_vocabulary(module, tensor):
            return "embedding"
        bias = self._tensors.get(f"{module}.bias")
        if bias is not None and bias.shape == tensor.shape[1:] != tensor.shape[:1]:
            return "stored transposed"
        return None

    def _spans_vocabulary(self, module: str, tensor: StoredTensor) -> bool:
        # A numbered layer's width may equal the vocabulary by chance.
        return tensor.shape[0] == self._vocabulary and not re.search(r"\.\d+\.", module)


def _is_transposed_conv1d(tensor: StoredTensor) -> bool:
    """Tell GPT-2's transposed Conv1D weights from the linear layers that share their names.

    c_attn and c_fc widen their input, so only a transposed weight has fewer rows than columns.
    """
    widens = tensor.name.endswith(("c_attn.weight", "c_fc.weight"))
    return widens and len(tensor.shape) == 2 and tensor.shape[0] < tensor.shape[1]
