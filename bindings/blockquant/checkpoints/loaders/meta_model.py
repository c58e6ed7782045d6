"""Builds a checkpoint's model in transformers on the meta device, and describes it.

This file also runs as a program, from JSON to JSON, so it imports nothing of blockquant. Only
transformers' own classes are built, never code that comes with a checkpoint.
"""

import json
import os
import sys
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

# The Auto classes that a user would reach for, most usual first.
_TASKS = ("ImageTextToText", "CausalLM", "SpeechSeq2Seq", "Seq2SeqLM", "MaskedLM")


def describe(request: str) -> dict[str, Any]:
    """Answer a request of `config` and `names` with the fields of `Outline`, or with `failure`."""
    try:
        with quiet():
            return _description(**json.loads(request))
    except Exception as error:  # A model's constructor may raise anything.
        cause = next(iter(str(error).strip().splitlines()), "")
        return {"failure": f"transformers could not build it ({type(error).__name__}: {cause})"}


@contextmanager
def quiet() -> Iterator[None]:
    from transformers import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.set_verbosity(verbosity)


def _description(config: dict[str, Any], names: list[str]) -> dict[str, Any]:
    import torch
    import transformers

    model_type = config["model_type"]
    if model_type not in transformers.CONFIG_MAPPING:
        return {"failure": f"transformers {transformers.__version__} has no model {model_type!r}"}
    settings = settings_of(config)
    model_class, loader = classes_of(settings)
    with torch.device("meta"):
        model = model_class(settings)
        read_by_initializer = _read_by_initializer(model)
    modules = dict(model.named_modules(remove_duplicate=False))
    tied = model.all_tied_weights_keys
    head = model.get_output_embeddings()
    return {
        "loader": loader,
        "base_prefix": model.base_model_prefix,
        **_destinations(model, names),
        "classes": {
            name: _class_name(module)
            for name, module in modules.items()
            if getattr(getattr(module, "weight", None), "ndim", 0) == 2
        },
        "stacks": {
            name: _is_interleaved(modules[name.rpartition(".")[0]])
            for name, weight in model.named_parameters()
            if weight.ndim == 3 and hasattr(modules[name.rpartition(".")[0]], "num_experts")
        },
        "tied": sorted({*tied, *tied.values()}),
        "heads": [name for name, module in modules.items() if module is head],
        "towers": towers_of(model),
        "read_by_initializer": read_by_initializer,
        "generates_in_parts": bool(settings.is_encoder_decoder and model.can_generate()),
    }


def settings_of(config: dict[str, Any]) -> Any:
    """Return transformers' object for the contents of a config.json."""
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def classes_of(settings: Any) -> tuple[Any, str]:
    """Return the model's class, and the name of the class to load it with."""
    import transformers
    from transformers.models.auto import modeling_auto

    named = getattr(transformers, str(next(iter(settings.architectures or ()), "")), None)
    is_model = isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)
    autos = [f"AutoModelFor{task}" for task in _TASKS] + ["AutoModel"]
    for auto in autos:
        found = getattr(modeling_auto, auto)._model_mapping.get(type(settings), None)
        if isinstance(found, type) and (found is named or not is_model):
            return found, auto
    if not is_model:
        raise LookupError("the config names no architecture that it has")
    return named, settings.architectures[0]


def routes_of(model: Any, names: Iterable[str]) -> Iterator[tuple[str, str | None, Any, Any]]:
    """Follow tensors' names as transformers does when it loads a model.

    For each name, yield it, the first parameter that it fills or None if it fills none, and the
    converter and source pattern that take it there, which are None if it is only renamed.
    """
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    mapping = get_model_conversion_mapping(model)
    renamings = [each for each in mapping if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in mapping if isinstance(each, loading.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    state, prefix = model.state_dict(), model.base_model_prefix
    for name in names:
        target, pattern = loading.rename_source_key(name, renamings, converters, prefix, state)
        if target not in state:
            target, pattern = name if name in state else None, None
        yield name, target, by_pattern.get(pattern), pattern


def _destinations(model: Any, names: list[str]) -> dict[str, Any]:
    """Follow each tensor of the file to the parameters that it is loaded into."""
    parameters, operations, decoded_first = {}, {}, []
    for name, target, converter, pattern in routes_of(model, names):
        if target is None:
            continue
        parameters[name] = [target]
        if converter is not None:
            parts = converter.target_patterns
            parameters[name] = [target.replace(parts[0], part) for part in parts]
            operations[name] = list(map(_operation_name, converter.operations))
            if pattern.rstrip("$").endswith(".weight"):
                decoded_first.append(name)
    return {"parameters": parameters, "operations": operations, "decoded_first": decoded_first}


def _operation_name(operation: Any) -> str:
    """Name an operation, and its axis unless that is the first."""
    return f"{type(operation).__name__}{getattr(operation, 'dim', 0) or ''}"


def _class_name(module: Any) -> str:
    import torch

    for base in (torch.nn.Linear, torch.nn.Embedding):
        if isinstance(module, base):
            return base.__name__
    return type(module).__name__


def _is_interleaved(experts: Any) -> bool | None:
    return not experts.is_concatenated if hasattr(experts, "is_concatenated") else None


def towers_of(model: Any) -> list[str]:
    """List the linear layers outside the language model, if the model has other parts too."""
    import torch

    if not model.can_generate() or model.config.get_text_config() is model.config:
        return []
    text_config = type(model.config.get_text_config())
    inside = {
        module
        for part in model.modules()
        if type(getattr(part, "config", None)) is text_config
        for module in part.modules()
    }
    if not inside or model.config.is_encoder_decoder:
        return []
    inside.add(model.get_output_embeddings())
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and module not in inside
    ]


def _read_by_initializer(model: Any) -> list[str]:
    """List the linear layers without whose `weight` the initializer, which loading runs, fails.

    A packed layer has no such attribute, so each is taken away, and put back when it is missed.
    """
    import torch
    import transformers

    names = {module: name for name, module in model.named_modules()}
    hidden = {m: m._parameters.pop("weight") for m in names if isinstance(m, torch.nn.Linear)}
    needed = []

    def initialize(module: Any, owner: Any) -> None:
        owner = module if isinstance(module, transformers.PreTrainedModel) else owner
        for child in module.children():
            initialize(child, owner)
        while True:
            try:
                return owner._init_weights(module)
            except AttributeError as error:
                layer: Any = error.obj
                if layer not in hidden:
                    raise
                layer._parameters["weight"] = hidden.pop(layer)
                needed.append(names[layer])

    with torch.no_grad():
        initialize(model, model)
    for layer, weight in hidden.items():
        layer._parameters["weight"] = weight
    return needed


if __name__ == "__main__":
    # Whatever a library prints must not mix with the answer.
    with os.fdopen(os.dup(1), "w") as answer:
        os.dup2(2, 1)
        json.dump(describe(sys.stdin.read()), answer)
    os._exit(0)  # Unloading torch takes a second.
