"""`blockquant vectors`, `explain` and `selftest`."""

import itertools
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import blockquant as bq
import blockquant_spec as spec
from blockquant import selftest
from blockquant._arrays.torch import TorchBackend
from blockquant.cli import main
from support import peers
from support.cases import BFLOAT16


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(command):
        status = main(command.split())
        captured = capsys.readouterr()
        return status, captured.out + captured.err

    return run


def answer(recipe, keep=lambda case: True):
    """What another language would do with v.safetensors."""
    outputs = {}
    for name, x in load_file("v.safetensors").items():
        case, _, field = name.rpartition(".")
        if field == "x" and keep(case):
            q = bq.quantize(x, recipe)
            outputs |= {f"{case}.data": q.data, f"{case}.scales": q.scales}
            if q.tensor_scale is not None:
                outputs[f"{case}.tensor_scale"] = q.tensor_scale
    return outputs


def test_the_vectors_have_the_documented_layout(run):
    command = "vectors v.safetensors --recipe nvfp4:torchao --dtype bfloat16 --scale-layout 128x4"
    assert run(command)[0] == 0
    with safe_open("v.safetensors", "numpy") as file:
        assert file.metadata() == {
            "format": "blockquant-vectors",
            "version": "1",
            "recipe": "nvfp4:torchao",
            "direction": "row",
            "scale_layout": "128x4",
            "tensor_scale_kind": "decode",
        }
    arrays = load_file("v.safetensors")
    q = bq.quantize(arrays["tail_bfloat16.x"], "nvfp4:torchao", scale_layout="128x4")
    np.testing.assert_array_equal(arrays["tail_bfloat16.data"], q.data, strict=True)
    np.testing.assert_array_equal(arrays["tail_bfloat16.scales"], q.scales, strict=True)
    assert arrays["tail_bfloat16.tensor_scale"].tolist() == [q.tensor_scale]
    assert run("explain v.safetensors --strict")[0] == 0

    status, text = run(command)
    assert status == 2 and "--force" in text
    assert run(f"{command} --force")[0] == 0


def test_exit_status_and_json(run):
    run("vectors v.safetensors --recipe nvfp4 --dtype float32")
    save_file(answer("nvfp4"), "right.safetensors")
    np.savez("other.npz", **answer("nvfp4:modelopt"))
    np.savez_compressed("some.npz", **answer("nvfp4", lambda case: "tail" not in case))
    assert run("explain right.safetensors --vectors v.safetensors --strict")[0] == 0
    assert run("explain some.npz --vectors v.safetensors")[0] == 0
    status, text = run("explain some.npz --vectors v.safetensors --strict")
    assert status == 1 and "tail_float32: not in some.npz" in text
    status, text = run("explain other.npz --vectors v.safetensors --json")
    report = json.loads(text)
    assert (status, report["version"], report["matches"]) == (1, 1, False)
    assert report["recipes"] == ["nvfp4:modelopt"]
    assert run("explain other.npz --vectors v.safetensors --recipe nvfp4:modelopt")[0] == 0


def test_vectors_with_a_tensor_scale_for_each_row(run):
    run("vectors v.safetensors --recipe nvfp4_per_row:4over6 --dtype bfloat16")
    assert load_file("v.safetensors")["tail_bfloat16.tensor_scale"].shape == (33,)
    save_file(answer("nvfp4_per_row:4over6"), "right.safetensors")
    np.savez("whole.npz", **answer("nvfp4:4over6"))
    assert run("explain right.safetensors --vectors v.safetensors --strict")[0] == 0
    status, text = run("explain whole.npz --vectors v.safetensors")
    assert status == 1 and "one tensor scale for the whole tensor" in text


def test_vectors_with_an_importance(run):
    run("vectors v.safetensors --recipe mxfp4:search --dtype bfloat16 --importance")
    assert load_file("v.safetensors")["tail_bfloat16.importance"].shape == (70,)
    assert run("explain v.safetensors --strict")[0] == 0
    np.savez("unweighted.npz", **answer("mxfp4:search"))
    status, text = run("explain unweighted.npz --vectors v.safetensors")
    assert status == 1 and "ignores the importance" in text
    status, text = run("vectors w.safetensors --recipe mxfp4 --importance")
    assert status == 2 and "mxfp4 does not search" in text


@pytest.fixture
def tensor():
    x = np.random.default_rng(0).standard_normal((300, 256)).astype(BFLOAT16)
    q = spec.quantize(x, "mxfp8")
    return {"x": x, "data": q.data, "scales": q.scales}


def test_one_tensor_as_numpy_and_torch_save_it(run, tensor):
    np.savez("one.npz", **tensor)
    assert run("explain one.npz --recipe mxfp8")[0] == 0
    torch, saver = peers.require("torch"), peers.require("safetensors.torch")
    typed = {name: peers.tensor(array) for name, array in tensor.items()}
    typed["data"] = typed["data"].view(torch.float8_e4m3fn)
    typed["scales"] = typed["scales"].view(torch.float8_e8m0fnu)
    saver.save_file(typed, "one.safetensors", {"format": "pt"})
    assert run("explain one.safetensors --recipe mxfp8")[0] == 0
    torch.save(typed, "one.pt")
    assert "is a pickle" in run("explain one.pt --recipe mxfp8")[1]


def test_the_map_shows_where(run, tensor):
    image = pytest.importorskip("matplotlib.image")
    tensor["data"][256:] = 0
    np.savez("one.npz", **tensor)
    status, text = run("explain one.npz --recipe mxfp8 --map map.png")
    assert status == 1 and "rows 256 to 299" in text
    pixels = np.round(image.imread("map.png")[..., :3] * 255)
    is_blue = (pixels == (0x00, 0x72, 0xB2)).all(axis=2).mean(axis=1) > 0.5
    is_grey = (pixels == 0xF0).all(axis=2).mean(axis=1) > 0.5
    assert is_blue.argmax() > np.flatnonzero(is_grey)[-1]
    assert is_blue.sum() / is_grey.sum() == pytest.approx(44 / 256, abs=0.01)


def truncated(path, save):
    save()
    with open(path, "r+b") as file:
        file.truncate(3000)


def pickled(tensor):
    with open("f.npz", "wb") as file:
        pickle.dump(tensor, file)


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda t: None, "f.npz: No such file"),
        (pickled, "f.npz is a pickle"),
        (lambda t: np.savez("f", **t | {"data": np.array([{}])}), "f.npz is a pickle"),
        (lambda t: truncated("f.npz", lambda: np.savez("f", **t)), "not a valid npz file"),
        (lambda t: truncated("f.npz", lambda: save_file(t, "f.npz")), "is truncated"),
        (lambda t: np.savez("f", *t.values()), "holds 'arr_0', 'arr_1', 'arr_2'; expected"),
        (lambda t: np.savez("f", x=t["x"], data=t["data"]), "f.npz has no scales"),
        (lambda t: np.savez("f", data=t["data"]), "has no x; give the inputs with --vectors"),
        (lambda t: np.savez("f", **t | {"x": np.ones((2, 2))}), "float64; expected float32"),
        (lambda t: np.savez("f", **t | {"data": t["data"][1:]}), "expected (300, 256) bytes"),
        (lambda t: save_file(t | {"data": t["data"].view("i4")}, "f.npz"), "data is I32; expected"),
        (
            lambda t: save_file(t, "f.npz", {"format": "blockquant-vectors", "version": "2"}),
            "version '2'; expected '1'",
        ),
    ],
)
def test_bad_files_get_one_line(run, tensor, write, words):
    write(tensor)
    status, text = run("explain f.npz --recipe mxfp8")
    assert status == 2 and words in text and text.count("\n") == 1


@pytest.fixture
def few_cases(monkeypatch):
    """A sample of each op's cases: the other tests hold the kernels to far more."""
    for op, cases in selftest.CASES.items():
        step = {"quantize": 41, "dequantize": 7}.get(op, 1)
        sample = cases._replace(
            sweep=lambda c=cases, s=step: itertools.islice(c.sweep(), 0, None, s)
        )
        monkeypatch.setitem(selftest.CASES, op, sample)


def test_selftest_covers_every_kernel(run, few_cases):
    status, text = run("selftest --json --device cpu")
    results = {row["kernel"]: row["status"] for row in json.loads(text)["kernels"]}
    assert status == 0 and results == {
        kernel.name: "passed" if kernel.runnable else "cannot run here"
        for kernel in bq.kernels()
        if kernel.backend == "cpu"
    }


def test_selftest_through_a_framework(few_cases, monkeypatch):
    peers.require("torch")
    monkeypatch.setattr(selftest, "open_device", lambda *_: TorchBackend())
    on_gpus = selftest.CASES.keys() - selftest.integer_products.CASES.keys()
    portable = [k for k in bq.kernels() if k.op in on_gpus and k.name.endswith("_portable")]
    assert {outcome.status for outcome in selftest.check_kernels(portable)} == {"passed"}


def test_selftest_needs_no_test_packages():
    blocked = "import sys; sys.modules.update(pytest=None, hypothesis=None, torch=None)"
    code = f"{blocked}; sys.path[:0] = {sys.path!r}; from blockquant.cli import main; exit(main())"
    command = [sys.executable, "-c", code, "selftest", "--kernel", "amax_portable"]
    assert "1 passed" in subprocess.run(command, check=True, capture_output=True, text=True).stdout


def test_selftest_fails_a_kernel_that_leaves_bytes_unwritten(run, monkeypatch):
    real = bq.convert_scales
    monkeypatch.setattr(bq, "convert_scales", lambda q, layout, out=None: out or real(q, layout))
    status, text = run("selftest --kernel convert_scales_portable")
    assert status == 1 and "FAILED" in text and "of result.data differ" in text


def test_selftest_does_not_pass_what_it_did_not_check(run, monkeypatch):
    monkeypatch.setitem(selftest.CASES, "amax", selftest.OpCases({}))
    monkeypatch.delitem(selftest.CASES, "dequantize")
    status, text = run("selftest --kernel amax_portable --kernel dequantize_portable")
    assert status == 2 and "took none of the cases" in text and "no cases exist for op" in text
    assert run("selftest --kernel nothing")[0] == 2


def test_selftest_says_why_a_gpu_was_not_checked(monkeypatch):
    def no_framework(*_):
        raise bq.UnsupportedError("needs a CUDA build of torch or cupy")

    monkeypatch.setattr(selftest, "open_device", no_framework)
    (outcome,) = selftest.check_kernels([bq.Kernel("amax_cuda", "amax", "cuda", True, "", "")])
    assert (outcome.status, outcome.detail) == (
        "NOT CHECKED",
        "needs a CUDA build of torch or cupy",
    )
