"""What stops a developer's slip in native/ from passing unnoticed. No caller can reach these."""

import shutil
import subprocess

import pytest

from support.paths import ROOT

NATIVE = ROOT / "native"

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs cc")


def compile_c(source, *arguments):
    command = ["cc", "-std=c11", *arguments, f"-I{NATIVE}", "-x", "c", "-"]
    return subprocess.run(command, input=source, capture_output=True, text=True)


@pytest.mark.parametrize("scales", ["E8M0", "E4M3", "FLOAT32"])
def test_a_scale_rule_with_no_arithmetic_stops_the_build(tmp_path, scales):
    source = '#include "math/scalar_lanes.h"\n#include "math/block_scale.h"\n'
    assert compile_c(source, "-fsyntax-only").returncode == 0
    head = "#define BQ_SCALE_RULES(ROW)"
    table = (NATIVE / "core/scale_rules.h").read_text("utf-8")
    (tmp_path / "core").mkdir()
    (tmp_path / "core/scale_rules.h").write_text(
        table.replace(head, f"{head} ROW(63, BQ_SCALES_{scales})"), "utf-8"
    )
    result = compile_c(source, "-fsyntax-only", f"-I{tmp_path}")
    assert result.returncode != 0
    assert f"each {scales} scale rule needs a case" in result.stderr


def test_the_jobs_of_every_family_can_meet_in_one_file():
    headers = [*sorted(NATIVE.glob("core/*.h")), *sorted(NATIVE.glob("cpu/*/table_rows.h"))]
    source = "".join(f'#include "{path}"\n' for path in [*headers, "cpu/casts/regions.h"])
    assert compile_c(source, "-fsyntax-only").stderr == ""


TOO_MANY_BUFFERS = """
#include <stdio.h>
#include "core/dispatch.h"

static const bq_kernel rows[1];
const bq_kernel_table bq_cpu_table = {.rows = rows, .count = 1};

int main(void) {
  bq_buffers buffers = {.count = 0};
  for (int i = 0; i < 1000; i++) bq_add_buffer(&buffers, "input", rows, 1, 1, false);
  const bq_status status = bq_dispatch(NULL, &(bq_call){0}, &buffers);
  printf("%s", bq_last_error());
  return status != BQ_UNSUPPORTED;
}
"""


def test_an_op_with_too_many_buffers_is_refused(tmp_path):
    sources = [NATIVE / "core/dispatch.c", NATIVE / "core/status.c"]
    assert compile_c(TOO_MANY_BUFFERS, *sources, "-o", tmp_path / "program").stderr == ""
    message = subprocess.check_output([tmp_path / "program"], text=True)
    assert message == "the call has 1000 buffers; the limit is 40"
