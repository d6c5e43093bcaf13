"""Any 16-bit scale or offset gives the reference's result, beside ordinary ones."""

import ml_dtypes
import numpy as np
import pytest

import anygemm as ag
from anygemm import reference
from anygemm.conformance import data
from anygemm.conformance.cases import Q4_K
from anygemm.formats import blocks

N, K = 8, 384
PLANES = [
    ("bfloat16", ag.FORMATS["int4"], "scales"),
    ("float16", ag.Format("uint4", "float16", 128, zero_point="stored"), "scales"),
    ("bfloat16", Q4_K, "super_offsets"),
    ("bfloat16", ag.Format("uint5", "float16", 32, offset=True), "offsets"),
    ("float16", ag.Format("uint4", "bfloat16", 64, offset=True), "offsets"),
    ("bfloat16", Q4_K, "super_scales"),
]
RUNS = [
    *((device, *x) for device in ("cpu", "sim:sm_90", "sim:gfx950") for x in PLANES[:3]),
    *(("cpu", *x) for x in PLANES[3:]),
    *(pytest.param("cuda:0", *x, marks=pytest.mark.gpu) for x in PLANES),
]


def special_values(dtype):
    """Each list gets a tensor of its own, since one scale can send a tensor down the slow path."""
    info = ml_dtypes.finfo(dtype)
    largest, least = float(info.max), float(info.smallest_subnormal)
    return {
        "zero and negative": [0.0, -0.0, -0.75],
        "subnormal": [least, -3 * least, float(info.smallest_normal)],
        "far apart": [65504, -(2.0**-24), 2.0**-14],
        "largest": [largest, -least, -largest],
        "not finite": [np.nan, np.inf, -np.inf],
    }


@pytest.mark.parametrize("m", [2, 17])
@pytest.mark.parametrize(("device", "a", "format", "plane"), RUNS, ids=str)
def test_special_values(device, a, format, plane, m):
    random = np.random.default_rng(0)
    for name, values in special_values(format.plane(plane).dtype).items():
        held = data.block_values((N, K), format, False, random)
        grid = getattr(held, plane)
        # They fill three rows, and go first, last and by turns in three more. Two rows are plain.
        grid[:3], grid[3, 0], grid[4, -1] = np.array(values)[:, None], values[0], values[1]
        grid[5] = np.resize(values, grid.shape[1])
        x = random.standard_normal((m, K)) / 256
        x[0, :256] = 0  # What is left of this row's sums is not hidden by a large first block.
        if a == "bfloat16" and name == "subnormal":
            x[1] *= 2.0**60  # This lifts the products above what the bound allows for underflow.
        x = x.astype(a)
        weights, exact = data.quantized(held, format, device)
        sizes = x, blocks.magnitudes(held, format).T
        expected = reference.product(x, exact.T, magnitudes=sizes)
        result = ag.gemm(x, weights.T, out_dtype="float32", device=device)
        assert not expected.misses(result).any(), name
        assert np.isnan(result).any(axis=0).sum() == 6 * (name == "not finite")
