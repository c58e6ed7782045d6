"""What servers expect of a quantized model, from reading their source."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from ..dialects import Scheme

# Layers under one parent that are joined into one matrix, which has room for one tensor scale.
# Any two of a row's first names that are present are joined, and its other names join only those.
_FUSED: tuple[tuple[str, str], ...] = (
    ("q_proj k_proj v_proj", ""),
    ("wq wk wv", ""),
    ("query key value", ""),
    ("to_q to_k to_v", ""),
    ("add_q_proj add_k_proj add_v_proj", ""),
    ("key_proj value_proj", "query_proj"),
    ("gate_proj up_proj", ""),
    ("w1 w3", ""),
    ("fc1 fc3", ""),
    ("in_proj_qkv in_proj_z", ""),
    ("in_proj_b in_proj_a", ""),
    ("b_proj f_a_proj forget_gate.f_a_proj", "q_proj k_proj v_proj g_proj"),
    ("q_a_proj kv_a_proj_with_mqa", "g_proj"),
    ("q_a_proj kv_proj", ""),
    ("wq_a wkv_a_with_mqa", ""),
    ("wq_a wkv", ""),
    ("kv_proj gate_proj", ""),
    ("wkv wgate", ""),
    ("wk weights_proj", ""),
)
_ROWS = [(set(joined.split()), set(joining.split())) for joined, joining in _FUSED]
_NAMES = {name for joined, joining in _ROWS for name in joined | joining}

# Linear layers that a server builds without regard to the model's quantization.
NEVER_QUANTIZED = ("merging_layer", "eh_proj", "weights_proj", "indexer.wk")


def refusals(scheme: Scheme) -> Iterator[str]:
    """Say which servers refuse a scheme, as vLLM 0.35, SGLang 1.0.1 and TensorRT-LLM do."""
    if scheme.dialect.name != "compressed-tensors":
        return
    kinds = {(each.format, name in scheme.static_inputs) for name, each in scheme.layouts.items()}
    for name, is_static in sorted(kinds):
        can_be_dynamic = name.startswith(("mx", "fp8"))
        has_inputs = is_static or (can_be_dynamic and scheme.dynamic_inputs)
        if not has_inputs and name != "mxfp4":
            option = "dynamic" if can_be_dynamic else "static" if name == "nvfp4" else None
            unless = f" without `--activations {option}`" if option else ""
            yield f"TensorRT-LLM refuses {name}{unless}"
        if name == "mxfp8" and not has_inputs:
            yield f"SGLang refuses {name} without `--activations dynamic`"
        if name.startswith("mxfp6"):
            yield f"SGLang refuses {name}"
            if has_inputs:
                yield f"vLLM refuses {name} with activations of that format"


def fused_groups(modules: Iterable[str]) -> list[list[str]]:
    """Return the sets of sibling modules that a server joins. Sets that overlap become one."""
    siblings: dict[str, dict[str, str]] = defaultdict(dict)
    for module in sorted(modules):
        parts = module.split(".")
        for depth in (1, 2):
            if (name := ".".join(parts[-depth:])) in _NAMES:
                siblings[".".join(parts[:-depth])][name] = module

    result = []
    for present in siblings.values():
        groups: list[set[str]] = []
        for joined, joining in _ROWS:
            if len(joined & present.keys()) > 1:
                group = (joined | joining) & present.keys()
                group = group.union(*(other for other in groups if other & group))
                groups = [other for other in groups if not other & group] + [group]
        result += [sorted(present[name] for name in group) for group in groups]
    return result
