"""Fixtures that send the calls to another CPU's library."""

import os
import platform
import subprocess
from pathlib import Path

import pytest

from blockquant._native.library import LIBRARY_PATH
from support.devices import Host
from support.emulation import build_replay, emulated
from support.paths import ROOT, require_tools

ARM_COMPILER = "cc" if platform.machine() == "aarch64" else "aarch64-linux-gnu-gcc"


# Parallel workers share one cross build, whose place has to be the same for all.
ARM_BUILD = LIBRARY_PATH.parent / "aarch64"


@pytest.fixture(scope="module")
def arm_command(tmp_path_factory):
    require_tools(ARM_COMPILER, "qemu-aarch64", "make", "flock")
    ARM_BUILD.mkdir(exist_ok=True)
    make = [
        "make",
        "-s",
        "-C",
        ROOT,
        "NVCC=",
        "WERROR=1",
        f"CC={ARM_COMPILER}",
        f"BUILD={ARM_BUILD}",
    ]
    subprocess.run(["flock", ARM_BUILD, *make], check=True, env={"PATH": os.environ["PATH"]})
    # The C library's directory is one below the root that qemu needs.
    libc = subprocess.check_output([ARM_COMPILER, "-print-file-name=libc.so.6"], text=True)
    root = "/" if ARM_COMPILER == "cc" else Path(libc.strip()).resolve().parents[1]
    replay = build_replay(ARM_COMPILER, tmp_path_factory.mktemp("aarch64"))
    return [
        "qemu-aarch64",
        "-L",
        root,
        "-cpu",
        "max,sve=off",
        replay,
        ARM_BUILD / LIBRARY_PATH.name,
    ]


@pytest.fixture
def arm(arm_command):
    """A device whose kernels are all the rows of the aarch64 table."""
    with emulated(arm_command):
        yield Host()
