"""`save_file`, `load_file`, and the pickles that torch makes."""

import dataclasses
import json
import os
import pickle
from functools import partial

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file as save_plain

import blockquant as bq
import blockquant_spec as spec
from support.devices import assert_same_bits
from support.records import RECORDS, X, assert_same_record

KEY = "blockquant.record.w"

# A file of version 1 as another writer would make it: sixteen codes of 1.5, under a scale of 2.
VERSION_1 = {
    "version": 1,
    "kind": "Quantized",
    "shape": [1, 16],
    "arrays": ["data", "scales"],
    "recipe": "mxfp4",
    "direction": "row",
    "scale_layout": "linear",
}
ARRAYS = {"w.data": np.full((1, 8), 0x33, np.uint8), "w.scales": np.full((1, 1), 128, np.uint8)}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "w.safetensors"


def test_every_record_comes_back(device, path):
    plain = {
        "bias": X[0],
        "strided": X.T,
        "count": np.array(3),
        "swapped": np.arange(3, dtype=">i4"),
    }
    there = {name: record.to(device.name) for name, record in RECORDS.items()}
    bq.save_file(there | plain, path, metadata={"note": 'a "quoted" naïve text'})
    loaded = bq.load_file(path, device.name)
    assert loaded.keys() == {*RECORDS, *plain}
    for name, record in RECORDS.items():
        assert_same_record(loaded[name], record)
        assert loaded[name].device == there[name].device
    for name, array in plain.items():
        assert_same_bits(device.get(loaded[name]), array.astype(array.dtype.name), name)
    with safe_open(path, "numpy") as file:
        assert file.metadata()["note"] == 'a "quoted" naïve text'
        assert_same_bits(file.get_tensor("nvfp4.data"), RECORDS["nvfp4"].data, "data")


def test_loaded_weights_multiply(path):
    bq.save_file(RECORDS, path)
    for name in ("nvfp4", "int4"):
        assert_same_bits(
            bq.matmul(X, bq.load_file(path)[name]), spec.matmul(X, RECORDS[name]), name
        )


def test_version_1(path):
    save_plain(ARRAYS, path, {KEY: json.dumps(VERSION_1)})
    q = bq.load_file(path)["w"]
    assert spec.dequantize(q).tolist() == [[3.0] * 16]
    bq.save_file({"w": q}, path)
    with safe_open(path, "numpy") as file:
        assert json.loads(file.metadata()[KEY]) == VERSION_1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2}, "its version is 2; this release reads 1"),
        ({"recipe": "mxfp5"}, "mxfp5"),
        (
            {"recipe": "mxfp8"},
            r"'data' is uint8 of shape \(1, 8\); expected uint8 of shape \(1, 16",
        ),
        ({"recipe": "nvfp4"}, "'tensor_scale' is missing"),
        ({"kind": "Tensor"}, "its kind is 'Tensor'"),
        ({"kind": "Grouped"}, "not one of ours"),
        ({"shape": [-1, 16]}, "shape is -1"),
        ({"shape": 16}, "not one of ours"),
        ({"arrays": ["data", "scales", "geometry"]}, "'geometry'"),
        ({"rotation": 3}, "not one of ours"),
    ],
)
def test_a_description_that_does_not_fit_is_refused(path, changes, message):
    save_plain(ARRAYS, path, {KEY: json.dumps(VERSION_1 | changes)})
    with pytest.raises(ValueError, match=f"w.safetensors: w cannot be read: .*{message}"):
        bq.load_file(path)


def test_a_damaged_or_missing_file_is_named(path):
    with pytest.raises(FileNotFoundError, match=r"w\.safetensors"):
        bq.load_file(path)
    bq.save_file(RECORDS, path)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match=r"w\.safetensors is truncated"):
        bq.load_file(path)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (RECORDS["nvfp4"], "expected a dict"),
        ({3: X}, "name is 3"),
        ({"w": [1.0]}, "'w' is a list"),
        ({"w": bq.prepack(RECORDS["nvfp4"])}, r"store its unpack\(\)"),
        ({"w": X.astype(complex)}, "complex128"),
        ({"w": RECORDS["nvfp4"], "w.data": X}, "two arrays would be named 'w.data'"),
    ],
)
def test_a_refused_save_leaves_the_old_file(path, tensors, message):
    path.write_bytes(b"old")
    with pytest.raises((TypeError, ValueError), match=message):
        bq.save_file(tensors, path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]


@pytest.mark.parametrize(
    "save",
    [partial(bq.save_file, RECORDS), spec.quantize_int4(X).save],
    ids=["save_file", "Int4Weights.save"],
)
def test_a_save_keeps_a_mode_and_a_link_and_replaces_only_a_file(path, save):
    path.touch(0o600)
    (link := path.with_name("link")).symlink_to(path)
    save(link)
    assert link.is_symlink() and path.stat().st_size and path.stat().st_mode & 0o777 == 0o600
    os.mkfifo(pipe := path.with_name("pipe"))
    with pytest.raises(ValueError, match="pipe exists and is not a regular file"):
        save(pipe)
    with pytest.raises(IsADirectoryError):
        save(path.parent)
    assert set(path.parent.iterdir()) == {path, link, pipe}


def with_spare(g, data, scales):
    """The group, with this many elements past its last member's in each buffer."""
    sizes = {"data": g.data_offsets[-1] + data, "scales": g.scale_offsets[-1] + scales}
    return dataclasses.replace(g, **{k: np.resize(getattr(g, k), n) for k, n in sizes.items()})


@pytest.mark.parametrize("spare", [0, 3, 1 << 16])
@pytest.mark.parametrize("recipe", ["nvfp4", "fp8_1x128"])
def test_a_groups_buffers_need_only_hold_its_members(path, recipe, spare):
    full = bq.quantize_grouped(X, recipe, group_rows=[3, 0, 2])
    g = with_spare(full, spare, spare)
    bq.save_file({"w": g}, path)
    for loaded in bq.load_file(path)["w"], pickle.loads(pickle.dumps(g, 2)):
        assert_same_record(loaded, g)
        assert_same_bits(bq.dequantize(loaded), spec.dequantize(full), "values")


@pytest.mark.parametrize(("name", "spares"), [("data", (-1, 0)), ("scales", (0, -1))])
def test_a_buffer_that_ends_before_the_last_member_is_refused(path, name, spares):
    g = with_spare(bq.quantize_grouped(X, "nvfp4", group_rows=[3, 0, 2]), *spares)
    bq.save_file({"w": g}, path)
    with pytest.raises(ValueError, match=rf"'{name}' has \d+ elements, but its members take"):
        bq.load_file(path)


class Labelled(bq.Quantized):
    pass


def test_a_programs_own_subclass_or_attribute_is_pickled():
    q = bq.quantize(X, "mxfp4")
    own, q.label = Labelled("mxfp4", q.shape, q.data, q.scales), "w"
    assert type(pickle.loads(pickle.dumps(own, 2))) is Labelled
    assert pickle.loads(pickle.dumps(q, 2)).label == "w"


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_pickles(protocol):
    for record in RECORDS.values():
        assert_same_record(pickle.loads(pickle.dumps(record, protocol)), record)
