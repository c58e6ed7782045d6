"""Makes the destination appear whole or not at all.

The work is done beside it, in a hidden folder that holds a lock, the new checkpoint and, for a
moment, the one that it replaces. The next run clears whatever a killed run left there.
"""

import fcntl
import os
import shutil
from contextlib import suppress
from pathlib import Path

from ..errors import CheckpointError
from .sources import Checkpoint

_LOCK_ATTEMPTS = 100


class Staging:
    def __init__(self, destination: Path, force: bool) -> None:
        self._named = destination
        self._destination = Path(os.path.realpath(destination))
        self._force = force
        self._root = self._destination.parent / f".{self._destination.name}.partial"
        self._old = self._root / "old"
        self._lock: int | None = None
        self.folder = self._root / "new"

    def check_is_free(self) -> None:
        """Refuse a destination that exists, unless it can and may be replaced."""
        destination = self._destination
        if not os.path.lexists(destination):
            return
        if not self._force:
            raise CheckpointError(f"{self._named} already exists; --force replaces it")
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
        self.check_is_free()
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
        self.check_is_free()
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


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    with suppress(OSError):  # Not every file system can sync a folder.
        os.fsync(descriptor)
    os.close(descriptor)
