"""A text becomes windows of tokens, however it was saved, in memory that it does not decide."""

import os
import threading
import tracemalloc

import pytest

from blockquant._io.texts import Text

NUMBERS = list(range(10, 310))
WORDS = "\n".join(map(str, NUMBERS))


class Tokenizer:
    """Each line is a token. Special tokens go before and after a text."""

    def __init__(self, before=(), after=()):
        self.before, self.after = before, after

    def encode(self, text, add_special_tokens, verbose=True):
        assert "\r" not in text
        tokens = [0 if word == "a" else int(word) for word in text.split()]
        return [*self.before, *tokens, *self.after] if add_special_tokens else tokens


def windows(path, context=128, limit=None, tokenizer=None, progress=None):
    return Text(path, context, limit).windows(tokenizer or Tokenizer(), context, progress)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "text.txt").write_text(WORDS)
    return tmp_path / "text.txt"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_every_token_is_in_one_window(path, encoding, newline):
    path.write_text(WORDS, encoding, newline=newline)
    assert list(windows(path)) == [NUMBERS[:128], NUMBERS[128:256], NUMBERS[256:]]


def test_each_window_starts_as_a_text_does(path):
    found = list(windows(path, limit=256, tokenizer=Tokenizer([1], [2])))
    assert found == [[1, *NUMBERS[:127]], [1, *NUMBERS[127:254]], [1, *NUMBERS[254:256]]]


def test_progress_ends_at_its_total(path):
    calls = []
    list(windows(path, progress=lambda *call: calls.append(call)))
    assert calls == [(0, 300), (128, 300), (256, 300), (300, 300)]


def test_a_pipe_is_a_text(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=[WORDS], daemon=True).start()
    assert [token for window in windows(pipe) for token in window] == NUMBERS


def test_memory_does_not_grow_with_the_text(path):
    def peak(count):
        path.write_text("1234567890123456789012345678901234567890\n" * count)
        tracemalloc.start()
        try:
            assert sum(map(len, windows(path))) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(60_000) < 1.2 * peak(6_000)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n\t\n", "is empty"),
        (b"7\n" * 255, "is too short: it has 255 of the 256 tokens"),
        (WORDS.encode("utf-16"), "is not UTF-8 text"),
        (WORDS.encode("utf-16-le"), "is not UTF-8 text"),
        (b"7\n" * 100_000 + "é".encode("cp1252"), "is not UTF-8 text"),
    ],
    ids=["nothing", "blank", "short", "utf-16", "utf-16-le", "cp1252"],
)
def test_a_bad_text_is_refused(path, content, cause):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=f"text.txt {cause}"):
        list(windows(path))


@pytest.mark.parametrize(
    ("context", "limit", "error", "message"),
    [
        (1, None, ValueError, "context is 1; expected at least 8"),
        (None, 0, ValueError, "max_tokens is 0; expected at least 256"),
        ("512", None, TypeError, "context is '512'; expected an integer"),
    ],
)
def test_bad_lengths_are_refused(path, context, limit, error, message):
    with pytest.raises(error, match=message):
        Text(path, context, limit)
