"""A text file as windows of tokens. It is read once, a piece at a time, so it may be a pipe."""

import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any

DEFAULT_CONTEXT = 512
MIN_TOKENS = 256

_PIECE = 1 << 16  # characters

Progress = Callable[[int, int], object] | None


class Text:
    """The start of the file is read at once, so that a slip costs no download.

    Attributes:
        context: The most tokens in a window, or None for the default.
        tokens: How many of the text's tokens `windows` has yielded.
    """

    def __init__(self, path: str | os.PathLike[str], context: int | None, limit: int | None):
        for name, value, least in (("context", context, 8), ("max_tokens", limit, MIN_TOKENS)):
            if value is not None and type(value) is not int:
                raise TypeError(f"{name} is {value!r}; expected an integer")
            if value is not None and value < least:
                raise ValueError(f"{name} is {value}; expected at least {least}")
        self.path, self.context, self.tokens = os.fspath(path), context, 0
        self._limit, self._bytes_read, self._tokens_read = limit, 0, 0
        pieces = self._read()
        if (first := next(filter(str.strip, pieces), None)) is None:
            raise ValueError(f"{self.path} is empty; expected at least {MIN_TOKENS} tokens of text")
        self._pieces, self._size = itertools.chain([first], pieces), os.path.getsize(path)

    def windows(self, tokenizer: Any, context: int, progress: Progress) -> Iterator[list[int]]:
        """Refuse a text that is too short, and else return its consecutive windows.

        Each begins with the token that the tokenizer puts before a text, if it has one. `progress`
        hears of a window when the next is asked for.
        """
        tokens = itertools.islice(self._tokenized(tokenizer), self._limit)
        first = list(itertools.islice(tokens, MIN_TOKENS))
        if len(first) < MIN_TOKENS:
            raise ValueError(
                f"{self.path} is too short: it has {len(first)} of the {MIN_TOKENS} tokens that "
                "are needed, and a few thousand are better"
            )
        marked, plain = (tokenizer.encode("a", add_special_tokens=on) for on in (True, False))
        start = marked[: marked.index(plain[0])] if plain else []
        return self._cut(itertools.chain(first, tokens), start, context, progress)

    def _cut(
        self, tokens: Iterator[int], start: list[int], context: int, progress: Progress
    ) -> Iterator[list[int]]:
        while True:
            if progress:
                progress(self.tokens, self._expected_tokens())
            if not (window := list(itertools.islice(tokens, context - len(start)))):
                return
            self.tokens += len(window)
            yield start + window

    def _expected_tokens(self) -> int:
        expected = self._tokens_read * max(self._size, self._bytes_read) // self._bytes_read
        return min(expected, self._limit or expected)

    def _tokenized(self, tokenizer: Any) -> Iterator[int]:
        for piece in self._pieces:
            tokens = tokenizer.encode(piece, add_special_tokens=False, verbose=False)
            self._tokens_read += len(tokens)
            yield from tokens

    def _read(self) -> Iterator[str]:
        """Yield pieces that end where a line does, unless the line is longer than a piece."""
        not_text = ValueError(f"{self.path} is not UTF-8 text; save it as that")
        with open(self.path, encoding="utf-8-sig") as file:
            try:
                while piece := file.read(_PIECE) + file.readline(_PIECE):
                    if "\0" in piece:
                        raise not_text
                    self._bytes_read += len(piece.encode())
                    yield piece
            except UnicodeDecodeError:
                raise not_text from None
