"""Tells a model's weights, their other copies and its remaining files apart, by their names.

It works on a listing, so that a folder and a hub repository are sorted alike.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import PurePosixPath

CONFIG_FILE = "config.json"

PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_EXPORT_SUFFIXES = (".h5", ".msgpack", ".ot", ".onnx", ".onnx_data", ".gguf", ".tflite", ".mlmodel")
WEIGHT_SUFFIXES = (".safetensors", *PICKLE_SUFFIXES, *_EXPORT_SUFFIXES)

# The stems that loaders look for. Where a folder has several, the first is the model.
LOADER_STEMS = ("model", "diffusion_pytorch_model", "consolidated")
ADAPTER_STEM = "adapter_model"

NUMBERED_SHARD = re.compile(r"(.*-)(\d+)(-of-(\d{1,6})\.safetensors)")
_INDEX = re.compile(r"(.*)\.(safetensors|bin|h5|msgpack)\.index(\.[^.]+)?\.json")
_COPY_STEM = re.compile(rf"({'|'.join(LOADER_STEMS)}|pytorch_model|openvino_model)(\..*)?")
_TRAINER_STATE = re.compile(r"optimizer|scheduler|scaler|rng_state(_\d+)?|training_args")
_FOLDER_OF_COPIES = re.compile(r"coreml|metal|onnx|openvino|original|checkpoint-\d+|global_step\d+")


def stem_of(name: str) -> str:
    """Return what the shards and the index of one set of weights have in common.

    A variant is part of it: "model.fp16" for model.safetensors.index.fp16.json.
    """
    if index := _INDEX.fullmatch(name):
        return index[1] + (index[3] or "")
    return re.sub(r"-\d+-of-\d+(?=\.|$)", "", name.rpartition(".")[0])


def is_index(name: str) -> bool:
    return _INDEX.fullmatch(name) is not None


def model_files(names: Iterable[str]) -> list[str]:
    """Choose the model's weights among the files at the top of a folder.

    The result is one index, or else the safetensors files themselves.
    """
    by_stem = defaultdict(list)
    for name in sorted(names):
        is_ours = name.endswith(".safetensors") or (is_index(name) and ".safetensors." in name)
        if is_ours and not name.startswith(".") and stem_of(name) != ADAPTER_STEM:
            by_stem[stem_of(name)].append(name)

    def rank(stem: str) -> tuple[int, bool]:
        base, _, variant = stem.partition(".")
        if base in LOADER_STEMS[:2]:
            return LOADER_STEMS.index(base), bool(variant)
        if any(map(is_index, by_stem[stem])):
            return 2, base == "consolidated"
        return (3 if any(map(NUMBERED_SHARD.fullmatch, by_stem[stem])) else 4), False

    if not by_stem:
        return []
    stem = min(by_stem, key=rank)
    if rank(stem)[0] == 4:
        # No name says that one of these files is the whole model, so each is taken for a part.
        parts = [name for other in by_stem if other != "consolidated" for name in by_stem[other]]
        return parts or by_stem[stem]
    # As in transformers, a whole file wins over an index.
    if f"{stem}.safetensors" in by_stem[stem]:
        return [f"{stem}.safetensors"]
    return [name for name in by_stem[stem] if is_index(name)][:1] or by_stem[stem]


def shard_names(stem: str, count: int) -> list[str]:
    if count == 1:
        return [f"{stem}.safetensors"]
    return [f"{stem}-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]


def index_name(stem: str) -> str:
    base, dot, variant = stem.partition(".")
    if base in LOADER_STEMS:
        return f"{base}.safetensors.index{dot}{variant}.json"
    return f"{stem}.safetensors.index.json"


def needed_beside(shards: Collection[str], sizes: Mapping[str, int]) -> list[str]:
    """List the files that a model needs beside its shards, given the size of every file.

    That is all but hidden files, other copies of the weights and a trainer's state.
    """
    paths = {name: PurePosixPath(name) for name in sorted(sizes)}
    stems = {stem_of(paths[shard].name) for shard in shards if shard in paths}
    model_bytes = sum(sizes.get(shard, 0) for shard in shards)
    by_folder, by_stem = defaultdict(list), defaultdict[str, int](int)
    for name, path in paths.items():
        if name.endswith(WEIGHT_SUFFIXES):
            by_folder[path.parent].append(path.name)
            by_stem[str(path.parent / stem_of(path.name))] += sizes[name]
    exports = {
        folder
        for folder, names in by_folder.items()
        if folder.parts and all(name.endswith(_EXPORT_SUFFIXES) for name in names)
    }
    with_safetensors = {path.parent for path in paths.values() if path.suffix == ".safetensors"}

    def is_needed(name: str, path: PurePosixPath) -> bool:
        if name in shards or any(part.startswith(".") for part in path.parts):
            return False
        if exports.intersection(path.parents) or any(
            map(_FOLDER_OF_COPIES.fullmatch, path.parent.parts)
        ):
            return False
        if not (name.endswith(WEIGHT_SUFFIXES) or is_index(path.name)):
            return True
        stem = stem_of(path.name)
        if name.endswith(_EXPORT_SUFFIXES) or _TRAINER_STATE.fullmatch(stem):
            return False
        if path.parent.parts:
            is_pickled_copy = ".safetensors" not in path.name and _COPY_STEM.fullmatch(stem)
            return not (is_pickled_copy and path.parent in with_safetensors)
        if stem == ADAPTER_STEM:
            return True
        # Heads and voices are small. Weights of half the model's size are the model again.
        return not (stem in stems or _COPY_STEM.fullmatch(stem) or 2 * by_stem[stem] >= model_bytes)

    return [name for name, path in paths.items() if is_needed(name, path)]
