"""`convert` stores the recipes that choose among scales, with no data and no framework."""

import subprocess
import sys

import numpy as np
import pytest

import blockquant_spec as spec
from blockquant.checkpoints import convert, inspect
from support import models
from support.paths import checkout_environment


@pytest.fixture
def source(tmp_path):
    return models.save(tmp_path / "source", *models.llama(), shards=3)


@pytest.mark.parametrize("dialect", ["compressed-tensors", "modelopt"])
@pytest.mark.parametrize("recipe", ["nvfp4:search", "nvfp4:4over6"])
def test_nvfp4_has_the_specs_codes_under_the_dialects_scale(tmp_path, source, dialect, recipe):
    assert convert(source, tmp_path / "q", to=dialect, recipe=recipe).recipe == recipe
    assert inspect(tmp_path / "q").findings == []
    convert(tmp_path / "q", tmp_path / "dense", to="dense", dtype="float32")
    tensors, stored, dense = map(models.load, (source, tmp_path / "q", tmp_path / "dense"))
    codes = "weight" if dialect == "modelopt" else "weight_packed"
    for module in models.projections(tensors):
        q = models.expected(tensors, module, recipe)
        assert stored[f"{module}.{codes}"].tobytes() == q.data.tobytes()
        assert stored[f"{module}.weight_scale"].tobytes() == q.scales.tobytes()
        g = np.float32(q.recipe.full_range) / q.tensor_scale
        if dialect == "modelopt":
            assert stored[f"{module}.weight_scale_2"] == 1 / g
        else:
            assert stored[f"{module}.weight_global_scale"] == g
        # The two ways to decode round at most four times each.
        np.testing.assert_allclose(dense[f"{module}.weight"], spec.dequantize(q), rtol=2.0**-21)


def test_mxfp4_has_the_specs_bytes(tmp_path, source):
    convert(source, tmp_path / "q", recipe="mxfp4:search")
    wanted = models.quantized(models.load(source), "mxfp4:search", "compressed-tensors")
    assert models.described(models.load(tmp_path / "q")) == models.described(wanted)


@pytest.mark.parametrize("dialect", ["compressed-tensors", "modelopt"])
@pytest.mark.parametrize("value", [0, 1e-38])
def test_a_layer_of_almost_nothing_has_a_valid_scale(tmp_path, dialect, value):
    source = models.save(tmp_path / "source", {"proj.weight": np.full((4, 32), value, "f4")})
    convert(source, tmp_path / "q", to=dialect, recipe="nvfp4:search")
    assert inspect(tmp_path / "q").findings == []


@pytest.mark.parametrize("recipe", ["nvfp4_per_row:4over6", "nvfp4_2d:4over6"])
def test_other_shapes_of_scale_are_refused(tmp_path, source, recipe):
    with pytest.raises(ValueError, match="cannot store"):
        convert(source, tmp_path / "q", recipe=recipe)


def test_joined_layers_cannot_have_two_bounds(tmp_path, source):
    with pytest.raises(ValueError, match="a server joins the two"):
        convert(source, tmp_path / "q", recipe="nvfp4:search", rules={"q_proj": "nvfp4:4over6"})


def test_only_running_the_model_needs_torch(tmp_path, source):
    program = (
        "import sys; sys.modules.update(torch=None, transformers=None);"
        "from blockquant.cli import main; sys.exit(main())"
    )

    def run(*arguments):
        command = [sys.executable, "-c", program, *arguments]
        options = {"cwd": tmp_path, "env": checkout_environment(), "text": True}
        return subprocess.run(command, capture_output=True, check=False, **options)

    (tmp_path / "text.txt").write_text("Some words.")
    assert run("convert", source, "q", "--recipe", "nvfp4:search").returncode == 0
    for arguments in (
        ("convert", source, "other", "--recipe", "nvfp4:search", "--calibrate", "text.txt"),
        ("evaluate", source, "q", "--text", "text.txt"),
    ):
        result = run(*arguments)
        assert result.returncode == 2
        assert "needs torch and transformers: pip install 'blockquant[models]'" in result.stderr
