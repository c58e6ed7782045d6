"""Version 1 of each stored format, written out. Users hold such files, so these are never edited.

The text of a program is in test_program_text.py, and the kernel cache in test_compilation.py.
"""

import json

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

import blockquant as bq
from blockquant import checkpoints
from support import models
from support.models import command


def printed(capsys, *arguments, status=0):
    result = command(capsys, *arguments, "--json")
    assert result[0] == status, result
    return json.loads(result[1])


def assert_has(document, **types):
    """A version may gain keys."""
    assert {key: type(document.get(key, KeyError())) for key in types} == types


def test_4_bit_weights_are_read(tmp_path):
    data, scales, zeros = np.zeros((1, 2, 32, 4), "u1"), *np.zeros((2, 1, 1, 32, 1), "f4")
    data[0, :, :2] = [
        [[0x10, 0x32, 0x54, 0x76], [0xBA, 0xDC, 0xFE, 0x10]],
        [[0x98, 0, 0, 0], [0x32, 0, 0, 0]],
    ]
    scales[0, 0, :2, 0], zeros[0, 0, :2, 0] = [0.5, 2], [8, 1.5]
    header = {"format": "blockquant.int4", "version": 1, "shape": [2, 10], "group_size": 32}
    np.savez(tmp_path / "w.npz", **header, data=data, scales=scales, zeros=zeros)
    weights = bq.Int4Weights.load(tmp_path / "w.npz")
    values = [
        [-4, -3.5, -3, -2.5, -2, -1.5, -1, -0.5, 0, 0.5],
        [17, 19, 21, 23, 25, 27, -3, -1, 1, 3],
    ]
    assert bq.dequantize_int4(weights).tolist() == values
    assert bq.matmul_int4(np.full(10, 32767, "f4"), weights).tolist() == [
        -17.5 * 32767,
        132 * 32767,
    ]


def vectors(path, first_byte):
    tensors = {
        "normal_float32.x": np.float32([[0.5, 1, -3, 6] + [0] * 12]),
        "normal_float32.data": np.uint8([[first_byte, 0x7D] + [0] * 6]),
        "normal_float32.scales": np.uint8([[0x7E]]),
        "normal_float32.tensor_scale": np.float32([6]),
    }
    metadata = {
        "format": "blockquant-vectors",
        "version": "1",
        "recipe": "nvfp4",
        "direction": "row",
        "scale_layout": "linear",
        "tensor_scale_kind": "amax",
    }
    save_file(tensors, path, metadata)
    return path


def test_vectors_are_read(capsys, tmp_path):
    report = printed(capsys, "explain", vectors(tmp_path / "v.safetensors", 0x21), "--strict")
    assert (report["recipe"], report["matches"], report["codes"]) == ("nvfp4", True, 16)


def test_the_json_of_explain(capsys, tmp_path):
    report = printed(capsys, "explain", vectors(tmp_path / "v.safetensors", 0x25), status=1)
    assert (report["version"], report["differences"]) == (1, ["unexplained"])
    assert_has(report, matches=bool, recipe=str, recipes=list, nearest=str, scale_layout=str)
    assert_has(report, codes=int, scales=int, differing_codes=int, differing_scales=int)
    assert_has(report, clusters=list, edge_cases=dict, refusals=dict, notes=list)
    assert_has(report["departures"][0], name=str, detail=str)
    block = report["reproducer"]
    assert_has(block, case=str, dtype=str, place=str, line=int, block=int, step=str, detail=str)
    assert_has(block, amax=float, tensor_amax=float, expected_scale=int, observed_scale=int)
    assert [block[key][0] for key in ("inputs", "expected_codes", "observed_codes")] == [0.5, 1, 5]


@pytest.fixture
def model(tmp_path):
    weights = np.linspace(-1, 1, 64, dtype=np.float32).reshape(2, 32)
    return models.save(tmp_path / "model", {"up_proj.weight": weights})


def test_the_json_of_report(capsys, model):
    report = printed(capsys, "report", model, "--recipe=mxfp4")
    assert report["version"] == 1
    assert_has(report, model=str, device=str, threads=int, non_finite=list)
    (layer,) = report["layers"]
    assert (layer["name"], layer["shape"], layer["dtype"]) == ("up_proj.weight", [2, 32], "float32")
    for figures in (report["recipes"]["mxfp4"], layer["recipes"]["mxfp4"]):
        assert_has(figures, snr_db=float, gb_per_s=float, kernel=str, matches_spec=bool)
        assert_has(figures, input_bytes=int, output_bytes=int, checked_rows=int)


def test_the_json_of_inspect(capsys, tmp_path):
    tensors = {"a.weight_packed": np.zeros((1, 16), "u1"), "a.weight_scale": np.uint8([[0xFF]])}
    report = printed(capsys, "inspect", models.save(tmp_path / "model", tensors), status=1)
    assert (report["version"], report["formats"]) == (1, {"mxfp4": 1})
    assert_has(report, dialect=str, other_tensors=int, shards=int, nbytes=int)
    assert_has(report["findings"][0], kind=str, file=str, tensor=str, message=str)


def test_the_json_of_selftest(capsys):
    report = printed(capsys, "selftest", "--kernel=amax_portable")
    assert (report["version"], report["blockquant"]) == (1, bq.__version__)
    assert_has(report, cpu=str)
    assert "no_cuda" in report
    assert_has(report["kernels"][0], kernel=str, status=str, cases=int, detail=str)


def test_a_shards_provenance(model, tmp_path):
    checkpoints.convert(model, tmp_path / "out", recipe="mxfp4:ocp")
    with safe_open(tmp_path / "out" / "model.safetensors", "numpy") as file:
        provenance = json.loads(file.metadata()["blockquant"])
    fields = [provenance[key] for key in ("version", "blockquant", "action", "recipe")]
    assert fields == [1, bq.__version__, "quantized", "mxfp4:ocp"]


def test_a_composed_recipe_in_a_saved_graph():
    pytest.importorskip("torch")
    from blockquant.torch.schema import recipe_from, recipe_text

    text = (
        "1;element=E2M1,block=32,scale_rule=even1,square=False,tensor_rule=None,apply=x*m,"
        "min_scale=0.0,zero_scale=keep,ties=away,zero_sign=keep,work_dtype=float32,"
        "non_finite=nan_block;mine;1"
    )
    recipe = bq.recipe("mxfp4").replace(name="mine;1", scale_rule="even1", ties="away")
    assert recipe_from(text) == recipe == recipe_from(recipe_text(recipe))
    assert recipe_from(text.replace(",non_finite=nan_block", "")) == recipe
    for changed, message in (
        (f"2{text[1:]}", "version is '2'"),
        (text.replace("ties", "tie"), "field is 'tie'"),
    ):
        with pytest.raises(ValueError, match=message):
            recipe_from(changed)
