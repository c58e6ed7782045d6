import pytest


@pytest.fixture(scope="session")
def device(gpu):
    """The backends that have these kernels."""
    return gpu
