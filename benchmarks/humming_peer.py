"""Humming (PyPI: humming-kernels) as a rival: padded as vLLM pads it, with PDL off and on."""

import copy
import json

import torch
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config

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
        pad_n_to_multiple=256,
        pad_k_to_multiple=128,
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
    return _both_ways(
        first, "dense", workload.m, lambda i, **how: layers[i](operands.x, **how), len(layers)
    )


def grouped_rivals(experts, x, routings):
    offsets = [torch.nn.functional.pad(sizes.cumsum(0), (1, 0)).int() for sizes in routings]

    def call(i, **how):
        return experts(x, expert_layout=offsets[i], **how)

    return _both_ways(experts, "grouped_contiguous", len(x), call, len(offsets))


def _both_ways(made, gemm_type, m, call, copies):
    """Its own tuning for this M, with only PDL changed."""
    ranges = get_heuristics_config(made.humming_config, gemm_type=gemm_type)
    tuning = next(tuning for low, high, tuning in ranges if low < m <= high)

    def rival(pdl):
        how = {
            "compute_config": json.dumps({"gemm_type": gemm_type}),
            "tuning_config": json.dumps(tuning | {"use_pdl": pdl}),
            "use_pdl": pdl,
        }
        return Rival(lambda i: call(i, **how), copies)

    return {"Humming": rival(False), "Humming with PDL": rival(True)}
