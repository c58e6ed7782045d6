"""How the commands print."""

import re
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from tqdm import tqdm


def printable(text: str) -> str:
    """Escape control characters, since names come from files and must not steer the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def table(rows: Iterable[Sequence[str]], right_aligned: Container[int] = ()) -> str:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.rjust(width) if index in right_aligned else cell.ljust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    )


def byte_size(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def counted(count: int, singular: str, plural: str | None = None) -> str:
    return f"{count} {singular if count == 1 else plural or singular + 's'}"


def natural_order(name: str) -> list[str]:
    """A sort key that puts layer 2 before layer 10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def progress_bar(total: int, shown: bool, unit: str = "B") -> Any:
    """Make a bar on stderr. In a log, it starts after 5 s and changes seldom."""
    timing: dict[str, Any] = {} if sys.stderr.isatty() else {"delay": 5, "mininterval": 5}
    return tqdm(total=total, unit=unit, unit_scale=True, leave=False, disable=not shown, **timing)


@contextmanager
def token_progress(shown: bool) -> Iterator[Callable[[int, int], None]]:
    """Yield a function that shows the tokens that are done, of a total that is an estimate."""
    bars: list[Any] = []
    with ExitStack() as stack:

        def progress(done: int, total: int) -> None:
            if not bars:
                bars.append(stack.enter_context(progress_bar(total, shown, " tokens")))
            bars[0].total = total
            bars[0].update(done - bars[0].n)
            if done == total:  # The next bar takes its line.
                bars.pop().close()

        yield progress
