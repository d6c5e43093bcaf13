"""Humming (PyPI: humming-kernels), with its default settings, as a rival."""

import copy

import torch
from humming.layer import HummingLayer

from anygemm.bench import Rival

_MX = {"group_size": 32, "scale_dtype": "float8e8m0"}
WEIGHTS = {
    "mxfp4": {"dtype": "float4e2m1", **_MX},
    "mxfp6": {"dtype": "float6e2m3", **_MX},
    "mxfp8": {"dtype": "float8e4m3", **_MX},
    "nvfp4": {
        "dtype": "float4e2m1",
        "group_size": 16,
        "scale_dtype": "float8e4m3",
        "scale_2_type": "tensor",
    },
}


def layer(weights, format, fp8_inputs=False):
    """From dense weights, [N, K] or [E, N, K]. It quantizes them in its own way."""
    *experts, n, k = weights.shape
    made = HummingLayer(
        shape_n=n,
        shape_k=k,
        weight_config=dict(WEIGHTS[format]),
        input_config={"dtype": "float8e4m3"} if fp8_inputs else None,
        num_experts=experts[0] if experts else None,
        torch_dtype=weights.dtype,
    ).cuda()
    made.load_from_unquantized(weights.contiguous())
    made.transform()
    return made


def rivals(operands):
    workload = operands.workload
    if workload.b not in WEIGHTS or workload.a not in ("bfloat16", "fp8_row"):
        return {}
    first = layer(operands.b.dequantize("bfloat16").T, workload.b, workload.a == "fp8_row")
    layers = [first, *(copy.deepcopy(first) for _ in operands.copies(operands.b, lambda: None)[1:])]
    return {"Humming": Rival(lambda i: layers[i](operands.x), len(layers))}


def grouped_rival(experts, x, routings):
    offsets = [torch.nn.functional.pad(sizes.cumsum(0), (1, 0)).int() for sizes in routings]
    kind = {"gemm_type": "grouped_contiguous"}
    return Rival(lambda i: experts(x, expert_layout=offsets[i], compute_config=kind), len(offsets))
