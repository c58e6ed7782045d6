"""Which files make a model, where they come from, and what happens when they change."""

import json
import os
import shutil
import types
import zipfile

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import save_file

from blockquant._io.vector_files import read_cases
from blockquant.checkpoints import CheckpointError, convert, inspect, sources
from support import models
from support.models import command, files_in, refusal

SHARD, INDEX = "model-00002-of-00002.safetensors", "model.safetensors.index.json"
LORA = {f"base_model.model.layers.0.q_proj.lora_{x}.weight": np.ones((32, 32), "f4") for x in "AB"}


@pytest.fixture
def source(tmp_path):
    return models.save(tmp_path / "source", *models.llama(layers=1), shards=2)


def add(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return files


def add_adapter(folder):
    add(folder, {"adapter_config.json": b'{"peft_type": "LORA"}'})
    save_file(LORA, folder / "adapter_model.safetensors")
    return folder


def test_an_adapter_alone_is_refused(capsys, tmp_path):
    folder = add_adapter(tmp_path / "lora")
    for path in (folder, folder / "adapter_model.safetensors"):
        assert "is an adapter" in refusal(capsys, "convert", path, tmp_path / "out")
    save_file(LORA, tmp_path / "style.safetensors")
    message = refusal(capsys, "convert", tmp_path / "style.safetensors", tmp_path / "out")
    assert "2 x adapter" in message


@pytest.mark.parametrize("indexed", [True, False])
def test_an_adapter_beside_a_model_is_kept_whole(source, tmp_path, indexed):
    convert(source, tmp_path / "clean")
    if not indexed:
        (source / INDEX).unlink()
    adapter = files_in(add_adapter(tmp_path / "lora"))
    add(source, adapter)
    result = convert(source, tmp_path / "out")
    assert files_in(tmp_path / "out") == files_in(tmp_path / "clean") | adapter
    assert "copied as they are: adapter_model.safetensors" in result.notes[0]


@pytest.mark.parametrize(
    ("stem", "index"),
    [
        ("diffusion_pytorch_model", "diffusion_pytorch_model.safetensors.index.json"),
        ("consolidated", "consolidated.safetensors.index.json"),
        ("model.fp16", "model.safetensors.index.fp16.json"),
    ],
)
@pytest.mark.parametrize("shards", [1, 2])
def test_files_keep_their_stems(tmp_path, stem, index, shards):
    source = models.save(tmp_path / "source", *models.llama(layers=1), shards=shards)
    for path in source.glob("*.safetensors"):
        path.rename(source / path.name.replace("model", stem))
    if shards > 1:
        (source / index).write_text((source / INDEX).read_text().replace("model-0", f"{stem}-0"))
        (source / INDEX).unlink()
    convert(source, tmp_path / "out")
    assert files_in(tmp_path / "out").keys() == files_in(source).keys()
    assert inspect(tmp_path / "out").formats == {"nvfp4": 7}


@pytest.mark.parametrize("copy", ["consolidated", "model.fp16", "llama-7b"])
def test_another_copy_beside_shards_without_an_index_is_no_shard(source, tmp_path, copy):
    convert(source, tmp_path / "clean")
    (source / INDEX).unlink()
    renamed = {f"other.{name}": x for name, x in models.load(source).items()}
    save_file(renamed, source / f"{copy}.safetensors")
    result = convert(source, tmp_path / "out")
    assert files_in(tmp_path / "out") == files_in(tmp_path / "clean")
    assert result.notes == [f"other weight files were not copied: {copy}.safetensors"]


NEEDED = [
    "2_Dense/config.json",
    "2_Dense/model.safetensors",
    "3_Dense/pytorch_model.bin",
    "speech_tokenizer/deep/codec.pt",
    "sparse_linear.pt",
    "value_head.safetensors",
    "modeling_[x].py",
]
NOT_NEEDED = [
    "2_Dense/pytorch_model.bin",
    "pytorch_model-00001-of-00002.bin",
    "pytorch_model.bin.index.json",
    "tf_model.h5",
    "original/params.json",
    "checkpoint-500/model.safetensors",
    "optimizer.pt",
    "q4/model.gguf",
    "q4/config.json",
]


def test_what_else_the_model_needs_is_kept(source, tmp_path):
    convert(source, tmp_path / "clean")
    needed = add(source, {name: name.encode() for name in NEEDED})
    add(source, dict.fromkeys(NOT_NEEDED, b"x"))
    convert(source, tmp_path / "out")
    assert files_in(tmp_path / "out") == files_in(tmp_path / "clean") | needed


def test_a_pipeline_of_models_names_its_parts(capsys, tmp_path):
    for part in ("unet", "vae"):
        models.save(tmp_path / "pipeline" / part, {"a.weight": np.ones((2, 32), "f4")})
    assert "one of unet, vae" in refusal(capsys, "convert", tmp_path / "pipeline", tmp_path / "out")


@pytest.fixture
def hub(source, tmp_path, monkeypatch):
    """Stands in for the hub's client. Every name is the source, and "main" is the only branch."""
    state = types.SimpleNamespace(asked=[], is_offline=False, snapshot=tmp_path / "cache" / "c0de")

    def list_repo_tree(name, revision, recursive):
        state.asked.append((name, revision))
        if state.is_offline or revision not in (None, "main"):
            raise OSError("No answer\nwith more lines")
        files = files_in(source).items()
        return [types.SimpleNamespace(path=path, size=len(content)) for path, content in files]

    def snapshot_download(name, revision, allow_patterns):
        files = files_in(source)
        wanted = huggingface_hub.utils.filter_repo_objects(files, allow_patterns=allow_patterns)
        add(state.snapshot, {path: files[path] for path in wanted})
        return str(state.snapshot)

    def try_to_load_from_cache(name, file, revision):
        return str(state.snapshot / file) if (state.snapshot / file).exists() else None

    for function in (list_repo_tree, snapshot_download, try_to_load_from_cache):
        monkeypatch.setattr(huggingface_hub, function.__name__, function)
    monkeypatch.chdir(tmp_path)
    return state


def test_the_hub_gives_what_a_folder_would(source, tmp_path, hub):
    add(source, dict.fromkeys(NEEDED + NOT_NEEDED, b"x"))
    convert(source, tmp_path / "local")
    convert("owner/model", tmp_path / "out")
    assert files_in(tmp_path / "out") == files_in(tmp_path / "local")
    assert not files_in(hub.snapshot).keys() & NOT_NEEDED


@pytest.mark.parametrize("action", ["convert", "inspect", "report"])
def test_hub_names_and_revisions(capsys, hub, action):
    rest = ["out", "--force"] if action == "convert" else []
    assert command(capsys, action, "gpt2", *rest)[0] == 0
    assert "add --revision main" in refusal(capsys, action, "source/model", *rest)
    assert command(capsys, action, "source/model", *rest, "--revision=main")[0] == 0
    assert "is a path" in refusal(capsys, action, "source", *rest, "--revision=main")
    shutil.rmtree(hub.snapshot)
    assert "revision v2: No answer" in refusal(capsys, action, "a/b", *rest, "--revision=v2")
    assert hub.asked == [("gpt2", None), ("source/model", "main"), ("a/b", "v2")]


def test_offline_a_partial_snapshot_is_enough_if_it_has_the_weights(capsys, source, hub):
    add(hub.snapshot, files_in(source))
    add(source, {"README.md": b"transformers does not fetch this"})
    hub.is_offline = True
    assert "only the files of a/b in its cache" in convert("a/b", "out").notes[0]
    (hub.snapshot / SHARD).unlink()
    assert f"{SHARD} is missing" in refusal(capsys, "convert", "a/b", "other")


def overwrite(path):
    """As `cp -p` does: the same file, size and time of modification."""
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # The clock of files is coarse.
        with path.open("r+b") as file:
            file.seek(-1, os.SEEK_END)
            file.write(b" ")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = {
    "overwritten": overwrite,
    "truncated": lambda path: os.truncate(path, 1),
    "replaced": lambda path: shutil.copy(path, path.with_name("new")).replace(path),
    "removed": os.unlink,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", [SHARD, INDEX, "config.json", "tokenizer.json"])
@pytest.mark.parametrize("when", ["first", "last"])
def test_a_source_that_changes_is_named(source, tmp_path, name, change, when):
    add(source, {"tokenizer.json": b"{}"})
    convert(source, tmp_path / "out", recipe="mxfp4")
    before, changes = files_in(tmp_path / "out"), [CHANGES[change]]

    def progress(written, total):
        if changes and (when == "first" or written == total):
            changes.pop()(source / name)

    with pytest.raises((CheckpointError, FileNotFoundError), match=name):
        convert(source, tmp_path / "out", force=True, progress=progress)
    assert files_in(tmp_path / "out") == before and len(list(tmp_path.iterdir())) == 2


def test_values_that_were_read_outlive_their_file(source):
    tensor = sources.open_checkpoint(source).tensors["lm_head.weight"]
    band, wanted = next(tensor.bands(5000)), models.load(source)[tensor.name]
    os.truncate(tensor.path, 0)
    assert band.tobytes() == wanted.tobytes()[:10000]
    with pytest.raises(CheckpointError, match="changed while it was being read"):
        tensor.read()


@pytest.mark.parametrize("depth", [sources.MAX_JSON_DEPTH + 1, 500, 100_000])
def test_a_config_that_is_nested_too_deep(capsys, source, tmp_path, depth):
    def nest(levels):
        (source / "config.json").write_text(f'{{"a": {"[" * (levels - 1)}{"]" * (levels - 1)}}}')

    nest(depth)
    assert "config.json nests its JSON" in refusal(capsys, "convert", source, tmp_path / "out")
    nest(sources.MAX_JSON_DEPTH)
    convert(source, tmp_path / "out")
    assert models.config_of(tmp_path / "out")["a"] == models.config_of(source)["a"]


def test_git_lfs_pointers_are_named(capsys, source, tmp_path):
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n"
    add(source, {"tokenizer.json": pointer, "vocab.json": json.dumps({}).encode()})
    (note,) = convert(source, tmp_path / "out").notes
    assert "Git LFS pointers" in note and note.endswith(": tokenizer.json")
    add(source, {INDEX: pointer})
    assert f"{INDEX} is a Git LFS pointer" in refusal(capsys, "convert", source, tmp_path / "new")


@pytest.mark.parametrize("shape", [(1 << 50,), (1 << 40, 1 << 40), (1 << 70,), (1 << 28,)])
def test_an_npz_that_claims_a_huge_shape(tmp_path, shape):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive, archive.open("x.npy", "w") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(ValueError, match=r"a\.npz"):
        read_cases(tmp_path / "a.npz")
