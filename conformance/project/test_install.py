"""The C library and the Python packages, installed as users install them, outside the checkout."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import venv

import numpy as np
import pytest

import blockquant_spec as spec
from blockquant._native.library import LIBRARY_PATH, lib
from support.paths import ROOT, checkout_environment

VERSION = f"{lib.BQ_VERSION_MAJOR}.{lib.BQ_VERSION_MINOR}"
SONAME = f"libblockquant.so.{lib.BQ_VERSION_MAJOR}"
EXAMPLES = ROOT / "examples"


def run(*command, cwd, succeeds=True, **variables):
    hidden = ("PYTHONPATH", "BLOCKQUANT_LIBRARY", "MAKEFLAGS", "WERROR", "CUDA_ARCHS")
    environment = {name: value for name, value in os.environ.items() if name not in hidden}
    environment |= {name: str(value) for name, value in variables.items()}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert (result.returncode == 0) == succeeds, result.stdout + result.stderr
    return result.stdout if succeeds else result.stderr


def need(*tools):
    for tool in tools:
        if shutil.which(tool) is None:
            pytest.skip(f"{tool} is not installed")


def make(*arguments):
    """With the library that is under test, which make is told not to rebuild."""
    need("make")
    options = (f"--old-file={LIBRARY_PATH}", f"BUILD={LIBRARY_PATH.parent}", "NVCC=")
    run("make", *options, *arguments, cwd=ROOT)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The variables that point a build at an installed library."""
    prefix = tmp_path_factory.mktemp("prefix")
    make("install", f"PREFIX={prefix}")
    return {"PKG_CONFIG_PATH": prefix / "lib" / "pkgconfig", "LD_LIBRARY_PATH": prefix / "lib"}


def assert_prints_the_specs_bytes(output, recipe, columns):
    q = spec.quantize((np.arange(2 * columns, dtype="f4").reshape(2, -1) - 10) / 4, recipe)
    wanted = [f"codes {q.data.tobytes().hex()}", f"scales {q.scales.tobytes().hex()}"]
    assert output.splitlines()[:2] == wanted
    return q


def test_make_install_stages_and_uninstalls(tmp_path):
    need("readelf", "nm")
    stage = tmp_path / "a stage"
    make("install", f"DESTDIR={stage}", "PREFIX=/opt/bq")
    folder = stage / "opt" / "bq" / "lib"
    library = (folder / "libblockquant.so").resolve()
    assert library == (folder / SONAME).resolve() == folder / f"libblockquant.so.{VERSION}"
    assert f"[{SONAME}]" in run("readelf", "-d", library, cwd=stage)
    description = (folder / "pkgconfig" / "blockquant.pc").read_text()
    assert "libdir=/opt/bq/lib\n" in description and f"Version: {VERSION}\n" in description

    header = (stage / "opt" / "bq" / "include" / "blockquant.h").read_text()
    declared = re.findall(r"\b(bq_\w+)\(", re.sub(r"/\*.*?\*/", "", header, flags=re.DOTALL))
    symbols = run("nm", "-D", "--defined-only", library, cwd=stage)
    assert {line.split()[-1] for line in symbols.splitlines()} == set(declared)

    make("uninstall", f"DESTDIR={stage}", "PREFIX=/opt/bq")
    assert all(path.is_dir() for path in stage.rglob("*"))


def test_the_c_example(installed, tmp_path):
    need("cc", "pkg-config")
    flags = run("pkg-config", "--cflags", "--libs", "blockquant", cwd=tmp_path, **installed).split()
    strict = ("-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror")
    run("cc", *strict, EXAMPLES / "c" / "quantize.c", *flags, "-o", "quantize", cwd=tmp_path)
    output = run("./quantize", cwd=tmp_path, **installed)
    q = assert_prints_the_specs_bytes(output, "nvfp4", 16)
    assert output.endswith(f"amax 5.25\nfirst value {spec.dequantize(q)[0, 0]:.4f}\n")


def test_the_rust_example(installed, tmp_path):
    need("cargo", "pkg-config")
    project = shutil.copytree(EXAMPLES / "rust", tmp_path / "rust", ignore=lambda *_: ["target"])
    output = run("cargo", "run", "--offline", cwd=project, RUSTFLAGS="-Dwarnings", **installed)
    assert_prints_the_specs_bytes(output, "mxfp4", 32)


def test_the_ctypes_example(installed, tmp_path):
    script = EXAMPLES / "ctypes" / "quantize.py"
    output = run(sys.executable, "-I", "-S", script, cwd=tmp_path, **installed)
    assert_prints_the_specs_bytes(output, "mxfp8", 32)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a new repository, so that what is not yet committed is tested too."""
    need("git")
    folder = tmp_path_factory.mktemp("repository")
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in filter(lambda name: (ROOT / name).is_file(), names.split("\0")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=Test"]):
        run("git", *identity, *step, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def sdist(repository, tmp_path_factory):
    pytest.importorskip("build.env")
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--sdist", "--outdir", folder, repository, cwd=folder)
    (archive,) = folder.iterdir()
    return archive


def pip_install(folder, requirement, **variables):
    """Into a new environment. Optimizing the kernels again would only make the test slow."""
    venv.create(folder / "env", with_pip=True)
    tools = folder / "env" / "bin"
    variables = {"NVCC": "", "CFLAGS": "-O1", **variables}
    run(tools / "pip", "install", "--no-compile", requirement, cwd=folder, **variables)
    return tools


def assert_links_with_its_own_flags(folder, *command, **variables):
    flags = shlex.split(run(*command, "info", "--cflags", "--libs", cwd=folder, **variables))
    run("cc", EXAMPLES / "c" / "quantize.c", *flags, "-o", "quantize", cwd=folder)
    assert_prints_the_specs_bytes(run("./quantize", cwd=folder), "nvfp4", 16)


def assert_runs_the_main_job(tools, folder):
    output = run(tools / "blockquant", "report", "--demo", "--include=normal", cwd=folder)
    assert output.count("same bytes") == 3
    assert str(folder / "env") in run(tools / "python", "-m", "blockquant", "info", cwd=folder)
    assert_links_with_its_own_flags(folder, tools / "blockquant")
    (packages,) = folder.glob("env/lib/python*/site-packages")
    for name in (
        "blockquant/py.typed",
        "blockquant_spec/py.typed",
        "blockquant-*/licenses/LICENSE",
    ):
        assert list(packages.glob(name)), name


@pytest.mark.slow
def test_the_sdist_installs(sdist, tmp_path):
    with tarfile.open(sdist) as archive:
        assert not [name for name in archive.getnames() if name.endswith((".so", ".o", ".pyc"))]
    assert_runs_the_main_job(pip_install(tmp_path, sdist), tmp_path)


@pytest.mark.slow
def test_a_wheel_from_the_sdist_installs_without_a_compiler(sdist, tmp_path):
    build = (sys.executable, "-m", "pip", "wheel", "--no-deps", sdist)
    run(*build, cwd=tmp_path, NVCC="", CFLAGS="-O1")
    (wheel,) = tmp_path.glob("blockquant-*-py3-none-linux_*.whl")
    assert_runs_the_main_job(pip_install(tmp_path, wheel, CC="no-compiler"), tmp_path)


@pytest.mark.slow
def test_a_git_url_installs(repository, tmp_path):
    assert_runs_the_main_job(pip_install(tmp_path, f"git+{repository.as_uri()}"), tmp_path)


@pytest.mark.slow
def test_the_spec_installs_without_a_compiler(repository, tmp_path):
    tools = pip_install(tmp_path, repository, CC="no-compiler")
    script = "import numpy, blockquant_spec as spec\n"
    script += "print(spec.quantize(numpy.ones(2, 'f4'), 'mxfp4').data)"
    assert run(tools / "python", "-c", script, cwd=tmp_path) == "[[102]]\n"
    (line,) = run(tools / "blockquant", "info", cwd=tmp_path, succeeds=False).splitlines()
    assert "C compiler" in line


@pytest.mark.slow
def test_the_spec_alone_needs_two_packages(repository, tmp_path):
    tools = pip_install(tmp_path, shutil.copytree(repository / "spec", tmp_path / "spec"))
    names = {line.partition("=")[0] for line in run(tools / "pip", "freeze", cwd=tmp_path).split()}
    assert {"numpy", "ml_dtypes"} <= names and not names & {"cffi", "safetensors", "tqdm"}
    script = "import numpy, blockquant_spec as spec; x = numpy.ones((1, 2), 'f4')\n"
    script += "print(spec.matmul(x, spec.quantize(x, 'mxfp4')))"
    assert run(tools / "python", "-c", script, cwd=tmp_path) == "[[2.]]\n"


def test_vectors_and_explain_need_no_library(tmp_path):
    def command(*arguments):
        script = "import _blockquant_launcher as launcher; exit(launcher.main())"
        variables = checkout_environment() | {"BLOCKQUANT_LIBRARY": tmp_path / "missing.so"}
        return run(sys.executable, "-c", script, *arguments, cwd=tmp_path, **variables)

    command("vectors", "v.safetensors", "--recipe", "mxfp4")
    assert "mxfp4" in command("explain", "v.safetensors")


@pytest.mark.parametrize("contents", [None, "not a library"])
def test_the_command_names_an_unusable_library_in_one_line(contents, tmp_path):
    library = tmp_path / "libblockquant.so"
    if contents:
        library.write_text(contents)
    entry_point = r'^blockquant = "(\S+):(\w+)"'
    ((module, function),) = re.findall(entry_point, (ROOT / "pyproject.toml").read_text(), re.M)
    script = ["-c", f"import {module}; exit({module}.{function}())"]
    result = subprocess.run(
        [sys.executable, *script, "info"],
        env=checkout_environment() | {"BLOCKQUANT_LIBRARY": str(library)},
        capture_output=True,
        text=True,
    )
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2 and line.startswith("blockquant: ") and str(library) in line
