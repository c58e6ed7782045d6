"""Shows that the suite can fail: plants one-line faults, each in a temporary copy of the checkout.

    python conformance/tools/planted_faults.py  every fault that this machine can show
    python conformance/tools/planted_faults.py 'spec/*' '*tie*'  those whose file or name matches

A fault is caught by a test that fails with it and passes without. Its own tests run first, then
the whole suite. The exit status is 1 unless all are caught.
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]


class Fault(NamedTuple):
    name: str
    file: str
    old: str
    new: str
    tests: str  # pytest's arguments, from conformance/

    @property
    def needs_gpu(self) -> bool:
        return self.file.startswith(GPU)

    def planted_text(self, root: Path) -> str:
        text = (root / self.file).read_text("utf-8")
        if (count := text.count(self.old)) != 1:
            raise ValueError(f"{self.name}: {self.file} has {self.old!r} {count} times, not once")
        return text.replace(self.old, self.new)


MATH, CASTS, MATMUL = "native/math/", "native/cpu/casts/", "native/cpu/matmul/"
GPU, SPEC = "native/gpu/", "spec/blockquant_spec/"

# fmt: off
FAULTS = [
    Fault("stochastic half step", MATH + "elements.h",
          "steps + random + random + 1u", "steps + random + random",
          "operations/test_quantize.py -k stochastic"),
    Fault("scale's operation order", MATH + "block_scale.h",
          "a * (tensor.encode * format.reciprocal)", "(a * tensor.encode) * format.reciprocal",
          "operations/test_quantize.py -k 'scale_boundaries and nvfp4'"),
    Fault("log2f's slack below one", MATH + "block_scale.h",
          "126u - field", "127u - field", "operations/test_quantize.py -k scale_boundaries"),
    Fault("least decode factor", MATH + "tensor_scale.h",
          "f32_max(amax / range, f32_splat(BQ_MIN_NORMAL))", "amax / range",
          "operations/test_quantize.py -k 'ties and nvfp4'"),
    Fault("Philox key constant", MATH + "philox.h",
          "0xBB67AE85u", "0xBB67AE87u", "operations/test_quantize.py -k stochastic"),
    Fault("top bit of the offset", MATH + "philox.h",
          "offset >> 32 & 0xFFF", "offset >> 32 & 0x7FF",
          "operations/test_quantize.py -k any_shape"),
    Fault("Hadamard order", MATH + "hadamard.h",
          "i ^ 1 << level", "i ^ 1 << (level < 2 ? level : 5 - level)",
          "operations/test_dequantize.py -k shorter_strides"),
    Fault("bfloat16 tie", MATH + "floats.h",
          "0x7FFFu + (bits >> 16 & 1u)", "0x8000u", "operations/test_dequantize.py"),
    Fault("last bit of an exp coefficient", MATH + "expression.h",
          "0x1.5558AEp-5f", "0x1.5558B0p-5f",
          "operations/test_transpose.py -k 'opcode or any_program'"),
    Fault("AMD swizzle", "native/core/geometry.h",
          "(b >> 2) * 2 + (l >> 4 & 1)", "(b >> 2) + (l >> 4 & 1) * 2",
          "operations/test_quantize.py -k swizzled"),
    Fault("offset of a member's float scales", "native/core/groups.h",
          "scale_bytes == 4 ? scales_start / 4 : scales_start", "scales_start",
          "operations/test_grouped.py"),
    Fault("padding between members", "native/core/groups.h",
          "((uint8_t *)q->scales)[scales_start + at] = 0;", "", "operations/test_grouped.py"),

    Fault("tie of a subnormal product", CASTS + "tiles/encode.h",
          "0x8001 : 1", "0x8000 : 1", "operations/test_quantize.py -k round_to_zero"),
    Fault("saturation at -2", CASTS + "tiles/encode.h",
          "format.max_code + format.twos_complement", "format.max_code",
          "operations/test_quantize.py -k mxint8"),
    Fault("tail bits of a transposed row", CASTS + "tiles/packing.h",
          "(rows - count) * unpacked.pitch", "(rows - count) / 2 * unpacked.pitch",
          "operations/test_quantize.py -k any_shape"),
    Fault("last Hadamard sign by column", CASTS + "tiles/hadamard.h",
          "u32_splat(signs >> i << 31)", "u32_splat(signs >> bq_min(i, 14) << 31)",
          "operations/test_quantize.py -k each_hadamard_sign"),
    Fault("least float16 NaN in an amax", CASTS + "tiles/maxima.h",
          "0x03FF03FFu", "0x03FE03FFu", "operations/test_dequantize.py -k amax"),
    Fault("Inf does not spoil its block", CASTS + "non_finite.c",
          "maxima[index] < BQ_EXPONENT_FIELD", "maxima[index] <= BQ_EXPONENT_FIELD",
          "operations/test_quantize.py -k special_values"),
    Fault("padding of the last full band", CASTS + "stores.c",
          "end <= full_lines", "end < full_lines", "operations/test_quantize.py -k swizzled"),
    Fault("dbias order across leading axes", "native/cpu/fusion/quantize.c",
          "part.first_sum = walk->area.top + row;", "part.first_sum = walk->area.top;",
          "operations/test_quantize_fused.py"),
    Fault("tie of an int4 zero point", MATMUL + "int4/weights.c",
          "nearest_integer(below / divisor_for(scale))", "(below / divisor_for(scale) + 0.5f)",
          "operations/test_int4_weights.py"),
    Fault("tie of an int4 search", MATMUL + "int4/search.h",
          "errors[s] < least", "errors[s] <= least", "operations/test_int4_search.py"),
    Fault("tie between candidate scales", CASTS + "tiles/candidates.h",
          "(other->errors + lane) < least", "(other->errors + lane) <= least",
          "operations/test_scale_choice.py"),
    Fault("saturation of an activation", MATMUL + "int4/activations.h",
          "nearest_integer(values[i] / divisor), INT16_MIN",
          "nearest_integer(values[i] / divisor), -INT16_MAX", "operations/test_int4.py"),
    Fault("padding of an odd nibble", MATMUL + "mmt4d/pack.c",
          "plain[(i + 1) * stride] : padding", "plain[(i + 1) * stride] : i < count ? 0 : padding",
          "operations/test_pack.py"),
    Fault("acc in a second chunk of K", MATMUL + "mmt4d/mmt4d.c",
          "step ? job->out : job->acc", "step && !job->acc ? job->out : job->acc",
          "operations/test_mmt4d.py"),

    Fault("tie of the quick E2M1 rounding", GPU + "common/math.cuh",
          "12.375f * unit", "12.376f * unit",
          "operations/test_quantize.py -m gpu -k 'ties and nvfp4'"),
    Fault("padding in a line's second word", GPU + "casts/tile/writer.cuh",
          "words.y & real.y", "words.y", "operations/test_quantize.py -m gpu -k swizzled"),
    Fault("tail bits of a row", GPU + "casts/quantize/rows.cuh",
          "((1u << min(left, 8)) - 1)", "0xFF", "pitfalls/test_padding.py -m gpu -k spare_bits"),
    Fault("order of dbias's partial sums", GPU + "fusion/prologue.cuh",
          "partial_sums[i][threadIdx.x]", "partial_sums[i ^ 1][threadIdx.x]",
          "gpu/test_planned_kernels.py -k test_fused_quantization"),
    Fault("last chunk of a transposed row", GPU + "fusion/transpose.cuh",
          "head + byte + 16 > bytes", "head + byte + 16 >= bytes",
          "gpu/test_planned_kernels.py -k within_its_arrays"),
    Fault("rows past a decoded matrix", GPU + "casts/dequantize/columns.cu",
          "row >= job.x.rows", "row > job.x.rows",
          "operations/test_dequantize.py -m gpu -k every_layout"),
    Fault("stale amax of a second direction", GPU + "casts/group_setup.cu",
          " = *bq_measured_amax(&job, index, 1) = 0.0f", " = 0.0f",
          "operations/test_grouped.py -m gpu"),
    Fault("last segment of a round", GPU + "matmul/mma.cuh",
          "team < product_.shape.teams; team++", "team < min(product_.shape.teams, 5); team++",
          "products/test_matmul.py -m gpu -k every_plan"),
    Fault("large MX scale of an odd row", GPU + "matmul/prepack.cu",
          "mx_needs_fallback(layout.bits, second)", "false",
          "products/test_special_scales.py -m gpu"),
    Fault("staging that does not wait", GPU + "matmul/stage_x.cu",
          "  await_previous_launch();\n  const bq_matrix", "  const bq_matrix",
          "products/test_invariance.py -m gpu -k 'chain and float32'"),
    Fault("order of a split K's ranks", GPU + "matmul/split_k.cuh",
          "int32_t segment = 0; segment < ranks(); segment++",
          "int32_t segment = ranks() - 1; segment >= 0; segment--",
          "products/test_split_ranks.py products/test_invariance.py -m gpu"),
    Fault("skinny kernel's x past K", GPU + "matmul/skinny.cuh",
          "max(0, min(8, columns_left", "max(1, min(8, columns_left",
          "products/test_matmul.py -m gpu -k 'every_plan or any_block'"),
    Fault("four wins a tie", GPU + "casts/quantize/candidates.cuh",
          "errors[1] < errors[0]", "errors[1] <= errors[0]",
          "operations/test_scale_choice.py -m gpu -k four_over_six"),
    Fault("a transform's overflow is lost", GPU + "casts/quantize/direct.cu",
          "__float_as_uint(0x1p125f)", "~0u",
          "gpu/test_everyday_kernels.py -m gpu -k overflow"),
    Fault("a CTA's amax is left out", GPU + "casts/quantize/resident.cu",
          "index < gridDim.x ? slots", "index + 1 < gridDim.x ? slots",
          "gpu/test_everyday_kernels.py -m gpu -k most_that_fits"),
    Fault("infinite scale of x", GPU + "matmul/stage_x.cu",
          "if (isinf(scale)) scale = bq_nan();", "",
          "products/test_special_scales.py -m gpu"),

    Fault("F16C taken for granted", "native/cpu/features.c",
          "return c & bit_F16C;", "return true;",
          "emulated/test_other_cpus.py -k each_of_their_features"),
    Fault("overlap of one byte", "native/core/dispatch.c",
          "second - first < (uint64_t)a->bytes", "second - first + 1 < (uint64_t)a->bytes",
          "api/test_abi.py"),
    Fault("offset at its limit", "native/api/check_operands.c",
          "options->offset < BQ_OFFSET_LIMIT", "options->offset <= BQ_OFFSET_LIMIT",
          "api/test_abi.py"),
    Fault("instruction that reads itself", "native/api/check_expression.c",
          "operands[i] < position", "operands[i] <= position", "api/test_fusion_abi.py"),
    Fault("min_scale with E8M0 scales", "native/api/check_recipe.c",
          "!recipe->min_scale && !recipe->zero_scale", "!recipe->zero_scale", "api/test_abi.py"),

    # The first tests of these call no kernel: the spec must stand without them.
    Fault("spec's tie away from zero", SPEC + "casts/formats.py",
          "fraction >= 0.5 if", "fraction > 0.5 if", "spec/test_spec.py -k 'not cpu'"),
    Fault("spec's stochastic half step", SPEC + "casts/formats.py",
          "(255.5 - random", "(256 - random", "spec/test_spec.py -k 'not cpu'"),
    Fault("spec's operation order", SPEC + "casts/rules.py",
          "a * (t.g * t.r)", "(a * t.g) * t.r", "spec/test_spec_rules.py"),
    Fault("spec's even1 rule", SPEC + "casts/rules.py",
          "rounded_to_bits=1)", "rounded_to_bits=2)", "spec/test_spec_rules.py"),
    Fault("spec's codes of a NaN block", SPEC + "casts/quantize.py",
          "codes[is_nan_block] = 0", "pass", "spec/test_spec_rules.py"),
    Fault("spec's Hadamard order", SPEC + "casts/hadamard.py",
          "in (1, 2, 4, 8)", "in (1, 2, 8, 4)", "spec/test_spec_rules.py"),
    Fault("spec's Philox constant", SPEC + "casts/stochastic.py",
          "0xCD9E8D57", "0xCD9E8D55", "spec/test_spec.py -k 'not cpu'"),
    Fault("spec's dbias order", SPEC + "fusion/fused.py",
          "for k in range(DBIAS_PARTIALS)", "for k in range(DBIAS_PARTIALS)[::-1]",
          "operations/test_quantize_fused.py -k order_of_dbias"),
    Fault("spec's bits kept by Hopper", SPEC + "products/mma.py",
          '"sm90": {"16-bit": Step(16, 25', '"sm90": {"16-bit": Step(16, 24', "spec/test_mma.py"),
    Fault("spec's int4 zero point", SPEC + "products/int4.py",
          "np.rint(quotient(below, scales))", "np.floor(quotient(below, scales) + 0.5)",
          "operations/test_int4_weights.py -k 'ties_to_even and spec'"),
]
# fmt: on


def copy_tree(source: Path, target: Path, *left_out: str) -> None:
    """Times are kept, so that make rebuilds only what a fault touches."""
    ignore = shutil.ignore_patterns("__pycache__", *left_out)
    shutil.copytree(source, target, symlinks=True, ignore=ignore)


def run(folder: Path, *command: str) -> subprocess.CompletedProcess[str]:
    # pytest puts the copy's own packages before any that PYTHONPATH names.
    environment = {name: os.environ[name] for name in os.environ.keys() - {"BLOCKQUANT_LIBRARY"}}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def build(root: Path, make: list[str]) -> None:
    if (result := run(root, "make", "--silent", *make)).returncode:
        raise RuntimeError(f"the build failed:\n{result.stderr}")


def first_failure(root: Path, tests: list[str]) -> list[str] | None:
    """The arguments that repeat it: the test that failed, or `tests` if pytest crashed."""
    flags = ["-xq", "-rfE", "--tb=no"]
    result = run(root / "conformance", sys.executable, "-m", "pytest", *flags, *tests)
    if result.returncode > 1:
        raise RuntimeError(f"pytest {shlex.join(tests)} could not run:\n{result.stdout}")
    failed = re.search(r"^(?:FAILED|ERROR) (\S+::\w+(?:\[.*?\](?= - |$))?)", result.stdout, re.M)
    return None if result.returncode == 0 else [failed[1]] if failed else tests


def is_caught(fault: Fault, sound: Path, make: list[str], whole_suite: bool) -> bool:
    with tempfile.TemporaryDirectory(dir=sound.parent) as folder:
        faulty = Path(folder, "faulty")
        copy_tree(sound, faulty)
        (faulty / fault.file).write_text(fault.planted_text(faulty), "utf-8")
        build(faulty, make)
        failure, verdict = first_failure(faulty, shlex.split(fault.tests)), "caught"
        if not failure and whole_suite:
            failure, verdict = first_failure(faulty, ["."]), "caught late"
    if failure and first_failure(sound, failure):
        raise RuntimeError(f"{shlex.join(failure)} fails without a fault too")
    outcome = f"{verdict} by {shlex.join(failure)}" if failure else "SURVIVED"
    print(f"{fault.name}: {outcome}", flush=True)
    return failure is not None


def has_gpu() -> bool:
    return bool(shutil.which("nvidia-smi")) and "GPU" in run(ROOT, "nvidia-smi", "-L").stdout


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("patterns", nargs="*", default=["*"], help="globs of files or names")
    parser.add_argument("--jobs", type=int, default=1, help="how many faults to try at once")
    parser.add_argument("--build", type=Path, help="a build folder of this checkout to start from")
    parser.add_argument("--make", default="", help="make's arguments; with --build, that build's")
    parser.add_argument("--own-tests", action="store_true", help="do not go on to the whole suite")
    options = parser.parse_args()

    faults = [
        fault
        for fault in FAULTS
        if any(
            fnmatch(text, glob) for text in (fault.name, fault.file) for glob in options.patterns
        )
    ]
    make = shlex.split(options.make)
    if not options.build:
        needs_nvcc = any(fault.needs_gpu for fault in faults) and has_gpu()
        make = ["CFLAGS=-O1", *([] if needs_nvcc else ["NVCC="]), *make]
    for fault in faults:
        fault.planted_text(ROOT)

    with tempfile.TemporaryDirectory() as folder:
        sound = Path(folder, "sound")
        copy_tree(ROOT, sound, ".git", ".venv", ".*_cache", "build", "target", "shared")
        if options.build:
            copy_tree(options.build, sound / "build")
        build(sound, make)
        if not (has_gpu() and "-DBQ_WITH_CUDA" in (sound / "build/c.flags").read_text()):
            for fault in [fault for fault in faults if fault.needs_gpu]:
                print(f"{fault.name}: not planted, for want of a GPU or nvcc")
                faults.remove(fault)
        attempt = partial(is_caught, sound=sound, make=make, whole_suite=not options.own_tests)
        with ThreadPoolExecutor(options.jobs) as pool:
            caught = sum(pool.map(attempt, faults))
    print(f"{caught} of {len(faults)} planted faults were caught")
    return 0 if 0 < caught == len(faults) else 1


if __name__ == "__main__":
    sys.exit(main())
