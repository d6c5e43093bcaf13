"""A bad argument gets a clear error, before anything is written."""

import math

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import anygemm as ag

A, B = np.ones((2, 32), np.float32), np.ones((32, 3), np.float32)
I8 = {"a": A.astype(np.int8), "b": B.astype(np.int8), "out": np.full((2, 3), 7, np.int32)}
GROUPED = {"b": np.stack([B, B]), "group_sizes": [1, 1]}
HUGE = np.broadcast_to(np.float32(1), (2, 1 << 30))

CASES = [
    (TypeError, "a must be a NumPy", {"a": "text"}),
    (TypeError, "b must be a NumPy", {"b": None}),
    (TypeError, "c must be a NumPy", {"c": ag.quantize(A, "mxfp4")}),
    (TypeError, "a is int64; convert", {"a": A.astype(np.int64)}),
    (TypeError, "b is bool", {"b": B.astype(bool)}),
    (TypeError, "c is object", {"c": np.array([None] * 3)}),
    (TypeError, "a is a masked array", {"a": np.ma.array(A)}),
    (ValueError, "a is a scalar", {"a": np.float32(1)}),
    (ValueError, r"need \.T", {"b": B.T}),
    (ValueError, r"need \.T", {"b": ag.quantize(B.T, "mxfp4")}),
    (ValueError, "do not broadcast", {"a": np.stack([A] * 2), "b": np.stack([B] * 3)}),
    (ValueError, "c is .* does not broadcast", {"c": np.ones(2, np.float32)}),
    (ValueError, "c is .* does not broadcast", {"c": np.ones((2, 2, 3), np.float32)}),
    (ValueError, "at most 536870912", {"a": HUGE, "b": HUGE.T}),
    (ValueError, r"out is \(3, 2\)", {"out": np.full((3, 2), 7, np.float32)}),
    (TypeError, "out is uint8", {"out": np.full((2, 3), 7, np.uint8)}),
    (ValueError, "out cannot be written", {"out": np.broadcast_to(np.float32(7), (2, 3))}),
    (ValueError, "out cannot be written", {"out": np.full((2, 3), 7, ">f4")}),
    (ValueError, "out cannot be written", {"out": [[7] * 3] * 2}),
    (ValueError, "overlaps itself", {"out": as_strided(np.full(9, 7, np.float32), (2, 3), (8, 4))}),
    (TypeError, "out_dtype is float16", {"out_dtype": "float16"}),
    (TypeError, "out_dtype is 'half32'", {"out_dtype": "half32"}),
    (TypeError, "alpha is complex", {"alpha": 1j}),
    (TypeError, "a is complex", {"a": A.astype(np.complex64)}),
    (TypeError, "alpha must be a number", {"alpha": "2"}),
    (ValueError, "beta is .* one number", {"beta": np.ones(2)}),
    (
        TypeError,
        "int32 result needs int8",
        {"a": ag.quantize(A, "mxint8"), "b": I8["b"], "out": I8["out"]},
    ),
    (TypeError, "alpha must hold 32-bit integers", I8 | {"alpha": 0.5}),
    (TypeError, "c must hold 32-bit integers", I8 | {"c": np.ones(3)}),
    (TypeError, "epilogue leaves the integers", I8 | {"epilogue": "gelu"}),
    (TypeError, "takes no epilogue", {"out": np.full((2, 3), 7, np.complex64), "epilogue": "relu"}),
    (ValueError, "epilogue must be", {"epilogue": "swish"}),
    (TypeError, "numpy.exp", {"epilogue": math.exp}),
    (TypeError, "calls arctan", {"epilogue": np.arctan}),
    (TypeError, "only its value", {"epilogue": lambda x: x + np.ones(3)}),
    (TypeError, "only its value", {"epilogue": lambda x: None}),
    (ValueError, "device must be", {"device": "tpu"}),
    (ValueError, "it knows gfx90a", {"device": "sim:gfx1"}),
    (ValueError, "solution 'fastest' cannot", {"solution": "fastest"}),
    (TypeError, "solution must be", {"solution": 3}),
    (ValueError, r"b \[E, K, N\]", {"group_sizes": [2]}),
    (ValueError, "one size for each", GROUPED | {"group_sizes": [2]}),
    (TypeError, "group_sizes is float64", GROUPED | {"group_sizes": [1.0, 1.0]}),
    (ValueError, "must not be negative", GROUPED | {"group_sizes": [3, -1]}),
    (ValueError, "add up to at most", GROUPED | {"group_sizes": [2, 1]}),
    (ValueError, "c is .* does not broadcast", GROUPED | {"c": np.ones((3, 3))}),
]


@pytest.mark.parametrize(("error", "message", "changes"), CASES, ids=[case[1] for case in CASES])
def test_is_refused(error, message, changes, device):
    arguments = {"a": A, "b": B, "out": np.full((2, 3), 7, np.float32), "device": device} | changes
    with pytest.raises(error, match=message):
        (ag.grouped_gemm if "group_sizes" in changes else ag.gemm)(**arguments)
    assert (np.asarray(arguments["out"]) == 7).all()


def test_interleaved_out_is_taken():
    out = as_strided(np.zeros(8, np.float32), (2, 3), (12, 8))
    assert (ag.gemm(A, B, out=out) == 32).all()


@pytest.mark.parametrize("count", [0, -1, 10**6])
def test_thread_count(count):
    with pytest.raises(ValueError, match="from 1 to"):
        ag.set_num_threads(count)


def test_plan_prints_and_has_assembly():
    plan = ag.explain(A, ag.quantize(B.T, "mxfp6").T)
    assert "M=2 N=3 K=32, float32 x mxfp6 -> float32" in str(plan) and "few_rows" in plan.assembly
