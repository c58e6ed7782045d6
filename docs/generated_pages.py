"""What the generators of pages share."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

_GENERATED = re.compile(r"(?<=<!-- generated -->\n).*(?=<!-- end -->)", re.DOTALL)


@dataclass(frozen=True)
class Page:
    """A page of this folder, whose part between two comments is made of `paragraphs`."""

    name: str
    paragraphs: Callable[[], Iterable[str]]

    @property
    def path(self) -> Path:
        return Path(__file__).with_name(self.name)

    def current_text(self) -> str:
        part = "".join(f"\n{each}\n" for each in self.paragraphs()) + "\n"
        text, count = _GENERATED.subn(lambda _: part, self.path.read_text("utf-8"))
        if count != 1:
            raise ValueError(f"{self.path} has lost the comments that mark its generated part")
        return text

    def rewrite(self) -> None:
        self.path.write_text(self.current_text(), "utf-8")


def table(head: list[str], rows: Iterable[list[str]], numbers: int = 0) -> str:
    """The last `numbers` columns are aligned to the right."""
    rule = ["---"] * (len(head) - numbers) + ["--:"] * numbers
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (head, rule, *rows))


def listing(names: Iterable[object]) -> str:
    return ", ".join(f"`{name}`" for name in names)
