"""Finds a checkpoint's files, from a folder, a hub name or one safetensors file."""

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from .._io.tensor_files import PICKLE_REFUSAL, StoredTensor, read_header
from ..errors import CheckpointError

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_OTHER_FORMATS = (".h5", ".msgpack", ".ot", ".onnx", ".onnx_data", ".gguf", ".tflite", ".mlmodel")
_WEIGHT_SUFFIXES = (".safetensors", ".index.json", *_PICKLE_SUFFIXES, *_OTHER_FORMATS)
_EXPORT_FOLDERS = ("coreml", "metal", "onnx", "openvino", "original")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_NUMBERED_SHARD = re.compile(r"(.*-)(\d+)(-of-(\d{1,6})\.safetensors)")


@dataclass
class Checkpoint:
    path: Path  # the folder, or the lone file
    shards: list[Path]
    config: dict[str, Any]  # empty if there is none
    tensors: dict[str, StoredTensor] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)

    @property
    def folder(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent

    def other_files(self) -> tuple[list[Path], list[Path]]:
        """List the files to copy, such as the tokenizer's, and any other copies of the weights.

        Hidden files are in neither list, and nothing is copied from a subfolder that holds weights.
        """
        companions: list[Path] = []
        weights: list[Path] = []
        for name, subfolders, names in os.walk(self.path, followlinks=True):
            folder = Path(name)
            if self._leads_back(folder):
                subfolders.clear()
                continue
            files = [folder / file for file in sorted(names) if not file.startswith(".")]
            found = [path for path in files if path.name.endswith(_WEIGHT_SUFFIXES)]
            weights += [path for path in found if path.suffix != ".json"]
            if found and folder != self.path:
                subfolders.clear()
            else:
                subfolders[:] = sorted(sub for sub in subfolders if not sub.startswith("."))
                others = [path for path in files if path not in found]
                for path in others:
                    if not path.exists():
                        raise CheckpointError(f"{path} is a broken link, so it cannot be copied")
                companions += filter(Path.is_file, others)
        return companions, sorted(set(weights) - set(self.shards))

    def _leads_back(self, folder: Path) -> bool:
        """Tell whether a folder is a link to one that the walk is already inside."""
        above = folder.relative_to(self.path).parents
        return any(
            (self.path / parent).resolve().is_relative_to(folder.resolve()) for parent in above
        )


def open_checkpoint(source: str | os.PathLike[str]) -> Checkpoint:
    """Read and check the headers and the config. A hub name, such as "owner/model", downloads."""
    if source == "":
        raise CheckpointError("the model's name is empty")
    path = Path(source)
    if not path.exists():
        if not _is_hub_name(os.fspath(source)):
            raise CheckpointError(
                f"{path} does not exist; expected a model folder, a safetensors file or a hub "
                "name such as 'owner/model'"
            )
        path = _download(os.fspath(source))
    if path.is_file():
        # Beside a file of any other name, a config may well be another model's.
        config = _config_in(path.parent) if path.name == WEIGHTS_FILE else {}
        return _with_headers(Checkpoint(path, [path], config))
    if not path.is_dir():
        raise CheckpointError(f"{path} is neither a file nor a folder")

    config = _config_in(path)
    index = _index_in(path)
    if index is None:
        return _with_headers(Checkpoint(path, _unindexed_shards(path), config))
    shard_of = _weight_map(index)
    checkpoint = _with_headers(Checkpoint(path, sorted(set(shard_of.values())), config))
    for name, shard in shard_of.items():
        if name not in checkpoint.tensors:
            raise CheckpointError(f"{shard} lacks {name}, which {index.name} says that it holds")
    return checkpoint


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object. It is parsed from bytes, so a byte order mark or UTF-16 is accepted."""
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} holds a {type(value).__name__}; expected a JSON object")
    return value


def _config_in(folder: Path) -> dict[str, Any]:
    return read_json(folder / CONFIG_FILE) if os.path.lexists(folder / CONFIG_FILE) else {}


def _with_headers(checkpoint: Checkpoint) -> Checkpoint:
    for shard in checkpoint.shards:
        if not shard.is_file():
            raise CheckpointError(f"{shard} is missing; it is one of the checkpoint's shards")
        tensors, metadata = read_header(shard)
        for name in sorted(tensors.keys() & checkpoint.tensors.keys()):
            raise tensors[name].error(f"is also in {checkpoint.tensors[name].path.name}")
        checkpoint.tensors |= tensors
        checkpoint.metadata |= metadata
    return checkpoint


def _index_in(folder: Path) -> Path | None:
    """Find the index of a folder's shards. As in transformers, model.safetensors wins over it."""
    if (folder / WEIGHTS_FILE).exists():
        return None
    indexes = _visible(folder, "*.safetensors.index.json")
    if folder / INDEX_FILE in indexes:
        return folder / INDEX_FILE
    return indexes[0] if len(indexes) == 1 else None


def _weight_map(index: Path) -> dict[str, Path]:
    weight_map = read_json(index).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise CheckpointError(f"{index} has no weight_map")
    for name, shard in weight_map.items():
        if not isinstance(shard, str) or not shard or "\0" in shard:
            raise CheckpointError(f"{index} puts {name} in {shard!r}; expected a file name")
        if shard.startswith("/") or ".." in PurePosixPath(shard).parts:
            raise CheckpointError(f"{index} names the shard {shard}, which is outside the folder")
    return {name: index.parent / shard for name, shard in weight_map.items()}


def _unindexed_shards(folder: Path) -> list[Path]:
    if (folder / WEIGHTS_FILE).exists():
        return [folder / WEIGHTS_FILE]
    shards = _visible(folder, "*.safetensors")
    if not shards:
        pickles = [path for path in _visible(folder, "*") if path.suffix in _PICKLE_SUFFIXES]
        if pickles:
            raise CheckpointError(f"{pickles[0]} {PICKLE_REFUSAL}")
        raise CheckpointError(f"{folder} holds no safetensors file")
    # A name such as model-00001-of-00003.safetensors says which others there must be.
    if match := _NUMBERED_SHARD.fullmatch(shards[-1].name):
        stem, number, tail, count = match.groups()
        first = 0 if (folder / f"{stem}{0:0{len(number)}}{tail}").exists() else 1
        # One more than there are files is enough to find the first that is missing.
        numbers = range(first, min(int(count), len(shards) + 1) + first)
        return sorted({*shards, *(folder / f"{stem}{n:0{len(number)}}{tail}" for n in numbers)})
    return shards


def _visible(folder: Path, pattern: str) -> list[Path]:
    """List the matching files, leaving out hidden ones such as the ._name files of macOS."""
    return sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))


def _is_hub_name(source: str) -> bool:
    """Tell a hub name from a mistyped path, which should not be sent to the hub."""
    is_path = source.endswith(_WEIGHT_SUFFIXES) or Path(source).parent.is_dir()
    return _HUB_NAME.fullmatch(source) is not None and not is_path


def _download(name: str) -> Path:
    """Download a model. The small files come first, since they say which weights are needed."""
    from huggingface_hub import snapshot_download

    def fetch(**patterns: Any) -> Path:
        try:
            return Path(snapshot_download(name, **patterns))
        except Exception as error:  # The hub's errors have no common base across its versions.
            cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
            raise CheckpointError(
                f"{name} is not a path, and the Hugging Face hub did not give it: {cause}"
            ) from None

    weights = [f"*{suffix}" for suffix in _WEIGHT_SUFFIXES if suffix != ".index.json"]
    folder = fetch(ignore_patterns=[*weights, *(f"{export}/*" for export in _EXPORT_FOLDERS)])
    index = _index_in(folder)
    shards = _weight_map(index).values() if index else [folder / WEIGHTS_FILE]
    folder = fetch(allow_patterns=sorted({str(shard.relative_to(folder)) for shard in shards}))
    if not _visible(folder, "*.safetensors"):
        folder = fetch(allow_patterns="*.safetensors", ignore_patterns="*/*")
    if not _visible(folder, "*.safetensors"):
        raise CheckpointError(f"{name} has no safetensors weights, and pickles are not read")
    return folder
