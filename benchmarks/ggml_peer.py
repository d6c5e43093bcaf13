"""ggml's repacked MXFP4 kernel as a rival. It rounds the activations to int8.

GGML_LIB is the folder that holds libggml-cpu.so. Build it for this CPU (GGML_NATIVE), for
instance from llama-cpp-python's source: generic builds are many times slower.
"""

import ctypes
import os
from ctypes import c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np

import anygemm as ag
from anygemm.bench import Rival

F32, MXFP4 = 0, 39


class Settings(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", ctypes.c_bool))


def call(name, *arguments):
    function = getattr(ctypes.CDLL(Path(os.environ["GGML_LIB"], "libggml-cpu.so")), f"ggml_{name}")
    function.restype = c_void_p
    return c_void_p(function(*arguments))


def held(type, rows, columns, data, buffer_type):
    context = call("init", Settings(1 << 20, None, True))
    tensor = call("new_tensor_2d", context, type, c_int64(columns), c_int64(rows))
    call("backend_alloc_ctx_tensors_from_buft", context, buffer_type)
    call("backend_tensor_set", tensor, data.tobytes(), c_size_t(0), c_size_t(data.nbytes))
    return tensor


def rivals(operands):
    workload = operands.workload
    if (workload.a, workload.b, workload.m) != (
        "float32",
        "mxfp4",
        1,
    ) or "GGML_LIB" not in os.environ:
        return {}
    backend, plain = call("backend_cpu_init"), call("backend_cpu_buffer_type")
    call("backend_cpu_set_n_threads", backend, ag.get_num_threads())
    find = call(
        "backend_reg_get_proc_address", call("backend_cpu_reg"), b"ggml_backend_dev_get_extra_bufts"
    )
    extras = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(find.value)(None)
    names = (ctypes.string_at(call("backend_buft_name", c_void_p(extras[i]))) for i in range(4))
    repacking = next(c_void_p(extras[i]) for i, name in enumerate(names) if name == b"CPU_REPACK")

    codes = operands.b.T.codes().reshape(workload.n, -1, 2, 16)
    blocks = np.concatenate(
        [operands.b.T.scales()[..., None], codes[:, :, 0] | codes[:, :, 1] << 4], axis=2
    )
    x, products = held(F32, 1, workload.k, operands.a, plain), []
    for _ in operands.copies(operands.b, lambda: None):
        context = call("init", Settings(1 << 20, None, True))
        result = call("mul_mat", context, held(MXFP4, workload.n, workload.k, blocks, repacking), x)
        graph = call("new_graph", context)
        call("build_forward_expand", graph, result)
        call("backend_alloc_ctx_tensors_from_buft", context, plain)
        values = ctypes.cast(call("get_data", result), ctypes.POINTER(ctypes.c_float))
        products.append((graph, np.ctypeslib.as_array(values, (1, workload.n))))
    compute = ctypes.CDLL(Path(os.environ["GGML_LIB"], "libggml-cpu.so")).ggml_backend_graph_compute
    compute.restype = c_int

    def multiply(i):
        compute(backend, products[i][0])
        return products[i][1]

    return {"ggml": Rival(multiply, len(products))}
