"""Finds a checkpoint's files, from a folder, a hub name or one safetensors file."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from .._io.tensor_files import LFS_POINTER, PICKLE_REFUSAL, StoredTensor, read_header
from .._io.versions import Version, check_unchanged
from ..errors import CheckpointError
from . import file_names, hub
from .file_names import CONFIG_FILE as CONFIG_FILE
from .file_names import stem_of

MAX_JSON_DEPTH = 32


@dataclass
class Checkpoint:
    path: Path  # the folder, or the lone file
    shards: list[Path]
    config: dict[str, Any]  # empty if there is none
    tensors: dict[str, StoredTensor] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)
    stem: str = "model"  # of the weights' files, by which a loader finds them
    notes: list[str] = field(default_factory=list)  # on how it was found
    versions: dict[Path, Version] = field(default_factory=dict)  # of the files that were read

    @property
    def folder(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent

    def check_is_unchanged(self) -> None:
        """Refuse a checkpoint of which any file has changed since it was first looked at."""
        for path, version in self.versions.items():
            check_unchanged(path, version)

    def other_files(self) -> tuple[list[Path], list[Path]]:
        """List the files to copy, such as the tokenizer's, and the weights that stay behind."""
        files = {str(path.relative_to(self.path)): path for path in self._visible_files()}
        sizes = {name: path.stat().st_size if path.exists() else 0 for name, path in files.items()}
        shards = {name for name, path in files.items() if path in self.shards}
        companions = [files[name] for name in file_names.needed_beside(shards, sizes)]
        for path in companions:
            if not path.exists():
                raise CheckpointError(f"{path} is a broken link, so it cannot be copied")
            self.versions.setdefault(path, Version.of(path))
        weights = {path for path in files.values() if _holds_weights(path)}
        return companions, sorted(weights - {*self.shards, *companions})

    def notes_on_files(self) -> list[str]:
        """Say what the user should know about the files that are copied, and those that are not."""
        companions, left_behind = self.other_files()
        kinds = {
            "other weight files were not copied": left_behind,
            "these weight files were copied as they are": [*filter(_holds_weights, companions)],
            "these are Git LFS pointers, not the files themselves; run `git lfs pull`": [
                *filter(_is_lfs_pointer, companions)
            ],
        }
        return self.notes + [
            f"{kind}: {', '.join(str(path.relative_to(self.path)) for path in paths)}"
            for kind, paths in kinds.items()
            if paths
        ]

    def _visible_files(self) -> list[Path]:
        """List the regular files and broken links, following links to folders."""
        files: list[Path] = []
        if not self.path.is_dir():
            return files
        for name, subfolders, names in os.walk(self.path, onerror=_raise, followlinks=True):
            folder = Path(name)
            if self._leads_back(folder):
                subfolders.clear()
                continue
            subfolders[:] = [sub for sub in subfolders if not sub.startswith(".")]
            paths = [folder / file for file in names if not file.startswith(".")]
            files += [path for path in paths if path.is_file() or not path.exists()]
        return files

    def _leads_back(self, folder: Path) -> bool:
        """Tell whether a folder is a link to one that the walk is already inside."""
        above = folder.relative_to(self.path).parents
        return any(
            (self.path / parent).resolve().is_relative_to(folder.resolve()) for parent in above
        )


def open_checkpoint(source: str | os.PathLike[str], revision: str | None = None) -> Checkpoint:
    """Read and check the headers and the config. A hub name, such as "owner/model", downloads."""
    path, notes = _located(os.fspath(source), revision)
    checkpoint = Checkpoint(path, [], {}, notes=notes)
    if path.is_file():
        if stem_of(path.name) == file_names.ADAPTER_STEM:
            raise _adapter_refusal(path)
        checkpoint.shards = [path]
        # Beside a file of any other name, a config may well be another model's.
        if path.name.removesuffix(".safetensors") in file_names.LOADER_STEMS[:2]:
            checkpoint.stem = stem_of(path.name)
            _read_config(checkpoint)
        return _with_headers(checkpoint)
    if not path.is_dir():
        raise CheckpointError(f"{path} is neither a file nor a folder")

    _read_config(checkpoint)
    names = file_names.model_files(os.listdir(path))
    if not names:
        raise _refusal_of_folder(path)
    if len(stems := set(map(stem_of, names))) == 1:
        (checkpoint.stem,) = stems
    if not file_names.is_index(names[0]):
        checkpoint.shards = _with_missing_shards([path / name for name in names])
        return _with_headers(checkpoint)
    index = path / names[0]
    checkpoint.versions[index] = Version.of(index)
    shard_of = _weight_map(index)
    checkpoint.shards = [path / shard for shard in sorted(set(shard_of.values()))]
    _with_headers(checkpoint)
    for name, shard in shard_of.items():
        if name not in checkpoint.tensors:
            raise CheckpointError(
                f"{path / shard} lacks {name}, which {index.name} says that it holds"
            )
    return checkpoint


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object. It is parsed from bytes, so a byte order mark or UTF-16 is accepted."""
    if path.exists() and not path.is_file():
        raise CheckpointError(f"{path} is not a regular file")
    if _is_lfs_pointer(path):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the JSON; run `git lfs pull`")
    too_deep = CheckpointError(f"{path} nests its JSON more than {MAX_JSON_DEPTH} deep")
    try:
        value = json.loads(path.read_bytes())
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} holds a {type(value).__name__}; expected a JSON object")
    # A config is written again with indents, whose size grows with the depth.
    level: list[Any] = [value]
    for _ in range(MAX_JSON_DEPTH):
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [inner for each in members for inner in each if isinstance(inner, dict | list)]
    if level:
        raise too_deep
    return value


def _located(source: str, revision: str | None) -> tuple[Path, list[str]]:
    """Return a source's path, after any download, and notes on how it was found."""
    if source == "":
        raise CheckpointError("the model's name is empty")
    if os.path.exists(source):
        if revision is not None:
            raise CheckpointError(f"a revision was given, but {source} is a path, not a hub name")
        return Path(source), []
    if hub.is_name(source) or (revision is not None and hub.could_be_name(source)):
        return hub.download(source, revision, lambda index: _weight_map(index).values())
    if hub.could_be_name(source):
        raise CheckpointError(
            f"{source} does not exist; for the hub's model of that name, add --revision main"
        )
    raise CheckpointError(
        f"{source} does not exist; expected a model folder, a safetensors file or a hub name such "
        "as 'owner/model'"
    )


def _read_config(checkpoint: Checkpoint) -> None:
    path = checkpoint.folder / CONFIG_FILE
    if os.path.lexists(path):
        checkpoint.versions[path] = Version.of(path)
        checkpoint.config = read_json(path)


def _with_headers(checkpoint: Checkpoint) -> Checkpoint:
    for shard in checkpoint.shards:
        if not shard.is_file():
            raise CheckpointError(f"{shard} is missing; it is one of the checkpoint's shards")
        checkpoint.versions[shard] = Version.of(shard)
        tensors, metadata = read_header(shard)
        for name in sorted(tensors.keys() & checkpoint.tensors.keys()):
            raise tensors[name].error(f"is also in {checkpoint.tensors[name].path.name}")
        checkpoint.tensors |= tensors
        checkpoint.metadata |= metadata
    return checkpoint


def _weight_map(index: Path) -> dict[str, str]:
    weight_map = read_json(index).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise CheckpointError(f"{index} has no weight_map")
    for name, shard in weight_map.items():
        if not isinstance(shard, str) or not shard or "\0" in shard:
            raise CheckpointError(f"{index} puts {name} in {shard!r}; expected a file name")
        if shard.startswith("/") or ".." in PurePosixPath(shard).parts:
            raise CheckpointError(f"{index} names the shard {shard}, which is outside the folder")
    return {name: str(PurePosixPath(shard)) for name, shard in weight_map.items()}


def _with_missing_shards(shards: list[Path]) -> list[Path]:
    """Add the files that a name such as model-00001-of-00003.safetensors says there must be."""
    match = file_names.NUMBERED_SHARD.fullmatch(shards[-1].name)
    if match is None:
        return shards
    folder, (stem, number, tail, count) = shards[-1].parent, match.groups()
    first = 0 if (folder / f"{stem}{0:0{len(number)}}{tail}").exists() else 1
    # One more than there are files is enough to find the first that is missing.
    numbers = range(first, min(int(count), len(shards) + 1) + first)
    return sorted({*shards, *(folder / f"{stem}{n:0{len(number)}}{tail}" for n in numbers)})


def _refusal_of_folder(folder: Path) -> CheckpointError:
    """Say what a folder holds instead of a model's safetensors files."""
    files = sorted(folder.glob("[!.]*"))
    if any(stem_of(path.name) == file_names.ADAPTER_STEM for path in files):
        return _adapter_refusal(folder)
    if parts := sorted({path.parent.name for path in folder.glob("[!.]*/*.safetensors")}):
        return CheckpointError(
            f"{folder} has weights only in its folders; name one of {', '.join(parts)}"
        )
    for path in files:
        if path.suffix in file_names.PICKLE_SUFFIXES:
            return CheckpointError(f"{path} {PICKLE_REFUSAL}")
    return CheckpointError(f"{folder} holds no safetensors file")


def _adapter_refusal(path: Path) -> CheckpointError:
    return CheckpointError(f"{path} is an adapter, not a model; merge it into its base model first")


def _holds_weights(path: Path) -> bool:
    return path.name.endswith(file_names.WEIGHT_SUFFIXES)


def _is_lfs_pointer(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(LFS_POINTER)) == LFS_POINTER


def _raise(error: OSError) -> None:
    raise error
