"""The manual's generated tables are current."""

import importlib

import pytest

import blockquant_spec as spec
from support.paths import ROOT


@pytest.fixture
def generator(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs")
    return lambda name: importlib.import_module(f"generate_{name}")


@pytest.mark.parametrize("name", ["recipes", "support"])
def test_the_page_is_current(generator, name):
    page = generator(name).PAGE
    assert page.path.read_text("utf-8") == page.current_text(), f"run docs/generate_{name}.py"


def test_every_recipe_is_listed(generator):
    text = generator("recipes").PAGE.path.read_text("utf-8")
    assert [name for name in spec.RECIPES if f"`{name}`" not in text] == []
