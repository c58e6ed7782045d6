"""Nothing is lost: bad input gets one line, and the destination is whole or absent."""

import fcntl
import json
import pickle
import resource
import signal
import zipfile
from itertools import count

import numpy as np
import pytest

from blockquant.checkpoints import convert
from blockquant.checkpoints.staging import Staging
from support import models
from support.models import command, files_in, refusal
from support.paths import run_python

SHARD, INDEX = "model-00002-of-00003.safetensors", "model.safetensors.index.json"


@pytest.fixture
def source(tmp_path):
    return models.save(tmp_path / "source", *models.llama(layers=1), shards=3)


def assert_refused(capsys, source, *words, options=(), destination=None):
    """Nothing in or beside the source has changed afterwards."""
    root = source.parent
    before = files_in(root), sorted(root.rglob("*"))
    message = refusal(capsys, "convert", source, destination or root / "out", *options)
    assert all(word in message for word in words), message
    assert (files_in(root), sorted(root.rglob("*"))) == before


@pytest.mark.parametrize("length", [0, 5, 8, 30, 400, -1])
def test_a_truncated_shard(capsys, source, length):
    (source / SHARD).write_bytes((source / SHARD).read_bytes()[:length])
    assert_refused(capsys, source, SHARD, "truncated")
    assert "truncated" in refusal(capsys, "inspect", source)
    assert "truncated" in refusal(capsys, "report", source / SHARD)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (pickle.dumps({"weights": list(range(50))}), "is a pickle"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"<!doctype html><title>Not found</title>", "not a safetensors file"),
        (b"\x09\0\0\0\0\0\0\0" + b'{"a": 1 }', "not valid safetensors"),
    ],
)
def test_a_shard_that_is_something_else(capsys, source, content, cause):
    (source / SHARD).write_bytes(content)
    assert_refused(capsys, source, SHARD, cause)


def test_a_pickle_checkpoint(capsys, tmp_path):
    (tmp_path / "model").mkdir()
    assert_refused(capsys, tmp_path / "model", "no safetensors file")
    with zipfile.ZipFile(tmp_path / "model" / "pytorch_model.bin", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))
    for path in (tmp_path / "model", tmp_path / "model" / "pytorch_model.bin"):
        assert_refused(capsys, path, "pytorch_model.bin is a pickle")


@pytest.mark.parametrize("indexed", [True, False])
def test_a_missing_shard(capsys, source, indexed):
    (source / SHARD).unlink()
    if not indexed:
        (source / INDEX).unlink()
    assert_refused(capsys, source, f"{SHARD} is missing")


@pytest.mark.parametrize(
    ("shard", "cause"),
    [
        ("../outside.safetensors", "outside the folder"),
        ("{parent}/outside.safetensors", "outside the folder"),
        ("sub/../../outside.safetensors", "outside the folder"),
        (None, "expected a file name"),
        (SHARD, "lacks extra.weight"),
    ],
)
def test_an_index_that_points_astray(capsys, source, shard, cause):
    (source.parent / "outside.safetensors").write_bytes((source / SHARD).read_bytes())
    index = models.config_of(source, INDEX)
    index["weight_map"]["extra.weight"] = shard and shard.format(parent=source.parent)
    (source / INDEX).write_text(json.dumps(index))
    assert_refused(capsys, source, INDEX, cause)


@pytest.mark.parametrize("name", ["config.json", INDEX])
@pytest.mark.parametrize("content", [b"", b"[1]", b'{"a": 1,}', b"\xff\xfe\xfd"])
def test_bad_json(capsys, source, name, content):
    (source / name).write_bytes(content)
    assert_refused(capsys, source, name, "JSON")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_people_save_it(source, tmp_path, encoding):
    convert(source, tmp_path / "clean")
    for name in ("config.json", INDEX):
        text = (source / name).read_text() + "\n"
        (source / name).write_bytes(text.replace("\n", "\r\n").encode(encoding))
    (source / f"._{SHARD}").write_bytes(b"\0\5\x16\7")
    convert(source, tmp_path / "saved")
    assert files_in(tmp_path / "saved") == files_in(tmp_path / "clean")


@pytest.mark.parametrize("recipe", ["nvfp4", "mxfp4", "mxfp8"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", ["model.layers.0.self_attn.v_proj.weight", "model.norm.weight"])
def test_non_finite_weights(capsys, tmp_path, device, name, value, recipe):
    tensors, config = models.llama(layers=1)
    tensors[name].reshape(-1)[-1] = value
    source = models.save(tmp_path / "source", tensors, config, shards=3)
    file = models.config_of(source, INDEX)["weight_map"][name]
    options = ["--recipe", recipe, "--device", device.name]
    assert_refused(capsys, source, f"{file}: {name} holds NaN or Inf", options=options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--recipe=mxfp4 --to=modelopt", "modelopt cannot store"),
        ("--recipe=nvfp4:modelopt", "compressed-tensors cannot store"),
        ("--recipe=mxfp8_2d", "compressed-tensors cannot store"),
        ("--recipe=nvpf4", "did you mean 'nvfp4'"),
        ("--to=dense", "no quantized layer"),
        ("--to=dense --recipe=nvfp4", "a recipe was given"),
        ("--dtype=float16", "a dtype was given"),
        ("--exclude=donw_proj", "matches no tensor"),
        ("--include=embed_tokens", "no linear weight"),
    ],
)
def test_bad_options(capsys, source, options, cause):
    assert_refused(capsys, source, cause, options=options.split())


@pytest.mark.parametrize(
    ("options", "cause"),
    [("", "already a compressed-tensors"), ("--recipe=nvfp4", "already a compressed-tensors")],
)
def test_a_conversion_that_would_change_nothing(capsys, source, options, cause):
    convert(source, source.parent / "packed")
    assert_refused(capsys, source.parent / "packed", cause, options=options.split())


@pytest.mark.parametrize(
    ("extra", "section", "cause"),
    [
        ({"a.weight": np.ones((2, 32), models.F8)}, None, "a.weight (F8_E4M3"),
        ({"a.weight_scale": np.ones((2, 2), models.F8)}, None, "not part of a complete"),
        ({"a.pre_quant_scale": np.ones(2, "f4")}, None, "a.pre_quant_scale"),
        ({}, {"quant_method": "hqq"}, "quant_method 'hqq'"),
        ({}, "int4", "expected an object"),
    ],
)
def test_other_schemes_are_not_misread(capsys, tmp_path, extra, section, cause):
    tensors, config = models.llama(layers=1)
    config["quantization_config"] = section
    assert_refused(capsys, models.save(tmp_path / "source", tensors | extra, config), cause)


def test_a_mistyped_path_is_not_taken_for_a_hub_name(capsys, source, monkeypatch):
    monkeypatch.chdir(source.parent)
    monkeypatch.setattr("blockquant.checkpoints.hub.download", pytest.fail)
    for name in ("missing", "source/missing", "./a/b", "a/b/c", "a/b.safetensors"):
        assert "does not exist" in refusal(capsys, "convert", name, "out")
    assert "is empty" in refusal(capsys, "convert", "", "out")


def test_an_existing_destination_needs_force(capsys, source, tmp_path):
    convert(source, tmp_path / "wanted")
    convert(source, tmp_path / "out", recipe="mxfp4")
    assert_refused(capsys, source, "out already exists; --force replaces it")
    assert_refused(capsys, source, "no quantized layer", options=["--force", "--to=dense"])
    assert command(capsys, "convert", source, tmp_path / "out", "--force")[0] == 0
    assert files_in(tmp_path / "out") == files_in(tmp_path / "wanted")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "source", "wanted"]


@pytest.mark.parametrize("options", [[], ["--force"]])
@pytest.mark.parametrize(
    ("weights", "other"),
    [
        (None, "thesis.tex"),
        (None, "config.json"),
        (None, "llama/model.safetensors"),
        ("lora.safetensors", "README.md"),
        ("model.safetensors", "thesis.tex"),
        ("converted", "other.safetensors"),
        ("converted", "runs/results.csv"),
        ("converted", ".git/HEAD"),
    ],
)
def test_only_a_checkpoint_is_ever_replaced(capsys, source, tmp_path, weights, other, options):
    out = tmp_path / "out"
    if weights == "converted":
        convert(source, out)
    (out / other).parent.mkdir(parents=True, exist_ok=True)
    (out / other).write_text("mine")
    if weights and weights != "converted":
        (out / weights).write_bytes((source / SHARD).read_bytes())
    words = "replaces only a checkpoint" if options else "already exists; name a new"
    assert_refused(capsys, source, words, options=options)


@pytest.mark.parametrize("name", ["config.json", "notes.txt"])
def test_force_spares_the_files_beside_a_lone_source(capsys, tmp_path, name):
    folder = models.save(tmp_path / "m", *models.llama(layers=1))
    (folder / "notes.txt").write_text("mine")
    lone, options = folder / "model.safetensors", {"destination": folder / name}
    assert_refused(capsys, lone, "is not a safetensors file", options=["--force"], **options)


def test_force_replaces_an_empty_folder_and_any_checkpoint(source, tmp_path):
    (source / "1_Pooling").mkdir()
    (source / "1_Pooling" / "config.json").write_text("{}")
    convert(source, tmp_path / "converted")
    wanted = files_in(tmp_path / "converted")
    (tmp_path / "empty").mkdir()
    (models.save(tmp_path / "saved", *models.llama(), shards=2) / "tokenizer.json").touch()
    for name in ("empty", "saved", "converted"):
        convert(source, tmp_path / name, force=True)
        assert files_in(tmp_path / name) == wanted


def test_files_that_arrive_in_the_destination_meanwhile_are_kept(source, tmp_path):
    (tmp_path / "out").mkdir()
    with pytest.raises(ValueError, match=r"holds thesis\.tex"):
        thesis = tmp_path / "out" / "thesis.tex"
        convert(source, tmp_path / "out", force=True, progress=lambda *_: thesis.touch())
    assert files_in(tmp_path / "out") == {"thesis.tex": b""}


@pytest.mark.parametrize("name", ["source", "source/sub", f"source/{SHARD}", ".", "link", "blobs"])
def test_force_never_reaches_the_source(capsys, source, tmp_path, name):
    (tmp_path / "link").symlink_to(source)
    if name == "blobs":
        (tmp_path / name).mkdir()
        (source / SHARD).symlink_to((source / SHARD).rename(tmp_path / name / "1"))
    assert_refused(capsys, source, "the source", options=["--force"], destination=tmp_path / name)


def test_two_conversions_cannot_share_a_destination(capsys, source, tmp_path):
    other = Staging(tmp_path / "out", force=False)
    other.open()
    assert_refused(capsys, source, "another conversion")
    other.close()


@pytest.mark.parametrize("is_taken_again", [False, True])
def test_a_lock_on_a_file_that_its_holder_removed_does_not_count(
    monkeypatch, tmp_path, is_taken_again
):
    """The holder leaves between another's opening of the lock file and its locking of it."""
    holder, late, third = (Staging(tmp_path / "out", force=False) for _ in range(3))
    flock = fcntl.flock

    def after_the_holder_has_left(*arguments):
        monkeypatch.setattr(fcntl, "flock", flock)
        holder.close()
        if is_taken_again:
            third.open()
        flock(*arguments)

    holder.open()
    monkeypatch.setattr(fcntl, "flock", after_the_holder_has_left)
    if not is_taken_again:
        late.open()
    with pytest.raises(ValueError, match="another conversion"):
        (late if is_taken_again else third).open()
    (third if is_taken_again else late).close()
    assert not list(tmp_path.iterdir())


def test_a_full_disk_keeps_the_old_destination(source, tmp_path):
    convert(source, tmp_path / "out", recipe="mxfp4")
    before = files_in(tmp_path)
    result = run_python(
        *(
            "-B",
            "-m",
            "blockquant",
            "convert",
            source,
            tmp_path / "out",
            "--force",
            "--no-progress",
        ),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000)),
    )
    assert result.returncode == 2
    shard = tmp_path / "out" / "model-00001-of-00003.safetensors"
    assert result.stderr == f"blockquant convert: {shard}: File too large\n"
    assert files_in(tmp_path) == before


# Signals itself just before the nth time that it syncs or renames a file.
INTERRUPTED = """if True:
    import os, sys
    from blockquant.cli import main
    number, remaining = map(int, sys.argv[1:3])
    def interrupting(call):
        def wrapped(*arguments):
            global remaining
            remaining -= 1
            if remaining == 0:
                os.kill(os.getpid(), number)
            return call(*arguments)
        return wrapped
    os.fsync, os.rename = interrupting(os.fsync), interrupting(os.rename)
    sys.exit(main(sys.argv[3:]))
"""


def test_a_kill_at_any_step_leaves_a_whole_checkpoint_or_none(capsys, source, tmp_path):
    out = tmp_path / "out"
    convert(source, out)
    new, states = files_in(out), []
    for step in count(1):
        convert(source, out, recipe="mxfp4", force=True)
        assert sorted(tmp_path.iterdir()) == [out, source]
        old = files_in(out)
        arguments = (int(signal.SIGKILL), step, "convert", source, out, "--force")
        status = run_python("-c", INTERRUPTED, *arguments).returncode
        if status == 0:
            break
        assert status == -signal.SIGKILL
        states.append([old, {}, new].index(files_in(out)))
        if not out.exists():  # Between the two renames. The next run puts the old one back.
            assert "already exists" in refusal(capsys, "convert", source, out)
            assert files_in(out) == old
    assert states == sorted(states) and set(states) == {0, 1, 2}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_nothing(source, tmp_path, number):
    arguments = (int(number), 2, "convert", source, tmp_path / "out", "--no-progress")
    result = run_python(
        "-c", INTERRUPTED, *arguments, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)
    )
    assert (result.returncode, result.stderr) == (128 + number, "")
    assert list(tmp_path.iterdir()) == [source]


def link_a_folder(source, file):
    folder = source.parent / "elsewhere"
    folder.mkdir()
    (folder / file).write_text("kept")
    (source / "linked").symlink_to(folder)
    return folder


def test_a_linked_folder_is_copied_and_a_loop_is_not(tmp_path, source):
    (link_a_folder(source, "vocab.txt") / "back").symlink_to(source)
    (source / "up").symlink_to("..")
    convert(source, tmp_path / "out")
    (copy,) = (tmp_path / "out").glob("*/*")
    assert (copy, copy.read_text()) == (tmp_path / "out" / "linked" / "vocab.txt", "kept")


@pytest.mark.parametrize("file", ["vocab.txt", "model.onnx"])
def test_force_spares_a_linked_folder(capsys, source, file):
    folder = link_a_folder(source, file)
    assert_refused(capsys, source, "would delete", file, options=["--force"], destination=folder)


def test_a_broken_link(capsys, source):
    (source / "tokenizer.json").symlink_to("../blobs/1")
    message = refusal(capsys, "convert", source, source.parent / "out")
    assert "tokenizer.json is a broken link" in message and not (source.parent / "out").exists()
