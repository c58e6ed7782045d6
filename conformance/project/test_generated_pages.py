"""The manual's generated tables are current, and list what the library really holds."""

import importlib
import platform
from pathlib import Path

import pytest

import blockquant as bq
import blockquant_spec as spec
from emulated.test_other_cpus import arm, arm_command  # noqa: F401


@pytest.fixture
def generator(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "docs")
    return lambda name: importlib.import_module(f"generate_{name}")


@pytest.mark.parametrize("name", ["recipes", "support"])
def test_the_page_is_current(generator, name):
    page = generator(name).PAGE
    assert page.path.read_text("utf-8") == page.current_text(), f"run docs/generate_{name}.py"


def test_every_recipe_is_listed(generator):
    text = generator("recipes").PAGE.path.read_text("utf-8")
    assert [name for name in spec.RECIPES if f"`{name}`" not in text] == []


def assert_rows_are_the_librarys(rows, backend):
    built = [(kernel.name, kernel.op) for kernel in bq.kernels() if kernel.backend == backend]
    assert [(row.name, row.op) for row in rows] == built


def test_the_cpu_table_is_read_as_it_is_built(generator):
    assert_rows_are_the_librarys(generator("support").cpu_rows(platform.machine()), "cpu")


@pytest.mark.usefixtures("arm")
def test_the_aarch64_table_is_read_as_it_is_built(generator):
    assert_rows_are_the_librarys(generator("support").cpu_rows("aarch64"), "cpu")


def test_the_cuda_table_is_read_as_it_is_built(generator):
    if all(kernel.backend != "cuda" for kernel in bq.kernels()):
        pytest.skip("the library was built without nvcc")
    assert_rows_are_the_librarys(generator("support").cuda_rows(), "cuda")
