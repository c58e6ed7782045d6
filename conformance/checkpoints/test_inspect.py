"""`blockquant inspect`, on sound checkpoints and on ones with a planted fault."""

import json
import subprocess
import sys

import numpy as np
import pytest

from support import models
from support.models import command, refusal
from support.paths import checkout_environment

CT, LAYER = "compressed-tensors", "model.layers.1.self_attn"
TENSOR_SCALES = {CT: "weight_global_scale", "modelopt": "weight_scale_2"}


def stored(dialect, name="nvfp4"):
    return models.quantized(models.llama()[0], f"{name}:{dialect}", dialect)


def findings(capsys, tmp_path, tensors, config=None):
    folder = models.save(tmp_path / "model", tensors, config, shards=3)
    status, out, _ = command(capsys, "inspect", folder, "--json")
    found = json.loads(out)["findings"]
    assert status == bool(found)
    text = command(capsys, "inspect", folder)[1]
    assert all(finding["file"] in text and finding["message"] in text for finding in found)
    return [(finding["kind"], finding["tensor"]) for finding in found]


@pytest.mark.parametrize(
    ("dialect", "name"),
    [(CT, "nvfp4"), (CT, "mxfp4"), (CT, "mxfp6_e2m3"), (CT, "mxfp8"), ("modelopt", "nvfp4")],
)
def test_the_dialect_is_named_from_the_tensors(capsys, tmp_path, dialect, name):
    assert findings(capsys, tmp_path, stored(dialect, name)) == []
    result = json.loads(command(capsys, "inspect", tmp_path / "model", "--json")[1])
    assert (result["dialect"], result["formats"]) == (dialect, {name: 14})


def test_dense_and_gpt_oss(capsys, tmp_path):
    experts = {"e.down_proj_blocks": np.zeros((2, 4, 1, 16), "u1")}
    experts["e.down_proj_scales"] = np.zeros((2, 4, 1), "u1")
    for dialect, tensors in (("dense", models.llama()[0]), ("gpt-oss", experts)):
        status, out, _ = command(capsys, "inspect", models.save(tmp_path / dialect, tensors))
        assert (status, out.split()[:2]) == (0, ["dialect", dialect])


@pytest.mark.parametrize(
    ("name", "byte", "kind"),
    [
        ("nvfp4", 0x7F, "nan_scale"),
        ("nvfp4", 0xFF, "nan_scale"),
        ("nvfp4", 0xB8, "negative_scale"),
        ("mxfp4", 0xFF, "nan_scale"),
        ("mxfp4", 0x7F, None),
    ],
)
def test_bad_block_scales(capsys, tmp_path, name, byte, kind):
    tensors, scales = stored(CT, name), f"{LAYER}.o_proj.weight_scale"
    tensors[scales].view(np.uint8)[-1, -1] = byte
    assert findings(capsys, tmp_path, tensors) == ([(kind, scales)] if kind else [])
    if kind == "nan_scale":
        message = refusal(capsys, "convert", tmp_path / "model", tmp_path / "out", "--to=dense")
        assert f"{scales} has 1 of its" in message


@pytest.mark.parametrize("dialect", TENSOR_SCALES)
@pytest.mark.parametrize(
    ("layer", "change", "kind"),
    [
        ("o_proj", np.reciprocal, "inverted_tensor_scale"),
        ("o_proj", np.zeros_like, "invalid_tensor_scale"),
        ("o_proj", lambda x: x * np.nan, "invalid_tensor_scale"),
        ("k_proj", lambda x: np.nextafter(x, 0), "fused_scales_differ"),
    ],
)
def test_bad_tensor_scales(capsys, tmp_path, dialect, layer, change, kind):
    tensors, name = stored(dialect), f"{LAYER}.{layer}.{TENSOR_SCALES[dialect]}"
    tensors[name] = change(tensors[name])
    assert findings(capsys, tmp_path, tensors) == [(kind, name)]


def test_a_config_of_another_dialect(capsys, tmp_path):
    config = {"quantization_config": {"quant_method": "modelopt"}}
    assert findings(capsys, tmp_path, stored(CT), config) == [("config_mismatch", "")]


@pytest.mark.parametrize("words", [["inspect"], ["report"], ["convert", "out"]], ids=str)
def test_no_progress_also_hides_the_hubs_bars(tmp_path, words):
    program = (
        "from blockquant import cli; cli.main();"
        "from huggingface_hub import utils; print(utils.are_progress_bars_disabled())"
    )
    arguments = [words[0], "missing", *words[1:], "--no-progress"]
    environment = checkout_environment()
    environment.pop("HF_HUB_DISABLE_PROGRESS_BARS", None)
    command = [sys.executable, "-c", program, *arguments]
    assert subprocess.check_output(command, cwd=tmp_path, env=environment) == b"True\n"
