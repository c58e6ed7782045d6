import pytest

from blockquant.checkpoints import steps
from blockquant.checkpoints.loaders import outline


@pytest.fixture
def small_bands(monkeypatch):
    """Every matrix then takes several bands, which begin inside tiles and packed words."""
    monkeypatch.setattr(steps, "BAND_BYTES", 7000)


@pytest.fixture
def without_transformers(monkeypatch):
    """Roles then come from names alone, and no second process has to import torch."""
    monkeypatch.setattr(outline, "find_spec", lambda name: None)
