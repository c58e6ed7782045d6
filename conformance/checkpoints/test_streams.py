"""A command does its job whatever its streams are, and what it prints stays text."""

import os

import numpy as np
import pytest

from blockquant.checkpoints import inspect
from support import models
from support.models import refusal
from support.paths import run_python

NAME = "слой\x1b[2J"


@pytest.fixture
def source(tmp_path):
    tensors = {"a.weight": np.ones((2, 32), "f4"), f"{NAME}.bias": np.ones(2, "f4")}
    return models.save(tmp_path / "source", tensors)


def broken(descriptor, how):
    def prepare():
        if how == "closed":
            os.close(descriptor)
        elif how == "full":
            os.dup2(os.open("/dev/full", os.O_WRONLY), descriptor)
        else:
            reader, writer = os.pipe()
            os.close(reader)
            os.dup2(writer, descriptor)

    return prepare


def blockquant(*arguments, prepare=None):
    return run_python("-m", "blockquant", *arguments, preexec_fn=prepare)


@pytest.mark.parametrize("how", ["closed", "full", "unread"])
def test_a_broken_stream_changes_no_status(source, tmp_path, how):
    for descriptor in (1, 2):
        out = tmp_path / str(descriptor)
        result = blockquant("convert", source, out, prepare=broken(descriptor, how))
        assert (result.returncode, result.stderr) == (0, "")
        assert inspect(out).formats == {"nvfp4": 1}
    refused = blockquant("convert", source, out, prepare=broken(2, how))
    assert (refused.returncode, refused.stdout) == (2, "")


def test_a_result_that_cannot_be_saved_is_an_error(source):
    result = blockquant("inspect", source, "--json", prepare=broken(1, "full"))
    assert result.returncode == 2 and "standard output: No space left" in result.stderr
    assert blockquant("inspect", source, prepare=broken(1, "unread")).returncode == 0


def test_a_name_that_stdout_cannot_encode(source, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    result = blockquant("convert", source, tmp_path / "out")
    assert result.returncode == 0 and r"\u0441\u043b\u043e\u0439\x1b[2J.bias" in result.stdout


@pytest.mark.parametrize("control", ["\x1b", "\r", "\x9b", "\u202e"])
def test_an_error_line_does_not_steer_the_terminal(capsys, tmp_path, control):
    source = models.save(
        tmp_path / "source", {f"a{control}.weight": np.full((2, 32), np.nan, "f4")}
    )
    message = refusal(capsys, "convert", source, tmp_path / "out")
    assert f"a{repr(control)[1:-1]}.weight holds NaN" in message
