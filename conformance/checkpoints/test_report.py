"""`blockquant report` and `blockquant info`."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import blockquant as bq
import blockquant_spec as spec
from blockquant._io import tensor_files
from blockquant.checkpoints import convert
from blockquant.checkpoints.layers import is_finite
from blockquant.cli import measurement
from blockquant.dispatch import cuda_unsupported_reason
from support import models
from support.models import command, refusal
from support.paths import run_python


@pytest.fixture
def model(tmp_path):
    return models.save(tmp_path / "model", *models.llama(layers=1), shards=2)


def report(capsys, *arguments, status=0):
    result = command(capsys, "report", "--json", *arguments)
    assert result[0] == status, result[2]
    return json.loads(result[1])


def snr_db(x, recipe):
    wide = x.astype(np.float64)
    error = spec.dequantize(spec.quantize(x, recipe)) - wide
    return 10 * np.log10(np.sum(wide**2) / np.sum(error**2))


@pytest.mark.parametrize("dtype", [np.float32, models.BF16, np.float16])
def test_figures_are_the_specs(capsys, tmp_path, device, dtype, monkeypatch):
    monkeypatch.setattr(measurement, "_CHUNK_ELEMENTS", 1000)
    x = np.random.default_rng(1).standard_normal((300, 77)).astype(dtype)
    others = {"bias": x[0], "steps": np.arange(4).reshape(2, 2), "fp8": x.astype(models.F8)}
    save_file({"w": x, "empty": x[:0], **others}, tmp_path / "w.safetensors")
    recipes = ("nvfp4", "mxfp4", "mxfp8", "nvfp4_2d", "fp8_128x128", "nvfp4:compressed-tensors")
    recipes += ("nvfp4_per_row", "nvfp4_2d:4over6", "mxfp4:search")
    flags = [f"--recipe={name}" for name in recipes]
    result = report(capsys, tmp_path / "w.safetensors", *flags, "--device", device.name)
    (layer,) = result["layers"]
    assert (result["version"], layer["name"], layer["shape"]) == (1, "w", [300, 77])
    for name in recipes:
        figures = layer["recipes"][name]
        assert figures["snr_db"] == pytest.approx(snr_db(x, name), abs=1e-4)
        assert figures["output_bytes"] == spec.quantize(x, name).nbytes
        assert figures["kernel"] in [kernel.name for kernel in device.kernels("quantize")]
        assert figures["matches_spec"] and 16 <= figures["checked_rows"] < 300


@pytest.mark.parametrize("framework", ["torch", "cupy"])
def test_either_framework_holds_the_gpus_arrays(capsys, model, gpu, framework):
    pytest.importorskip(framework, reason=f"this GPU test needs {framework}")
    on_gpu = report(capsys, model, "--check-all", "--device=cuda", "--framework", framework)
    assert on_gpu["device"] == "cuda:0"
    for name, figures in report(capsys, model)["recipes"].items():
        assert on_gpu["recipes"][name]["snr_db"] == figures["snr_db"]


@pytest.mark.parametrize("part", ["data", "scales", "tensor_scale"])
def test_a_wrong_byte_is_caught(capsys, model, monkeypatch, part):
    def faulty(x, recipe, **options):
        q = bq.quantize(x, recipe, **options)
        array = getattr(q, part).reshape(len(x) if part != "tensor_scale" else 1, -1)
        array.view(np.uint8)[min(1, len(array) - 1), 0] ^= 1
        return q

    monkeypatch.setattr(measurement, "quantize", faulty)
    arguments = (model, "--recipe=nvfp4", "--include=o_proj")
    sampled = report(capsys, *arguments, status=int(part == "tensor_scale"))
    assert sampled["recipes"]["nvfp4"]["checked_rows"] == 16
    status, out, _ = command(capsys, "report", *arguments, "--check-all")
    assert status == 1 and "BYTES DIFFER" in out


def test_the_demo_prints_each_recipe_under_a_progress_bar(capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    status, out, err = command(capsys, "report", "--demo", "--include=normal")
    assert status == 0 and "0%|" in err
    rows = {line.split()[0]: line.split() for line in out.splitlines() if "same bytes" in line}
    assert {name: (round(float(row[1])), row[4]) for name, row in rows.items()} == {
        "nvfp4": (20, "4.50"),
        "mxfp4": (19, "4.25"),
        "mxfp8": (32, "8.25"),
    }


def test_exact_huge_and_non_finite_matrices(capsys, tmp_path):
    x = np.random.default_rng(2).standard_normal((4, 32), np.float32)
    tensors = {"zeros": x * 0, "huge": x * 1e37, "nan": np.where(x > 1, np.nan, x)}
    save_file(tensors | {"-inf": np.where(x > 1, -np.inf, x)}, tmp_path / "w.safetensors")
    result = report(capsys, tmp_path / "w.safetensors", status=1)
    snr = {layer["name"]: layer["recipes"]["mxfp8"]["snr_db"] for layer in result["layers"]}
    assert snr == {"zeros": None, "huge": pytest.approx(snr_db(tensors["huge"], "mxfp8"))}
    assert result["non_finite"] == ["-inf", "nan"]


@pytest.mark.parametrize("dtype", [models.BF16, np.float16])
def test_is_finite_on_every_pattern(dtype):
    x = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    finite = np.isfinite(x.astype(np.float32))
    assert is_finite(x[finite])
    assert not any(is_finite(value) for value in x[~finite].reshape(-1, 1))


def test_names_stay_text_in_the_table_and_the_plot(capsys, tmp_path):
    matplotlib = pytest.importorskip("matplotlib")
    x = np.random.default_rng(3).standard_normal((4, 32), np.float32)
    save_file({"$\\bad{<b>$\x1b[2J": x, "zeros": x * 0}, tmp_path / "w.safetensors")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        plot = tmp_path / "plot.svg"
        status, out, _ = command(capsys, "report", tmp_path / "w.safetensors", "--plot", plot)
    assert status == 0 and "$\\bad{<b>$\\x1b[2J" in out
    assert all(text in plot.read_text() for text in ("$\\bad{&lt;b&gt;$", "nvfp4", "mxfp8"))


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--recipe=nvfp8", "did you mean"),
        ("--device=gpu", "expected 'cpu', 'cuda' or 'cuda:N'"),
        ("--device=cuda:99", "cuda:99"),
        ("--plot=plot.bmp", ".png"),
        ("--plot=missing/plot.png", "not a writable folder"),
        ("--include=nothing", "matches no tensor"),
        ("--include=re:(", "not a valid regex"),
        ("--exclude=*", "leave none"),
    ],
)
def test_bad_options(capsys, model, option, message):
    assert message in refusal(capsys, "report", model, option)


def test_info_lists_every_kernel_and_recipe():
    result = run_python("-m", "blockquant", "info")
    assert result.returncode == 0 and (cuda_unsupported_reason() or "ready") in result.stdout
    rows = {line.split()[0]: line for line in result.stdout.splitlines() if line}
    for kernel in bq.kernels():
        assert rows[kernel.name].endswith(kernel.reason or "yes")
    assert set(result.stdout.replace(",", " ").split()) >= set(bq.RECIPES)


def test_weights_that_are_already_quantized_are_counted(capsys, tmp_path, model):
    tensors = models.quantized(models.load(model), "nvfp4:modelopt", "modelopt")
    status, _, err = command(capsys, "report", models.save(tmp_path / "quantized", tensors))
    assert status == 0 and "left out 7 quantized weights" in err
    assert "left out" not in command(capsys, "report", model)[2]


def test_the_report_says_what_convert_would_write(capsys, tmp_path, model):
    flags = ["--recipe=nvfp4", "--recipe=mxfp4:ocp", "--recipe=nvfp4_2d", "--exclude=o_proj"]
    forecasts = report(capsys, model, *flags)["convert"]
    text = command(capsys, "report", model, *flags)[1]
    for name in ("nvfp4", "mxfp4:ocp"):
        done = convert(model, tmp_path / name, recipe=name, exclude=["o_proj"])
        wanted = {"recipe": done.recipe, "layers": 6, "written_bytes": done.written_bytes}
        assert forecasts[name] == wanted | {"refusal": None}
        assert f"{done.written_bytes / 1000:.1f} kB, with 6 layers in {done.recipe}" in text
    assert "cannot store" in forecasts["nvfp4_2d"]["refusal"]


def test_the_summary_and_the_worst_layers_come_first(capsys, tmp_path):
    source = models.save(tmp_path / "model", *models.llama(layers=4))
    layers = report(capsys, source, "--recipe=mxfp4")["layers"]
    worst = sorted(layers, key=lambda layer: layer["recipes"]["mxfp4"]["snr_db"])[:10]
    for flags, wanted in (([], worst), (["--all-layers"], layers)):
        lines = command(capsys, "report", source, "--recipe=mxfp4", *flags)[1].splitlines()
        assert "30 matrices" in lines[0] and "same bytes" in lines[3]
        listed = [line.split()[0] for line in lines if ".weight " in line]
        assert listed == [layer["name"] for layer in wanted]


def test_a_header_is_parsed_once(capsys, tmp_path, monkeypatch):
    save_file({f"{n}.weight": np.ones((1, 32), "f4") for n in range(50)}, tmp_path / "w")
    opened, safe_open = [], tensor_files.safe_open
    monkeypatch.setattr(tensor_files, "safe_open", lambda *a: opened.append(a) or safe_open(*a))
    assert len(report(capsys, tmp_path / "w")["layers"]) == 50 and len(opened) == 1
