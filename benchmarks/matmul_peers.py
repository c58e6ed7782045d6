"""Other libraries' 4-bit matmuls, and IREE's mmt4d. Each is imported only when it is asked for.

A 4-bit peer takes a Problem, and returns a function that readies it for one x. That in turn
returns a call for each copy of the weights.
"""

import ctypes
import itertools
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import blockquant as bq

GROUP = 128

Calls = list[Callable[[], Any]]
Ready = Callable[[Any], Calls]


class Problem(NamedTuple):
    """Weights of (codes - 8) * scales, in enough copies to overflow the caches."""

    codes: Any
    scales: Any
    copies: int
    threads: int


def onnxruntime(problem: Problem) -> Ready:
    import onnxruntime as ort
    from onnx import TensorProto, helper, numpy_helper

    n, k = problem.codes.shape
    data = (problem.codes[:, 0::2] | problem.codes[:, 1::2] << 4).reshape(n, -1, GROUP // 2)
    sizes = {"K": k, "N": n, "bits": 4, "block_size": GROUP, "accuracy_level": 4}
    graph = helper.make_graph(
        [helper.make_node("MatMulNBits", ["x", "w", "s"], ["y"], domain="com.microsoft", **sizes)],
        "int4",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["M", k])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["M", n])],
        [numpy_helper.from_array(data, "w"), numpy_helper.from_array(problem.scales, "s")],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = problem.threads, 1
    # Each session has a pool of its own, which must not spin while another session runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    sessions = [ort.InferenceSession(model, options) for _ in range(problem.copies)]
    return lambda x: [partial(lambda s: s.run(None, {"x": x})[0], s) for s in sessions]


def torch_bf16(problem: Problem) -> Ready:
    import torch

    torch.set_num_threads(problem.threads)
    aten = torch.ops.aten
    packed = aten._convert_weight_to_int4pack_for_cpu(torch.tensor(problem.codes).int(), 1)
    scales = torch.tensor(problem.scales.T.copy()).bfloat16()
    pairs = torch.stack([scales, torch.zeros_like(scales)], -1)
    copies = [(packed.clone(), pairs.clone()) for _ in range(problem.copies)]

    def ready(x: Any) -> Calls:
        x = torch.tensor(x).bfloat16()
        return [partial(aten._weight_int4pack_mm_for_cpu, x, w, GROUP, s) for w, s in copies]

    return ready


class Ggml:
    """The CPU backend of a ggml that the user built, on one thread."""

    F32, Q4_0, MXFP4 = 0, 2, 39

    class Arena(ctypes.Structure):
        _fields_ = [("bytes", ctypes.c_size_t), ("at", ctypes.c_void_p), ("lazy", ctypes.c_bool)]

    def __init__(self, path: str) -> None:
        self.library = ctypes.CDLL(path)
        self.silence = ctypes.CFUNCTYPE(None)(lambda: None)
        self.call("log_set", self.silence, 0)
        self.backend = self.call("backend_cpu_init")
        self.call("backend_cpu_set_n_threads", self.backend, 1)
        self.device = self.call("backend_get_device", self.backend)
        self.plain = self.call("backend_cpu_buffer_type")
        registry = self.call("backend_cpu_reg")
        lister = self.call(
            "backend_reg_get_proc_address", registry, b"ggml_backend_dev_get_extra_bufts"
        )
        kinds = ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.c_void_p)(lister)
        self.repacking = list(itertools.takewhile(bool, kinds(self.device)))

    def call(self, name: str, *arguments: Any, returns: Any = ctypes.c_void_p) -> Any:
        function = getattr(self.library, f"ggml_{name}")
        function.restype = returns
        return function(*(ctypes.c_int64(a) if isinstance(a, int) else a for a in arguments))

    def matrix(self, kind: int, shape: tuple[int, ...]) -> tuple[int, int]:
        context = self.call("init", self.Arena(1 << 18, None, True))
        return context, self.call("new_tensor_2d", context, kind, *shape[::-1])

    def fill(self, tensor: int, array: Any) -> None:
        self.call("backend_tensor_set", tensor, array.ctypes.data, 0, array.nbytes)

    def weights(self, kind: int, codes: Any, scales: Any) -> int:
        """Upload one scale for each 32 codes, to the first buffer type that can repack them."""
        codes = codes.reshape(*scales.shape, 2, 16)
        blocks = np.dstack([scales[..., None].view(np.uint8), codes[:, :, 0] | codes[:, :, 1] << 4])
        shape = len(codes), codes[0].size
        for buffer_type in self.repacking:
            context, w = self.matrix(kind, shape)
            buffer = self.call("backend_alloc_ctx_tensors_from_buft", context, buffer_type)
            y = self.call("mul_mat", context, w, self.matrix(self.F32, (16, shape[1]))[1])
            if self.call("backend_dev_supports_op", self.device, y, returns=ctypes.c_bool):
                self.fill(w, blocks)
                return w
            self.call("backend_buffer_free", buffer)
        raise SystemExit("this ggml cannot repack the weights; build it for this CPU")

    def product(self, w: int, outputs: int, x: Any) -> Callable[[], Any]:
        context, activations = self.matrix(self.F32, x.shape)
        y, graph = self.call("mul_mat", context, w, activations), self.call("new_graph", context)
        self.call("build_forward_expand", graph, y)
        buffer = self.call("backend_alloc_ctx_tensors_from_buft", context, self.plain)
        self.fill(activations, x)
        result = (ctypes.c_float * (len(x) * outputs)).from_address(self.call("get_data", y))
        result = np.frombuffer(result, np.float32).reshape(len(x), outputs)

        def run() -> Any:
            self.call("backend_graph_compute", self.backend, graph)
            return result

        weakref.finalize(run, self.call, "backend_buffer_free", buffer)
        return run


def iree_int4(problem: Problem) -> Ready:
    """IREE's recipe on weights that are already in its 1x32x8 tiles, which is its fastest form."""
    n, k = problem.codes.shape
    by_group = problem.codes.reshape(n, -1, GROUP).swapaxes(0, 1)
    data = bq.pack(by_group.view("uint4"), (32, 8)).view(np.int8)
    scales = np.ascontiguousarray(problem.scales.T).reshape(-1, n // 32, 32)
    arrays = data, scales, np.full_like(scales, 8)
    copies = [[_to_iree(each) for each in arrays] for _ in range(problem.copies)]
    # Without VNNI, IREE has no micro-kernel for these types, and generated code is faster.
    ukernels = "all" if runs("vnni") else "none"
    template = Path(__file__).with_name("iree_int4.mlir").read_text(encoding="utf-8")

    def ready(x: Any) -> Calls:
        source = template
        for name, size in (("{M}", len(x)), ("{G}", k // GROUP), ("{P}", n // 32)):
            source = source.replace(name, str(size))
        main, x = _compile(source, ukernels), _to_iree(x.reshape(len(x), -1, GROUP))
        return [partial(main, x, *copy) for copy in copies]

    return ready


def iree_mmt4d(lhs: Any, rhs: Any, copies: int) -> Calls:
    left, right = (f"tensor<{'x'.join(map(str, a.shape))}xi{8 * a.itemsize}>" for a in (lhs, rhs))
    out = f"tensor<{len(lhs)}x{len(rhs)}x{lhs.shape[2]}x{rhs.shape[2]}xi32>"
    source = f"""func.func @main(%a: {left}, %b: {right}) -> {out} {{
      %zero = arith.constant 0 : i32
      %empty = tensor.empty() : {out}
      %zeros = linalg.fill ins(%zero : i32) outs(%empty : {out}) -> {out}
      %c = linalg.mmt4d ins(%a, %b : {left}, {right}) outs(%zeros : {out}) -> {out}
      return %c : {out}
    }}"""
    main, lhs = _compile(source, "all"), _to_iree(lhs)
    return [partial(main, lhs, _to_iree(rhs)) for _ in range(copies)]


def runs(isa: str) -> bool:
    return any(kernel.runnable and kernel.name.endswith(isa) for kernel in bq.kernels())


def _compile(source: str, ukernels: str) -> Any:
    from iree import compiler, runtime

    # The compiler is another process, from which nothing is hidden.
    flags = [
        "--iree-hal-target-device=local",
        "--iree-hal-local-target-device-backends=llvm-cpu",
        f"--iree-llvmcpu-target-cpu={'znver3' if runs('avx2') and not runs('avx512') else 'host'}",
        f"--iree-llvmcpu-enable-ukernels={ukernels}",
    ]
    binary = compiler.compile_str(source, extra_args=flags)
    return runtime.load_vm_flatbuffer(binary, driver="local-sync").main


def _to_iree(array: Any) -> Any:
    from iree import runtime

    return runtime.asdevicearray(runtime.get_device("local-sync"), array)
