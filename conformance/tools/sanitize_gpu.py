"""Runs every GPU kernel under each tool of compute-sanitizer, and fails on any finding.

Each array is an allocation of its own and of its exact size, so that a stray access is seen. The
results are copied to the host, so initcheck also reports a byte that no kernel wrote.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from functools import partial

os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"

import numpy as np

import blockquant as bq
import blockquant_spec as spec
from blockquant import Plan
from gpu import test_planned_kernels as planned
from support import devices
from support.cases import BFLOAT16, FLOAT16, FLOAT32, random_values
from support.harness import assert_same_result, each_kernel
from support.strategies import as_tuple

TOOLS = ("memcheck", "racecheck", "initcheck", "synccheck")
# initcheck does not see what TMA stores, so these write over poison rather than into new memory.
MAY_STORE_BY_TMA = {
    "quantize_cuda_tiles_tma",
    "quantize_cuda_block_per_tile",
    "quantize_fused_cuda",
}

ROW_COL, ROW_TRANSPOSE = planned.ROW_COL, planned.ROW_TRANSPOSE
RAGGED = {"group_rows": planned.RAGGED}
CASTS = [
    ((130, 272), "nvfp4", {"scale_layout": "128x4"}),
    ((33, 45), "mxfp6_e2m3", {"rounding": "stochastic", "scale_layout": "8x4"}),
    ((1152, 256), "nvfp4", {"direction": ROW_TRANSPOSE, "hadamard": "transpose"}),
    ((1184, 384), "mxfp8", {"direction": ROW_COL, "scale_layout": "128x4"}),
    ((259, 131), "mxfp4:modelopt", {"direction": ("col", "transpose"), "scale_layout": "amd"}),
    ((260, 264), "fp8_128x128", {"direction": ROW_TRANSPOSE, "scale_layout": "mn_major"}),
    ((288, 160), "nvfp4_2d", {"direction": ROW_COL, "rounding": "stochastic"}),
    ((440, 136), "nvfp4", {"direction": ROW_TRANSPOSE, "scale_layout": "128x4", **RAGGED}),
    ((136, 440), "mxfp6_e3m2", {"direction": ROW_COL, "group_cols": planned.RAGGED}),
    (
        (60000,),
        "mxfp8",
        {"direction": ROW_TRANSPOSE, "group_cols": [8, 129, 9, 3, 136, 64], **RAGGED},
    ),
    # Enough tiles that each block's rings wrap.
    ((128 * 1600, 8), "nvfp4", {"direction": ROW_TRANSPOSE}),
]


class Exercise:
    def __init__(self):
        self.gpu = devices.gpu_or_skip()
        self.unused = {k.name for k in bq.kernels() if k.backend == "cuda" and k.runnable}

    def results(self, op, call):
        for kernel, result in each_kernel(self.gpu, op, call):
            self.unused.discard(kernel.name)
            yield result

    def array(self, op, call, want):
        for got in self.results(op, call):
            devices.assert_same_bits(self.gpu.get(got), want, op)

    def quantized(self, op, quantize, wanted):
        def call():
            out = quantize()
            if bq.last_kernel() not in MAY_STORE_BY_TMA:
                return out
            for q in as_tuple(out):
                q.data.fill_(devices.POISON)
            return quantize(out=out)

        for results in self.results(op, call):
            planned.assert_same_results(self.gpu, results, wanted)
        return results

    def casts(self, x, recipe, options):
        grouped = "group_rows" in options or "group_cols" in options
        name = "quantize_grouped" if grouped else "quantize"
        source, wanted = self.gpu.put(x), getattr(spec, name)(x, recipe, **options)
        quantize = partial(getattr(bq, name), source, recipe, **options)
        results = self.quantized("quantize", quantize, wanted)
        for got, want in zip(as_tuple(results), as_tuple(wanted), strict=True):
            values = spec.dequantize(want, x.dtype)
            self.array("dequantize", partial(bq.dequantize, got, x.dtype), values)
            if not grouped:
                for q in self.results("convert_scales", partial(bq.convert_scales, got, "linear")):
                    assert_same_result(self.gpu, q, spec.convert_scales(want, "linear"))
        self.array("amax", partial(bq.amax, source), spec.amax(x))

    def refused_sizes(self):
        x, sizes = self.gpu.put(np.ones((64, 64), np.float32)), self.gpu.put(np.array([60, 60]))
        assert int(bq.quantize_grouped(x, "nvfp4", group_rows=sizes).status) == 2

    def fused_casts(self, shape, dtype, recipe, options, plan):
        arrays = planned.fused_inputs(shape, dtype)
        wanted = spec.quantize_fused(planned.gelu_and_gain, arrays, recipe, **options)
        arguments = planned.gelu_and_gain, [*map(self.gpu.put, arrays)], recipe
        if plan and plan.tma_load and not bq.Card.of().has_tma:
            return
        # A plan replaces each row's own, so all would then run one kernel.
        with_plan = {"plan": plan.replace(tma_store=False)} if plan else {}
        quantize = partial(bq.quantize_fused, *arguments, **options, **with_plan)
        self.quantized("quantize_fused", quantize, wanted)

    def transposes(self, shape, axes, size):
        x = planned.integers(shape, size)
        self.array("transpose", partial(bq.transpose, self.gpu.put(x), axes), x.transpose(axes))

    def transpose_by_tma_stores(self):
        x = planned.integers((304, 272), 2)
        out = self.gpu.put(np.zeros_like(x.T))
        bq.transpose(self.gpu.put(x), plan=Plan(tma_store=bq.Card.of().has_tma), out=out)
        devices.assert_same_bits(self.gpu.get(out), x.T, "TMA stores")

    def fused_transposes(self, shape, dtype):
        arrays = planned.fused_inputs(shape, dtype)
        call = partial(bq.transpose_fused, planned.gelu_and_gain, [*map(self.gpu.put, arrays)])
        self.array("transpose_fused", call, spec.transpose_fused(planned.gelu_and_gain, arrays))

    def run(self):
        for index, (shape, recipe, options) in enumerate(CASTS):
            dtype = (BFLOAT16, FLOAT32, BFLOAT16, FLOAT16)[index % 4]
            self.casts(random_values(shape, dtype, index), recipe, options)
        self.refused_sizes()
        for row in planned.FUSED:
            self.fused_casts(*row)
        for shape, axes in planned.PERMUTATIONS:
            for size in (1, 2, 4, 8):
                self.transposes(shape, axes, size)
        self.transpose_by_tma_stores()
        for shape, dtype in [((304, 272), BFLOAT16), ((259, 131), FLOAT32), ((9, 3), FLOAT16)]:
            self.fused_transposes(shape, dtype)
        assert not self.unused, f"no call reached {sorted(self.unused)}"
        print("every kernel gave the spec's bytes")


def run_tools(tools):
    """All at once, since each is slow and uses one core. Returns whether all were clean."""
    runs = []
    for tool in tools:
        log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        command += [sys.executable, __file__, "--exercise"]
        runs.append((tool, log, subprocess.Popen(command, stdout=log, stderr=log)))
    for tool, log, process in runs:
        process.wait()
        log.seek(0)
        print(f"== {tool}: {'FAILED' if process.returncode else 'clean'}\n{log.read()}")
    return not any(process.returncode for _, _, process in runs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=TOOLS)
    parser.add_argument("--exercise", action="store_true", help="make the calls, under no tool")
    arguments = parser.parse_args()
    if arguments.exercise:
        Exercise().run()
    elif not run_tools(arguments.tools):
        sys.exit(1)


if __name__ == "__main__":
    main()
