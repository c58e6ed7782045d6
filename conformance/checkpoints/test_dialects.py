"""Every dialect is read, moved and written as the cases in support/dialects/ say."""

from contextlib import suppress

import numpy as np
import pytest

import blockquant as bq
import blockquant_spec as spec
from blockquant._arrays.numpy import NumpyBackend
from blockquant.checkpoints import CheckpointError, convert, inspect
from blockquant.checkpoints.dialects import DIALECTS, awq, quantized_layers
from blockquant.checkpoints.layers import Worker
from blockquant.checkpoints.sources import open_checkpoint
from support import models
from support.dialects import case_named, cases_of, turned, weights
from support.models import config_of, decoded, described, load, refusal

pytestmark = pytest.mark.usefixtures("small_bands", "without_transformers")


def cases(wanted):
    chosen = [(name, case) for name in DIALECTS for case in cases_of(name) if wanted(case)]
    names = [f"{name}-{case.name}" for name, case in chosen]
    return pytest.mark.parametrize(("dialect", "case"), chosen, ids=names)


readable = cases(lambda case: not case.refusal)


def assert_same_values(actual, expected):
    assert actual.keys() == expected.keys()
    for name, x in expected.items():
        np.testing.assert_array_equal(actual[name].astype("f4"), x.astype("f4"))


@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_layout_has_a_case(dialect):
    written = {name for case in cases_of(dialect) if case.recipe for name in case.formats}
    assert written == {layout.format for layout in DIALECTS[dialect].layouts}


@readable
def test_inspect_names_it_and_finds_no_fault(tmp_path, dialect, case):
    found = inspect(case.save(tmp_path))
    assert (found.dialect, found.formats, found.findings) == (dialect, case.formats, [])


@readable
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_decoding_gives_its_values(tmp_path, device, dialect, case, dtype):
    source = case.save(tmp_path / "source")
    convert(source, tmp_path / "out", to="dense", dtype=dtype, device=device.name)
    expected = {n: x if n.endswith("bias") else x.astype(dtype) for n, x in case.values.items()}
    assert described(load(tmp_path / "out")) == described(expected)
    kept = {key: value for key, value in case.config.items() if key != "expert_dtype"}
    assert config_of(tmp_path / "out") == kept | {"dtype": dtype}


def test_awq_is_read_ahead_in_parts_and_nothing_stays_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(awq, "_AHEAD_BYTES", 4096)
    case = case_named("awq", "groups of 128")
    (layer,) = quantized_layers(open_checkpoint(case.save(tmp_path)))
    bands = [layer.values(band, "F32", Worker(NumpyBackend(), 1)) for band in layer.bands(11)]
    assert np.array_equal(np.concatenate(bands), case.values[layer.name]) and not layer.ahead


@cases(lambda case: not (case.refusal or case.needs_config))
def test_the_tensors_are_enough(tmp_path, dialect, case):
    source = models.save(tmp_path / "source", case.tensors)
    assert inspect(source).dialect == dialect
    assert_same_values(decoded(source), case.values)


@readable
def test_its_layers_are_multiplied_without_being_decoded(tmp_path, dialect, case):
    for layer in quantized_layers(open_checkpoint(case.save(tmp_path))):
        values = case.values[layer.name]
        values = (turned(values) if layer.outputs_last else values).reshape(-1, *layer.shape[-2:])
        read, order = layer.read(), layer.input_order()
        x = weights(3, layer.shape[-1], dtype=np.float32)
        for expert, matrix in enumerate(values):
            w = read[expert] if len(layer.shape) == 3 else read
            y = bq.matmul(x if order is None else x[:, order], bq.prepack(w))
            exact = x @ matrix.T
            np.testing.assert_allclose(y, exact, atol=2e-3 * np.abs(exact).max())
            if order is None:
                decode = spec.dequantize if hasattr(w, "recipe") else spec.dequantize_int4
                assert np.array_equal(decode(w), matrix)


@readable
@pytest.mark.parametrize("target", [name for name, each in DIALECTS.items() if each.layouts])
def test_another_dialect_keeps_its_values_or_says_that_it_rounds(tmp_path, dialect, case, target):
    source, out = case.save(tmp_path / "source"), tmp_path / "out"
    try:
        result = convert(source, out, to=target)
    except CheckpointError as error:
        causes = [f"already a {dialect}", "blocks along the outputs", "Conv1D", "its width"]
        causes += ["quantizes only experts", "only gpt-oss's experts"]
        assert any(cause in str(error) for cause in causes)
        return
    assert (inspect(out).dialect, inspect(out).findings) == (target, [])
    values = decoded(out)
    assert values.keys() == case.values.keys()
    rounds = any("rounded twice" in note for note in result.notes)
    assert rounds == (result.action == "quantized")
    for name, x in case.values.items():
        error = np.linalg.norm(values[name].astype("f4") - x) / np.linalg.norm(x.astype("f4"))
        assert error < (0.15 if rounds else 2**-8 if result.skipped else 2**-22)


@cases(lambda case: case.recipe)
def test_quantizing_writes_it(tmp_path, device, dialect, case):
    source = models.save(tmp_path / "source", case.source, case.config)
    convert(source, tmp_path / "out", to=dialect, recipe=case.recipe, device=device.name)
    assert described(load(tmp_path / "out")) == described(case.tensors)
    assert config_of(tmp_path / "out")["quantization_config"].items() >= case.section.items()


@readable
def test_a_tensor_of_another_shape_is_never_misread(tmp_path, dialect, case):
    for index, (name, x) in enumerate(case.tensors.items()):
        longer = np.resize(x, x.size + 1)
        config = case.config | {"quantization_config": case.section}
        source = models.save(tmp_path / str(index), case.tensors | {name: longer}, config)
        with suppress(CheckpointError):
            values = decoded(source)
            values |= {name: x} if name.endswith("bias") else {}
            assert_same_values(values, case.values)


@cases(lambda case: case.refusal)
def test_what_cannot_be_read_is_refused(capsys, tmp_path, dialect, case):
    source = case.save(tmp_path / "source")
    for target in ("dense", "compressed-tensors"):
        message = refusal(capsys, "convert", source, tmp_path / "out", "--to", target)
        assert case.refusal in message and str(source) in message
    assert not (tmp_path / "out").exists()
