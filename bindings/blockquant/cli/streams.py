"""Standard streams whose faults do not stop a job: closed, full, or of a narrow encoding."""

import errno
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO


class ForgivingStream:
    """A stream that escapes what it cannot encode, and drops its text once a write has failed."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._failure: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        encoding = self._stream.encoding or "utf-8"
        escaped = text.encode(encoding, "backslashreplace").decode(encoding)
        self._attempt(lambda: self._stream.write(escaped))
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def check(self, is_the_result: bool) -> None:
        """Fail if a result was lost that somebody wanted. A reader that has left wanted no more."""
        self.flush()
        if (
            is_the_result
            and self._failure
            and self._failure.errno not in (errno.EPIPE, errno.EBADF)
        ):
            raise OSError(self._failure.errno, self._failure.strerror, "standard output")

    def _attempt(self, action: Callable[[], object]) -> None:
        try:
            action()
        except OSError as error:
            self._failure = error
            # Python flushes the stream again as it exits.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def forgiving_streams() -> Iterator[ForgivingStream]:
    """Replace stdout and stderr for the length of a block, and yield the former."""
    # A stream that was closed at the start is None. These take the free descriptors, too, so that
    # no file that is being written gets one of them.
    with open(os.devnull, "w") as first, open(os.devnull, "w") as second:
        stdout: Any = ForgivingStream(sys.stdout or first)
        stderr: Any = ForgivingStream(sys.stderr or second)
        with redirect_stdout(stdout), redirect_stderr(stderr):
            try:
                yield stdout
            finally:
                stdout.flush()
                stderr.flush()
