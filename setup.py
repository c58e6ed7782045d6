"""Builds libblockquant.so with make, and puts it and its header into the blockquant package.

The Makefile's variables, such as CC, NVCC and CUDA_ARCHS, are read from the environment.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent


def can_compile() -> bool:
    if sys.platform != "linux" or shutil.which("make") is None:
        return False
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "probe.c").write_text("#include <stdint.h>\nint main(void) { return 0; }\n")
        command = [*shlex.split(os.environ.get("CC", "cc")), "probe.c"]
        try:
            return subprocess.run(command, cwd=folder, capture_output=True).returncode == 0
        except OSError:
            return False


class BuildPackages(build_py):
    def run(self) -> None:
        # setuptools would otherwise ship what an earlier build left there.
        for package in ("blockquant", "blockquant_spec"):
            shutil.rmtree(Path(self.build_lib, package), ignore_errors=True)
        super().run()


class BuildLibrary(build_ext):
    editable_mode = False

    def run(self) -> None:
        # An editable install finds both files in the checkout.
        build = Path("build" if self.editable_mode else self.build_temp)
        files = [ROOT / "native" / "blockquant.h"]
        if can_compile():
            # A wheel holds no links, so programs must look for the library by its file's name.
            soname = [] if self.editable_mode else ["SONAME=libblockquant.so"]
            subprocess.run(["make", f"BUILD={build}", *soname], cwd=ROOT, check=True)
            files.append(ROOT / build / "libblockquant.so")
        else:
            print(
                "The kernels need Linux, make and a C compiler; the spec works without",
                file=sys.stderr,
            )
        if not self.editable_mode:
            for file in files:
                shutil.copy(file, Path(self.build_lib, "blockquant"))


class PlatformWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        """The library does not link Python, so one wheel serves every version."""
        return "py3", "none", super().get_tag()[2]


class NativeDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


setup(
    distclass=NativeDistribution,
    cmdclass={"build_py": BuildPackages, "build_ext": BuildLibrary, "bdist_wheel": PlatformWheel},
)
