"""The bytes depend neither on the compiler nor on a packager's flags."""

import math
import os
import subprocess
import sys

import pytest

import blockquant as bq
from blockquant import selftest
from support import fusion_cases
from support.devices import Host
from support.paths import ROOT, checkout_environment, require_tools

RECKLESS = "-Ofast -ffast-math -funsafe-math-optimizations -ffp-contract=fast -march=native"
FLAGS = {"O0": "-O0", "O3": "-O3", "reckless": RECKLESS}
BUILDS = [(compiler, flags) for compiler in ("gcc", "clang") for flags in FLAGS]
BUILDS += [(compiler, "O3") for compiler in os.environ.get("MORE_COMPILERS", "").split()]


@pytest.mark.slow
@pytest.mark.parametrize(("compiler", "flags"), BUILDS)
def test_every_kernel_gives_the_specs_bytes(compiler, flags, tmp_path):
    require_tools(compiler, "make")
    # clang's link-time optimization takes minutes.
    given = FLAGS[flags] + " -flto" * ((compiler, flags) == ("gcc", "reckless"))
    settings = [f"CC={compiler}", f"CFLAGS={given}", f"LDFLAGS={given}"]
    settings += ["WERROR=" if flags == "reckless" else "WERROR=1"]  # clang warns of the overrides
    make = ["make", "-s", "-C", ROOT, "NVCC=", f"BUILD={tmp_path}", *settings]
    subprocess.run(make, check=True)
    library = {"BLOCKQUANT_LIBRARY": os.fspath(tmp_path / "libblockquant.so")}
    step = {"O0": "17", "O3": "1", "reckless": "5"}[flags]  # a miscompilation may show in one case
    environment = checkout_environment() | library
    subprocess.run([sys.executable, __file__, step], env=environment, check=True)
    stacks = [ROOT / "conformance/operations/test_cpu_paths.py", "-k", "fit_a_stack"]
    subprocess.run([sys.executable, "-m", "pytest", "-q", *stacks], env=environment, check=True)


def thinned(cases, step):
    """Without the largest. A prime step meets each dtype, direction and kind of input."""
    return cases._replace(
        paths=tuple,
        sweep=lambda: (
            case
            for index, case in enumerate(cases.sweep())
            if index % step == 0 and math.prod(case.inputs[0][0].shape) < 1 << 20
        ),
    )


def check_the_loaded_library(step):
    # Linking with fast math adds start-up code, which flushes subnormals in the whole process.
    least_normal = sys.float_info.min
    assert least_normal / 4 * 4 == least_normal, "loading the library changed the float mode"

    for op in ("quantize", "dequantize", "convert_scales", "matmul"):
        selftest.CASES[op] = thinned(selftest.CASES[op], step)
    for op in ("amax", "transpose"):
        selftest.CASES[op] = thinned(selftest.CASES[op], 1)
    outcomes = selftest.check_kernels([kernel for kernel in bq.kernels() if kernel.runnable])
    assert {outcome.status for outcome in outcomes} == {"passed"}, outcomes

    fusion_cases.check_every_primitive(Host())


if __name__ == "__main__":
    check_the_loaded_library(int(sys.argv[1]))
