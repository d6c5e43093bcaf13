"""ggml's plain and repacked kernels as rivals, for one row. They round the activations to int8.

GGML_LIB is the folder that holds libggml-cpu.so. Build it for this CPU (GGML_NATIVE), for
instance from llama-cpp-python's source: generic builds are many times slower.
"""

import ctypes
import os
from ctypes import c_int, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path

import numpy as np

import anygemm as ag
from anygemm.bench import Rival
from anygemm.checkpoints import ggml

F32 = 0
MAX_ERROR = 0.03
"""Rounding the activations costs a third of this share of the largest result."""


class Settings(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", ctypes.c_bool))


def call(name, *arguments, result=c_void_p):
    function = getattr(library(), f"ggml_{name}")
    function.restype = result
    return result(function(*arguments))


@cache
def library():
    return ctypes.CDLL(Path(os.environ["GGML_LIB"], "libggml-cpu.so"))


def joined(values, bits, shape):
    """Undoes `ggml._fields`, for runs of bytes that have this shape."""
    fields = values.reshape(*shape[:-1], 8 // bits, shape[-1]) & (1 << bits) - 1
    return np.bitwise_or.reduce(fields << np.arange(0, 8, bits, dtype=np.uint8)[:, None], axis=-2)


def records_of(weights, kind):
    """Stores [N, K] weights as ggml does."""
    codes, planes = weights.codes(), weights.planes()
    records = np.zeros(codes.size // kind.length, kind.dtype)
    for name in records.dtype.names:
        shape = records[name].shape
        if name == "low":
            values = joined(codes, 4, shape)
        elif name == "high" and kind.length == 32:
            values = np.packbits(codes >> 4, bitorder="little")
        elif name == "high":
            values = joined(codes >> 4, kind.format.element.bits - 4, shape)
        elif name == "signed":
            values = codes ^ 128
        elif name == "dmin":
            values = -planes["super_offsets"]
        elif name == "sixes":
            sixes = np.stack([planes[x].reshape(-1, 2, 4) for x in ("scales", "offsets")], axis=1)
            first, last = sixes.view(np.uint8).transpose(2, 0, 1, 3)
            values = np.hstack([first | last >> 4 << 6, joined(last, 4, (len(last), 1, 4))])
        else:
            values = planes[name]
        records[name] = values.reshape(shape)
    return records


def allocated(type, rows, columns, buffer_type):
    context = call("init", Settings(1 << 20, None, True))
    tensor = call("new_tensor_2d", context, type, c_int64(columns), c_int64(rows))
    call("backend_alloc_ctx_tensors_from_buft", context, buffer_type)
    return tensor


def fill(tensor, data):
    call("backend_tensor_set", tensor, data.tobytes(), c_size_t(0), c_size_t(data.nbytes))


def repacking_buffer_type():
    find = call(
        "backend_reg_get_proc_address", call("backend_cpu_reg"), b"ggml_backend_dev_get_extra_bufts"
    )
    extras = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(find.value)(None)
    names = (ctypes.string_at(call("backend_buft_name", c_void_p(extras[i]))) for i in range(4))
    return next(c_void_p(extras[i]) for i, name in enumerate(names) if name == b"CPU_REPACK")


def rival(operands, type, records, buffer_type):
    """Gives None if ggml has no kernel for weights of this type in such a buffer."""
    n, k = operands.workload.n, operands.workload.k
    backend, plain = call("backend_cpu_init"), call("backend_cpu_buffer_type")
    call("backend_cpu_set_n_threads", backend, ag.get_num_threads())
    x, products = allocated(F32, 1, k, plain), []
    fill(x, operands.a)
    for _ in operands.copies(operands.b, lambda: None):
        weights = allocated(type, n, k, buffer_type)
        context = call("init", Settings(1 << 20, None, True))
        result = call("mul_mat", context, weights, x)
        if not call("backend_supports_op", backend, result, result=ctypes.c_bool):
            return None
        fill(weights, records)
        graph = call("new_graph", context)
        call("build_forward_expand", graph, result)
        call("backend_alloc_ctx_tensors_from_buft", context, plain)
        values = ctypes.cast(call("get_data", result), ctypes.POINTER(ctypes.c_float))
        products.append((graph, np.ctypeslib.as_array(values, (1, n))))

    def multiply(i):
        call("backend_graph_compute", backend, products[i][0], result=c_int)
        return products[i][1]

    expected = ag.gemm(operands.a, operands.b)
    assert np.abs(multiply(0) - expected).max() < MAX_ERROR * np.abs(expected).max()
    return Rival(multiply, len(products))


def rivals(operands):
    workload = operands.workload
    format = getattr(operands.b, "format", None)
    type = next((i for i, kind in ggml.BLOCK_TYPES.items() if kind.format == format), None)
    has_type = type is not None and not format.tensor_scale
    if not has_type or (workload.a, workload.m) != ("float32", 1) or "GGML_LIB" not in os.environ:
        return {}
    records = records_of(operands.b.T, ggml.BLOCK_TYPES[type])
    buffers = {"ggml": call("backend_cpu_buffer_type"), "ggml repacked": repacking_buffer_type()}
    found = {name: rival(operands, type, records, buffer) for name, buffer in buffers.items()}
    return {name: x for name, x in found.items() if x}
