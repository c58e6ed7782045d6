"""`convert` under torchrun, as two gloo processes on loopback."""

import socket

import numpy as np
import pytest

from blockquant.checkpoints import convert
from support import models
from support.paths import run_python

pytest.importorskip("torch")

# The command, but saying which files each rank writes.
TRACED = """
import os, sys
from blockquant.checkpoints import conversion
from blockquant.cli import main

def traced(path, *arguments, write=conversion.write_tensors):
    os.write(1, f"rank {os.environ['RANK']} writes {path.name}\\n".encode())
    write(path, *arguments)

conversion.write_tensors = traced
sys.exit(main())
"""


def torchrun(monkeypatch, *arguments):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = ("--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}")
    return run_python("-m", "torch.distributed.run", *launcher, *arguments)


def test_ranks_divide_the_shards_and_write_the_same_files(tmp_path, monkeypatch):
    source = models.save(tmp_path / "source", *models.llama(), shards=4)
    convert(source, tmp_path / "alone")
    (tmp_path / "traced.py").write_text(TRACED)
    result = torchrun(monkeypatch, tmp_path / "traced.py", "convert", source, tmp_path / "shared")
    assert result.returncode == 0, result.stderr
    assert models.files_in(tmp_path / "shared") == models.files_in(tmp_path / "alone")
    counts = [result.stdout.count(f"rank {rank} writes") for rank in (0, 1)]
    assert min(counts) > 0 and sum(counts) == 4 and result.stdout.count("Wrote") == 1


def test_a_failure_on_the_second_rank_is_reported_once_and_leaves_nothing(tmp_path, monkeypatch):
    # The smaller shard is the second rank's.
    tensors = {"a.weight": np.ones((8, 32), "f4"), "b.weight": np.full((4, 32), np.nan, "f4")}
    source = models.save(tmp_path / "source", tensors, shards=2)
    result = torchrun(monkeypatch, "-m", "blockquant", "convert", source, tmp_path / "out")
    assert result.returncode != 0 and result.stderr.count("b.weight holds NaN or Inf") == 1
    assert list(tmp_path.iterdir()) == [source]


def test_every_rank_uses_the_first_ranks_calibration(tmp_path, monkeypatch):
    language = pytest.importorskip("support.language", exc_type=ModuleNotFoundError)
    source = language.save("llama", tmp_path / "source")
    tensors = models.load(source)
    (source / "model.safetensors").unlink()
    models.save(source, tensors, shards=2)
    text = language.write(tmp_path / "text.txt", language.tokens(300))
    convert(source, tmp_path / "alone", recipe="nvfp4:search", calibrate=text, threads=1)
    options = "--recipe", "nvfp4:search", "--calibrate", text, "--threads", "1"
    arguments = "-m", "blockquant", "convert", source, tmp_path / "shared", *options
    result = torchrun(monkeypatch, *arguments)
    assert result.returncode == 0, result.stderr
    assert models.files_in(tmp_path / "shared") == models.files_in(tmp_path / "alone")


def test_no_thread_of_the_group_outlives_it(tmp_path, monkeypatch):
    """Calibration imports torch.distributed.nn while the group exists."""
    (tmp_path / "late.py").write_text("""
from pathlib import Path
from blockquant.checkpoints.ranks import process_group

def has_gloo_threads():
    return any("gloo" in name.read_text() for name in Path("/proc/self/task").glob("*/comm"))

with process_group():
    import torch.distributed.nn
    torch.distributed.barrier()
    assert has_gloo_threads()
assert not has_gloo_threads(), "the group is still alive"
""")
    result = torchrun(monkeypatch, tmp_path / "late.py")
    assert result.returncode == 0, result.stderr
