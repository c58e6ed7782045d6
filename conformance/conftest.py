import os
import sys

import pytest
from hypothesis import HealthCheck, settings

from support import devices, fences

# Seeded, so that a failure repeats. EXAMPLES=2000 searches longer.
settings.register_profile(
    "conformance",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("EXAMPLES", "150")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("conformance")


# A test with one of these marks runs only with the option of that name.
OPT_IN = {
    "exhaustive": "the 2^32 sweeps",
    "large": "the CPU's tests of more than 2^31 elements, which need 12 GB",
}


def pytest_addoption(parser):
    for mark, tests in OPT_IN.items():
        parser.addoption(f"--{mark}", action="store_true", help=f"also run {tests}")
    parser.addoption("--fence", choices=fences.SIDES, help="put a guard page there on CPU buffers")


def pytest_configure(config):
    for mark in OPT_IN:
        config.addinivalue_line("markers", f"{mark}: runs only with --{mark}")
    config.addinivalue_line("markers", "gpu: needs a CUDA device")


def pytest_collection_modifyitems(config, items):
    for mark in OPT_IN:
        if not config.getoption(f"--{mark}"):
            left_out = [item for item in items if item.get_closest_marker(mark)]
            config.hook.pytest_deselected(items=left_out)
            items[:] = [item for item in items if not item.get_closest_marker(mark)]


@pytest.fixture(scope="session", autouse=True)
def kernel_cache(tmp_path_factory):
    """Keeps the tests' kernels out of the user's own cache."""
    os.environ.setdefault("BLOCKQUANT_CACHE", str(tmp_path_factory.mktemp("kernels")))


@pytest.fixture(scope="session", autouse=True)
def fence(request):
    """With --fence, the tests' buffers have a guard page, and so do those of the bindings."""
    with pytest.MonkeyPatch.context() as patch:
        if side := request.config.getoption("--fence"):
            patch.setattr(devices.Host, "fence", side)
            patch.setattr(
                "blockquant._arrays.numpy.NumpyBackend.empty",
                lambda _, shape, dtype, zeroed=False: fences.array(shape, dtype, side, zeroed),
            )
        yield side


@pytest.fixture(autouse=True)
def no_earlier_replays():
    """No test's calls are replayed from another's, so a test may replace parts of the bindings."""
    if repeats := sys.modules.get("blockquant._native.repeats"):
        repeats.forget()


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Each backend in turn, as a devices.Device."""
    return devices.Host() if request.param == "cpu" else devices.gpu_or_skip()


@pytest.fixture(scope="session", params=[pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu():
    return devices.gpu_or_skip()
