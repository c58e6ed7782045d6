"""Makes the destination appear whole or not at all.

The work is done beside it, in a hidden folder that holds a lock, the new checkpoint and, for a
moment, the one that it replaces. The next run clears whatever a killed run left there.
"""

import fcntl
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from .._io.tensor_files import read_header
from ..errors import CheckpointError
from . import file_names
from .sources import Checkpoint

_LOCK_ATTEMPTS = 100

# What a checkpoint's folder usually holds beside its weights.
_MODEL_FILE = re.compile(
    r"(.*_)?config(_.*)?\.json|(tokenizer|vocab|merges|chat_template|special_tokens|added_tokens).*"
    r"|.*\.(model|tiktoken)|(configuration|modeling|tokenization|processing)_.*\.py"
    r"|README\.md|LICENSE.*|NOTICE.*|\.gitattributes|\.cache|\.DS_Store|\._.*"
)


class Staging:
    def __init__(self, destination: Path, force: bool) -> None:
        self._named = destination
        self._destination = Path(os.path.realpath(destination))
        self._force = force
        self._root = self._destination.parent / f".{self._destination.name}.partial"
        self._old = self._root / "old"
        self._lock: int | None = None
        self._rewritten: set[Path] = set()  # the source's other files, relative to its folder
        self.folder = self._root / "new"

    def check_is_free(self) -> None:
        """Refuse a destination that exists, unless `force` was given and it can be moved away."""
        destination = self._destination
        if not os.path.lexists(destination):
            return
        if not self._force:
            advice = "name a new folder or file" if self._stranger() else "--force replaces it"
            raise CheckpointError(f"{self._named} already exists; {advice}")
        if Path.cwd().is_relative_to(destination) or os.path.ismount(destination):
            raise CheckpointError(
                f"{self._named} is a mount point or holds the working directory, so it cannot be "
                "replaced; name a folder inside it"
            )
        if not (destination.is_dir() or destination.is_file()):
            raise CheckpointError(f"{self._named} is neither a file nor a folder")

    def check_keeps_source(self, source: Checkpoint) -> None:
        """Refuse a destination whose writing would change the source.

        Links are followed, since a hub snapshot is a folder of them.
        """
        if self._destination.is_relative_to(source.path.resolve()):
            raise CheckpointError(f"{self._named} is, or is inside, the source {source.path}")
        companions, other_weights = source.other_files()
        for path in (source.path, *source.shards, *companions, *other_weights):
            real = Path(os.path.realpath(path))
            if any(real.is_relative_to(doomed) for doomed in (self._destination, self._root)):
                raise CheckpointError(f"writing {self._named} would delete the source's {path}")
        self._rewritten = {path.relative_to(source.path) for path in companions}

    def _check_is_replaceable(self) -> None:
        self.check_is_free()
        if os.path.lexists(self._destination) and (stranger := self._stranger()):
            raise CheckpointError(
                f"{self._named} {stranger}; --force replaces only a checkpoint or an empty folder"
            )

    def _stranger(self) -> str | None:
        """Say what the destination is or holds that is no part of a checkpoint, if anything."""
        folder = self._destination
        if not folder.is_dir():
            is_weights = folder.is_file() and folder.suffix == ".safetensors"
            return None if is_weights else "is not a safetensors file"
        names = sorted(os.listdir(folder))
        weights = file_names.model_files(names)
        stems = set(map(file_names.stem_of, weights))
        if len(stems) != 1:
            return f"holds {names[0]}, and is not one model's folder" if names else None
        # A conversion may have copied small files of any name there, from another source.
        is_ours = any(_was_converted(path) for path in folder.glob("*.safetensors"))
        if not is_ours and file_names.CONFIG_FILE not in names and stems != {"model"}:
            return f"holds {weights[0]} with no {file_names.CONFIG_FILE}"
        for name in names:
            path = folder / name
            if name.endswith(file_names.WEIGHT_SUFFIXES) or file_names.is_index(name):
                belongs = file_names.stem_of(name) in stems
            else:
                belongs = bool(_MODEL_FILE.fullmatch(name)) or (is_ours and not path.is_dir())
            if not belongs:
                for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
                    if not file.is_dir() and file.relative_to(folder) not in self._rewritten:
                        return f"holds {file.relative_to(folder)}, which would be lost"
        return None

    def open(self) -> None:
        """Take the lock, and make an empty folder to work in."""
        # A holder removes the lock file as it leaves. A lock on that file keeps nobody out, so it
        # counts only if the path still leads to the file that was locked.
        for _ in range(_LOCK_ATTEMPTS):
            self._root.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError), (self._root / "lock").open("a") as lock:
                self._flock(lock.fileno())
                if os.path.samestat(os.fstat(lock.fileno()), os.stat(lock.name)):
                    self._lock = os.dup(lock.fileno())
                    break
        else:
            raise CheckpointError(f"the lock file in {self._root} keeps disappearing")
        self._clear()
        self._check_is_replaceable()
        self.folder.mkdir()

    def _flock(self, descriptor: int) -> None:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CheckpointError(f"another conversion is writing {self._named}") from None
        except OSError:
            pass  # Some cluster file systems have no locks.

    def publish(self, result: Path) -> None:
        """Move `result`, which is the new folder or one file in it, to the destination."""
        _sync(self.folder)
        self._check_is_replaceable()
        if os.path.lexists(self._destination):
            self._destination.rename(self._old)
        result.rename(self._destination)
        _sync(self._destination.parent)

    def close(self) -> None:
        if self._lock is None:
            return
        self._clear()
        (self._root / "lock").unlink()
        os.close(self._lock)
        self._lock = None
        with suppress(OSError):
            self._root.rmdir()

    def _clear(self) -> None:
        if os.path.lexists(self._old) and not os.path.lexists(self._destination):
            self._old.rename(self._destination)  # Its replacement never arrived.
        for path in (self.folder, self._old):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)


def _was_converted(shard: Path) -> bool:
    try:
        return shard.is_file() and "blockquant" in read_header(shard)[1]
    except CheckpointError:
        return False


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    with suppress(OSError):  # Not every file system can sync a folder.
        os.fsync(descriptor)
    os.close(descriptor)
