"""Generated kernels compile without a GPU, and are cached on disk."""

import contextlib
import dataclasses
import os
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import blockquant as bq
from blockquant import Card, Plan, ops
from support.cases import BFLOAT16, FLOAT16, FLOAT32
from support.float_modes import in_mode

X = np.ones((128, 128), BFLOAT16)
HEADER = struct.Struct("8sIiQQQ")  # magic, version, capability, build, source bytes, code hash


def compile_transpose(function=ops.relu, inputs=(X,), card=Card.H100, **options):
    return bq.plan_for(bq.transpose_fused, function, inputs, card=card, prepare=True, **options)


def compile_both_kinds():
    compile_transpose()
    options = {"direction": ("row", "transpose"), "amax": 1.0, "card": Card.H100, "prepare": True}
    bq.plan_for(bq.quantize_fused, ops.relu, [X], "nvfp4:4over6", **options)


def in_new_process(function="compile_transpose", **environment):
    code = f"from gpu import test_jit; test_jit.{function}()"
    paths = [str(Path(__file__).parents[1]), *sys.path]
    environment = os.environ | environment | {"PYTHONPATH": os.pathsep.join(paths)}
    return subprocess.Popen(
        [sys.executable, "-c", code], env=environment, stderr=subprocess.PIPE, text=True
    )


def parts_of(entry):
    """Its source and its machine code."""
    data = entry.read_bytes()
    end = HEADER.size + HEADER.unpack_from(data)[4]
    return data[HEADER.size : end].decode(), data[end:]


@pytest.fixture(scope="module")
def nvrtc():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BLOCKQUANT_CACHE", "")
        try:
            compile_transpose()
        except bq.UnsupportedError as error:
            if "needs NVRTC" not in str(error):
                raise
            pytest.skip(str(error))


@pytest.fixture
def cache(nvrtc, tmp_path, monkeypatch):
    directory = tmp_path / "not yet" / "made"
    monkeypatch.setenv("BLOCKQUANT_CACHE", str(directory))
    return directory


def every_operation(a, b, c, factor):
    chosen = ops.where(a < b, ops.exp(a), ops.tanh(b)) + (a <= c) - (a == c) * (b != c)
    narrow = ops.cast(ops.fma(a, b, c), "bfloat16") / ops.cast(-abs(c), "float16")
    return ops.minimum(chosen, narrow) * ops.maximum(ops.sigmoid(c), factor) + 0.1


# Adjacent but misaligned, broadcast along rows, and strided.
MIXED = (
    np.ones((128, 129), BFLOAT16)[:, 1:],
    np.ones((128, 1), FLOAT16),
    np.ones((128, 128), FLOAT32).T,
    0.5,
)


@pytest.mark.parametrize(
    ("card", "function", "inputs", "plan"),
    [
        (Card.H100, every_operation, MIXED, Plan(kernel="tiles")),
        (Card.A100, ops.geglu, (X, X), None),
        (Card.B200, ops.geglu, (X, X), Plan(kernel="gather")),
    ],
)
def test_transposes_compile(cache, card, function, inputs, plan):
    compile_transpose(function, inputs, card, plan=plan)
    (entry,) = cache.iterdir()
    assert parts_of(entry)[1].startswith(b"\x7fELF")
    assert f"sm{card.capability}" in entry.name


@pytest.mark.parametrize(
    ("card", "recipe", "options", "kernels"),
    [
        (Card.H100, "nvfp4", {"unquantized": True}, 2),
        (Card.H100, "mxfp8", {"direction": ("row", "col"), "dbias": True}, 1),
        (Card.H100, "nvfp4", {"dbias": True, "plan": Plan(tma_load=True)}, 2),
        (Card.A100, "nvfp4:torchao", {"group_rows": [16, 112], "hadamard": "row"}, 2),
        (Card.B200, "mxfp6_e2m3", {"rounding": "stochastic", "dtype": "float32"}, 1),
    ],
)
def test_quantization_compiles(cache, card, recipe, options, kernels):
    bq.plan_for(bq.quantize_fused, ops.reglu, (X, X[0]), recipe, card=card, prepare=True, **options)
    assert [parts_of(entry)[1][:4] for entry in cache.iterdir()] == [b"\x7fELF"] * kernels


def test_consumer_blackwell_loads_by_tma_without_calling_the_driver(cache):
    card, plan = dataclasses.replace(Card.B200, capability=120), Plan(tma_load=True)
    bq.plan_for(bq.transpose_fused, ops.relu, [X], card=card, prepare=True, plan=plan)
    bq.plan_for(bq.quantize_fused, ops.relu, [X], "mxfp8", card=card, prepare=True, plan=plan)
    assert [b"__cuda_syscall" in parts_of(entry)[1] for entry in cache.iterdir()] == [False] * 2


def test_the_key_is_the_program_the_plan_and_the_card(cache):
    def scaled(users_name_for_x, factor):
        return users_name_for_x * factor

    plan = compile_transpose(scaled, (X, 2.0), plan=Plan(tile_cols=128, tma_load=False))
    compile_transpose(lambda x, y: x * y, (np.ones((512, 128), BFLOAT16), 3.0), plan=plan)
    (entry,) = cache.iterdir()
    source, _ = parts_of(entry)
    assert "users_name" not in source
    assert "scaled" not in source
    fields = source.split("BQ_PLAN {")[1].split("}")[0].split(",")
    assert len(fields) == 1 + len(dataclasses.fields(Plan))

    compile_transpose(lambda x, y: x + y, (X, 2.0), plan=plan)
    compile_transpose(scaled, (X, 2.0), plan=plan.replace(threads=64, chunks_per_thread=None))
    compile_transpose(scaled, (X, 2.0), Card.A100, plan=plan)
    assert len(list(cache.iterdir())) == 4


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def test_a_damaged_or_foreign_entry_is_replaced(cache):
    compile_transpose()
    (entry,) = cache.iterdir()
    whole, inode = entry.read_bytes(), entry.stat().st_ino
    compile_transpose()
    assert entry.stat().st_ino == inode, "a sound entry was written again"
    assert HEADER.unpack_from(whole)[:2] == (b"bqcubin\0", 1)
    version, build, source, code = 8, 16, HEADER.size + 9, len(whole) - 100
    for damaged in [
        b"",
        whole[:-1],
        *(flipped(whole, at) for at in (version, build, source, code)),
    ]:
        entry.write_bytes(damaged)
        compile_transpose()
        assert entry.read_bytes() == whole
    entry.chmod(0o666)
    compile_transpose()
    assert entry.stat().st_mode & 0o777 == 0o600


def test_processes_share_the_cache_and_then_need_no_nvrtc(cache):
    for process in [in_new_process() for _ in range(3)]:
        assert (process.communicate()[1], process.returncode) == ("", 0)
    assert len(list(cache.iterdir())) == 1
    process = in_new_process(BLOCKQUANT_NVRTC=str(cache / "missing.so"))
    assert (process.communicate()[1], process.returncode) == ("", 0)


@pytest.mark.slow
@pytest.mark.parametrize("version", ["12.6", "12.8", "12.9"])
def test_nvrtc_of_cuda_12(cache, tmp_path, version):
    """A chosen NVRTC makes entries of its own, which serve where none is chosen."""
    wanted = f"nvidia-cuda-nvrtc-cu12=={version}.*"
    install = [
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--target",
        tmp_path / "site",
        wanted,
    ]
    subprocess.run([sys.executable, *install], check=True)
    (library,) = tmp_path.glob("site/**/libnvrtc.so.12")
    compile_transpose()
    (newest,) = cache.iterdir()
    process = in_new_process("compile_both_kinds", BLOCKQUANT_NVRTC=str(library))
    assert (process.communicate()[1], process.returncode) == ("", 0)
    newest.unlink()
    compile_transpose()
    ending = f"nvrtc{version.replace('.', '0')}.kernel"
    assert [entry.name.endswith(ending) for entry in cache.iterdir()] == [True] * 2


def test_where_the_cache_goes(nvrtc, tmp_path, monkeypatch):
    def entries():
        return sorted(
            str(entry.parent.relative_to(tmp_path)) for entry in tmp_path.rglob("*.kernel")
        )

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    (tmp_path / "file").touch()
    for unusable in ("", str(tmp_path / "file" / "cache")):
        monkeypatch.setenv("BLOCKQUANT_CACHE", unusable)
        compile_transpose()
    assert entries() == []
    monkeypatch.delenv("BLOCKQUANT_CACHE")
    compile_transpose()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    compile_transpose()
    assert entries() == [".cache/blockquant", "xdg/blockquant"]


def test_without_nvrtc_the_error_says_what_to_install(tmp_path):
    process = in_new_process(BLOCKQUANT_NVRTC=str(tmp_path / "missing.so"), BLOCKQUANT_CACHE="")
    message = process.communicate()[1].splitlines()[-1]
    for words in (
        "UnsupportedError",
        "needs NVRTC",
        "missing.so",
        "pip install 'nvidia-cuda-nvrtc",
    ):
        assert words in message


def test_planning_finds_the_pip_package_with_no_array_on_a_gpu():
    if not any(Path(root, "nvidia/cu13/lib/libnvrtc.so.13").exists() for root in sys.path):
        pytest.skip("NVRTC's pip package is not installed")
    process = in_new_process(BLOCKQUANT_NVRTC="", BLOCKQUANT_CACHE="", CUDA_HOME="")
    assert (process.communicate()[1], process.returncode) == ("", 0)


@pytest.mark.parametrize("mode", ["ftz", "up"])
def test_the_code_does_not_depend_on_the_callers_float_mode(nvrtc, tmp_path, monkeypatch, mode):
    """A compiler folds constants, and what it makes is kept for other processes."""

    def function(x):
        return ops.gelu(x + ops.fma(1e-39, 0.7, 1e-40)) * (ops.abs(0.1) / 7 + 3)

    def compiled(folder, context):
        monkeypatch.setenv("BLOCKQUANT_CACHE", str(folder))
        with context:
            bq.plan_for(bq.quantize_fused, function, X, "nvfp4", card=Card.H100, prepare=True)
        return [parts_of(entry) for entry in sorted(folder.iterdir())]

    usual = compiled(tmp_path / "usual", contextlib.nullcontext())
    assert usual and compiled(tmp_path / "odd", in_mode(mode)) == usual
