"""Notices that a file has changed since it was first opened, so that versions are never mixed."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple

from ..errors import CheckpointError


class Version(NamedTuple):
    """What changes when a file is written to, cut short or replaced."""

    inode: int
    size: int
    modified_ns: int
    changed_ns: int  # `cp -p` and rsync put the time of modification back, but cannot set this one

    @classmethod
    def of(cls, path: Path) -> "Version":
        status = path.stat()
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def check_unchanged(path: Path, version: Version) -> None:
    if not path.exists():
        raise CheckpointError(f"{path} was removed while it was being read")
    if Version.of(path) != version:
        raise CheckpointError(f"{path} changed while it was being read; run again once it is saved")


@contextmanager
def reading(path: Path, version: Version) -> Iterator[BufferedReader]:
    """Open a file. The block fails if what it read may not be of this version."""
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    finally:
        # A change explains any other failure too, so its error takes that one's place.
        check_unchanged(path, version)
