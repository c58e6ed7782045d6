"""The manual's examples run, and its links lead somewhere."""

import re
import shutil
import subprocess
import sys
import types

import numpy as np
import pytest

import blockquant_spec as spec
from blockquant._native.library import HEADER_PATH, LIBRARY_PATH
from support.paths import PAGES


def examples(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    for package in ("torch", "transformers"):
        if any(f"import {package}" in example for example in examples(page)):
            pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    # torch.compile looks a function's globals up by their module's name.
    module = types.ModuleType(f"examples_of_{page.stem}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    names = vars(module)
    for example in examples(page):
        exec(compile(example, page.name, "exec"), names)


def test_the_readme_quotes_the_report_that_its_example_prints(capsys):
    (example,), (report,) = examples(PAGES[0]), examples(PAGES[0], "text")
    exec(example, {})
    assert capsys.readouterr().out.startswith(report)


C_PROGRAM = """
#include <blockquant.h>
#include <stdio.h>
#include <stdlib.h>

int main(void) {
  enum { rows = 3, cols = 40 };
  uint16_t values[rows * cols];
  for (int i = 0; i < rows * cols; i++) values[i] = 0x3F00 + 9 * i;
  EXAMPLE
  fwrite(q.data, 1, q.data_bytes, stdout);
  fwrite(q.scales, 1, q.scales_bytes, stdout);
  return 0;
}
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="cc is not installed")
def test_the_c_example_gives_the_specs_bytes(tmp_path):
    (example,) = (block for page in PAGES for block in examples(page, "c"))
    (tmp_path / "example.c").write_text(C_PROGRAM.replace("EXAMPLE", example))
    flags = ["-std=c99", "-Wall", "-Werror", f"-I{HEADER_PATH.parent}"]
    library = [LIBRARY_PATH.resolve(), f"-Wl,-rpath,{LIBRARY_PATH.resolve().parent}"]
    subprocess.run(["cc", *flags, "example.c", *library, "-o", "example"], cwd=tmp_path, check=True)
    x = (0x3F00 + 9 * np.arange(120, dtype=np.uint16)).view("bfloat16").reshape(3, 40)
    q = spec.quantize(x, "nvfp4", scale_layout="128x4")
    assert subprocess.check_output([tmp_path / "example"]) == q.data.tobytes() + q.scales.tobytes()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def anchors(page):
    """The names that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_to_sections_lead_somewhere(page):
    for target, section in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)", page.read_text()):
        assert section in anchors(page.parent / (target or page.name)), f"{target}#{section}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
