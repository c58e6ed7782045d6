"""What a tensor is for, from its name, its shape and the config. No model code is run."""

import re
from collections import defaultdict
from collections.abc import Iterable

from .._io.tensor_files import FLOAT_DTYPES, StoredTensor
from .sources import Checkpoint

# Each is matched against a module's whole name.
_EMBEDDING = re.compile(
    r"(.*\.)?([^.]*embed[^.]*|[^.]*_embs?|emb|wte|wpe|shared|codebook|(rel|relative)_[^.]*bias)"
    r"(\.\d+)?",
    re.IGNORECASE,
)
_NORM = re.compile(r"(.*\.)?([^.]*norm[^.]*|ln(_?\d+|_f)?)", re.IGNORECASE)
_ROUTER = re.compile(r"(.*\.)?(gate|gate\.wg|[^.]*expert_gate|[^.]*router(\.[^.]*)?)")
_HEAD = re.compile(r"(.*\.)?(lm_head|embed_out)|output")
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

# Siblings that servers join into one matrix, which has room for only one tensor scale.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("wq", "wk", "wv"),
    ("query", "key", "value"),
    ("to_q", "to_k", "to_v"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
)
_FUSED_WITH = {name: names for names in _FUSED for name in names}


def module_of(weight: str) -> str:
    return weight.removesuffix(".weight")


def fused_groups(modules: Iterable[str]) -> list[list[str]]:
    """Return the sets of sibling modules that a server joins into one matrix."""
    groups = defaultdict(list)
    for module in sorted(modules):
        parent, _, name = module.rpartition(".")
        if name in _FUSED_WITH:
            groups[parent, _FUSED_WITH[name]].append(module)
    return [group for group in groups.values() if len(group) > 1]


class Roles:
    """Tells the linear layers of one checkpoint from its other tensors."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._tensors = checkpoint.tensors
        text_config = checkpoint.config.get("text_config")
        config = (text_config if isinstance(text_config, dict) else {}) | checkpoint.config
        model_type = str(config.get("model_type"))
        self.head = _HEAD_OF_MODEL.get(model_type, "lm_head")
        self._is_tied = config.get("tie_word_embeddings", True)
        self._vocabulary = config.get("vocab_size")
        self._has_conv1d = model_type in _CONV1D_MODELS or any(
            map(_is_transposed_conv1d, self._tensors.values())
        )

    def is_head(self, module: str) -> bool:
        return module == self.head or _HEAD.fullmatch(module) is not None

    def reason_to_skip(self, tensor: StoredTensor, quantize_head: bool) -> str | None:
        """Say why a tensor stays as it is, or return None for a linear layer's weight."""
        module = module_of(tensor.name)
        if tensor.name.rpartition(".")[2] == "bias":
            return "bias"
        if _NORM.fullmatch(module):
            return "norm"
        if len(tensor.shape) != 2 or tensor.nbytes == 0:
            return "not a matrix"
        if module == tensor.name:
            return "not named *.weight, so not a linear layer's"
        if tensor.dtype not in FLOAT_DTYPES:
            return f"dtype {tensor.dtype}"
        if self.is_head(module):
            if self._is_tied:
                return "output head, tied to the embedding unless the config says otherwise"
            return None if quantize_head else "output head (see --quantize-head)"
        if _EMBEDDING.fullmatch(module) or self._spans_vocabulary(module, tensor):
            return "embedding"
        if _ROUTER.fullmatch(module):
            return "router"
        if self._has_conv1d and _CONV1D.fullmatch(module):
            return "Conv1D weight, stored transposed"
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
