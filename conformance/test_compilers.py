"""The bytes depend neither on the compiler nor on a packager's flags."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from test_other_cpus import require_tools

ROOT = Path(__file__).resolve().parents[1]

RECKLESS = "-Ofast -ffast-math -funsafe-math-optimizations -ffp-contract=fast -march=native -flto"
FLAGS = {"O0": "-O0", "O3": "-O3", "reckless": RECKLESS}

# Linking with fast math adds start-up code, which flushes subnormals in the whole process.
KEEPS_SUBNORMALS = """
import blockquant, sys
least_normal = sys.float_info.min
assert least_normal / 4 * 4 == least_normal, "loading the library changed the floating-point mode"
"""


@pytest.mark.slow
@pytest.mark.parametrize("flags", FLAGS)
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_every_kernel_gives_the_specs_bytes(compiler, flags, tmp_path):
    require_tools(compiler, "make")
    settings = [f"CC={compiler}", f"CFLAGS={FLAGS[flags]}", f"LDFLAGS={FLAGS[flags]}"]
    settings += ["WERROR=" if flags == "reckless" else "WERROR=1"]  # clang warns of the overrides
    make = ["make", "-s", "NVCC=", f"BUILD={tmp_path}", *settings]
    environment = os.environ | {
        "BLOCKQUANT_LIBRARY": str(tmp_path / "libblockquant.so"),
        "PYTHONPATH": f"spec{os.pathsep}bindings",
    }
    for command in (
        make,
        [sys.executable, "-c", KEEPS_SUBNORMALS],
        [sys.executable, "-m", "blockquant", "selftest"],
        [sys.executable, "-m", "pytest", "-q", "conformance/test_cpu_paths.py", "-k", "stack"],
    ):
        subprocess.run(command, cwd=ROOT, env=environment, check=True)
