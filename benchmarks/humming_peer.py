"""Humming (PyPI: humming-kernels) as a rival: padded as vLLM pads it, with PDL off and on."""

import copy
import json

import torch
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config
from int4_checkpoint import as_words, checkpoint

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
    made = _empty_layer(weights.shape, weights.dtype, WEIGHTS[format], fp8_inputs)
    made.load_from_unquantized(weights.contiguous())
    made.transform()
    return made


def integer_layer(held):
    """From our own codes, scales and zero points."""
    tensors = {"weight": held.words, "weight_scale": held.scales}
    config = {"dtype": "int4", "group_size": held.group_size}
    if held.zero_points is not None:
        tensors["zero_point"], config["has_zero_point"] = as_words(held.zero_points.T).T, True
    n, words = held.words.shape
    made = _empty_layer((n, 8 * words), held.scales.dtype, config)
    made.load_from_tensors(tensors)
    made.transform()
    return made


def rivals(operands):
    workload = operands.workload
    if held := checkpoint(operands):
        first = integer_layer(held)
    elif workload.b in WEIGHTS and workload.a in ("bfloat16", "fp8_row"):
        first = layer(operands.b.dequantize("bfloat16").T, workload.b, workload.a == "fp8_row")
    else:
        return {}
    layers = [first, *(copy.deepcopy(first) for _ in operands.copies(operands.b, lambda: None)[1:])]
    return _both_ways(
        first, "dense", workload.m, lambda i, **how: layers[i](operands.x, **how), len(layers)
    )


def grouped_rivals(experts, x, routings):
    offsets = [torch.nn.functional.pad(sizes.cumsum(0), (1, 0)).int() for sizes in routings]

    def call(i, **how):
        return experts(x, expert_layout=offsets[i], **how)

    return _both_ways(experts, "grouped_contiguous", len(x), call, len(offsets))


def _empty_layer(shape, dtype, weight_config, fp8_inputs=False):
    *experts, n, k = shape
    return HummingLayer(
        shape_n=n,
        shape_k=k,
        pad_n_to_multiple=256,
        pad_k_to_multiple=128,
        weight_config=dict(weight_config),
        input_config={"dtype": "float8e4m3"} if fp8_inputs else None,
        num_experts=experts[0] if experts else None,
        torch_dtype=dtype,
    ).cuda()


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
