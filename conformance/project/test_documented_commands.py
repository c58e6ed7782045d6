"""The manual's shell examples run as they stand, in order, in an empty folder."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from blockquant import cli
from blockquant._native.library import LIBRARY_PATH
from support.paths import PAGES, ROOT, checkout_environment

PYTHON = shlex.quote(sys.executable)

# A block with one of these is not run. Only its calls of `blockquant` are parsed.
NOT_RUN = (
    "make test",  # CI's own steps
    "pip install",  # test_install.py
    "blockquant selftest",  # it needs two GPUs; test_oracle_commands.py
    "examples/train_nvfp4.py",  # test_training_example.py
    "benchmarks/",
)

MY_KERNEL_TEST = f"""#!{sys.executable}
import sys, ml_dtypes, blockquant
from safetensors.numpy import load_file, save_file

outputs = {{}}
for name, x in load_file(sys.argv[1]).items():
    if name.endswith(".x"):
        q = blockquant.quantize(x, "nvfp4")
        for field in ("data", "scales", "tensor_scale"):
            outputs[name[:-1] + field] = getattr(q, field)
save_file(outputs, sys.argv[2])
"""


def blocks(page):
    found = re.findall(r"^```(?:sh|console)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [re.sub(r"^\$ |\\\n", "", block, flags=re.MULTILINE) for block in found]


def runnable_blocks(page):
    return [block for block in blocks(page) if not any(words in block for words in NOT_RUN)]


def each_page_with(function):
    return pytest.mark.parametrize("page", [*filter(function, PAGES)], ids=lambda page: page.name)


@pytest.mark.slow
@each_page_with(runnable_blocks)
def test_shell_examples_run(page, tmp_path):
    pytest.importorskip("matplotlib")
    pytest.importorskip("torch")
    script = os.linesep.join(runnable_blocks(page))
    if "cargo" in script and not (shutil.which("cargo") and shutil.which("pkg-config")):
        pytest.skip("cargo or pkg-config is not installed")
    shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=lambda *_: ["target"])
    (tmp_path / "my_kernel_test").write_text(MY_KERNEL_TEST)
    (tmp_path / "my_kernel_test").chmod(0o755)
    built = (f"--old-file={LIBRARY_PATH}", f"BUILD={LIBRARY_PATH.parent}", "NVCC=")
    make = shlex.join(["make", "-C", str(ROOT), *built])
    prelude = [
        f'python() {{ {PYTHON} "$@"; }}',
        'blockquant() { python -m blockquant "$@"; }',
        'torchrun() { python -m torch.distributed.run "$@"; }',
        f'make() {{ command {make} "$@"; }}',
    ]
    loopback = {
        "GLOO_SOCKET_IFNAME": "lo",
        "PET_MASTER_ADDR": "127.0.0.1",
        "PET_MASTER_PORT": "29517",
    }
    environment = checkout_environment() | loopback
    script = os.linesep.join([*prelude, script.replace("$HOME", '"$PWD"')])
    subprocess.run(["bash", "-euxc", script], cwd=tmp_path, env=environment, check=True)


@each_page_with(blocks)
def test_the_command_line_takes_each_documented_call(page):
    for line in "".join(blocks(page)).splitlines():
        if line.startswith("blockquant "):
            cli._parser().parse_args(shlex.split(line.partition(" > ")[0], comments=True)[1:])
