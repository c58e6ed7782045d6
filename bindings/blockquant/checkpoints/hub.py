"""Gets a model from the Hugging Face hub, or from its cache when the hub cannot be reached."""

import glob
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from ..errors import CheckpointError
from .file_names import CONFIG_FILE, WEIGHT_SUFFIXES, is_index, model_files, needed_beside

_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
# The hub has long given no name without an owner, so this set is closed.
_NAME_WITHOUT_OWNER = re.compile(
    r"(distil)?gpt2(-(medium|large|xl))?|openai-gpt|ctrl|transfo-xl-wt103|t5-(small|base|large|\d+b)"
    r"|((distil|al|camem)?bert|(distil|xlm-)?roberta|xlnet)-(base|x*large)[\w-]*|xlm-[cm]lm-[\w-]+"
)


def could_be_name(source: str) -> bool:
    return _NAME.fullmatch(source) is not None and not source.endswith(WEIGHT_SUFFIXES)


def is_name(source: str) -> bool:
    """Tell a hub name from a mistyped path, which should not be sent to the hub."""
    if "/" not in source:
        return _NAME_WITHOUT_OWNER.fullmatch(source) is not None
    return could_be_name(source) and not Path(source).parent.is_dir()


def download(
    name: str, revision: str | None, shards_in: Callable[[Path], Iterable[str]]
) -> tuple[Path, list[str]]:
    """Fetch the files that a model needs, and no other copy of its weights.

    `shards_in` reads an index. The result is the snapshot's folder, and notes for the user.
    """
    import huggingface_hub as hub

    def fetch(files: Iterable[str], version: str | None) -> Path:
        patterns = [glob.escape(file) for file in files]
        return Path(hub.snapshot_download(name, revision=version, allow_patterns=patterns))

    try:
        tree = hub.list_repo_tree(name, revision=revision, recursive=True)
        sizes = {entry.path: entry.size for entry in tree if hasattr(entry, "size")}
        shards = model_files(file for file in sizes if "/" not in file)
        if not shards:
            raise CheckpointError(_why_no_weights(name, sizes))
        # The first call settles the commit, so that a push in between cannot mix two versions.
        folder = fetch([CONFIG_FILE, *shards], revision)
        if is_index(shards[0]):
            shards = sorted(set(shards_in(folder / shards[0])))
        return fetch([*shards, *needed_beside(set(shards), sizes)], folder.name), []
    except CheckpointError:
        raise
    except Exception as error:  # The hub's errors have no common base across its versions.
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)

    # transformers fetches only the files that it loads, and then works offline with those.
    cached = hub.try_to_load_from_cache(name, CONFIG_FILE, revision=revision)
    if isinstance(cached, str) and model_files(path.name for path in Path(cached).parent.iterdir()):
        note = f"the hub did not answer, so only the files of {name} in its cache were used"
        return Path(cached).parent, [note]
    wanted = f"its revision {revision}" if revision else "it"
    raise CheckpointError(
        f"{name} is not a path, and the Hugging Face hub did not give {wanted}: {cause}"
    )


def _why_no_weights(name: str, files: Iterable[str]) -> str:
    weights = sorted(file for file in files if file.endswith(".safetensors"))
    if any(file.startswith("adapter_model.") for file in files):
        return f"{name} is an adapter, not a model; merge it into its base model first"
    if weights:
        return f"{name} has weights only in folders, such as {weights[0]}; download it and name one"
    return f"{name} has no safetensors weights, and pickles are not read"
