"""examples/train_nvfp4.py learns."""

import re

import pytest

from support.paths import ROOT, run_python

pytest.importorskip("torch")
pytest.importorskip("matplotlib")


EXAMPLE = ROOT / "examples" / "train_nvfp4.py"


@pytest.mark.slow
def test_both_runs_learn_alike_and_are_plotted(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    result = run_python(EXAMPLE, "--steps", 40, "--plot", tmp_path / "loss.png")
    assert result.returncode == 0, result.stderr
    bf16, nvfp4 = map(float, re.findall(r"([\d.]+) held out", result.stdout))
    assert bf16 < 3 and abs(nvfp4 - bf16) < 0.1  # an untrained model has ln 128, or 4.85
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
