"""The benchmark's operands are realistic, and its check tells right from wrong."""

import numpy as np
import pytest

import anygemm as ag
from anygemm.bench.weights import integer_tensor, rebuilt
from anygemm.bench.workload import Workload, WorkloadData
from anygemm.conformance.cases import ACT_ORDER, Q4_K

FORMATS = [
    ag.Format("uint4", "bfloat16", 128, zero_point="stored"),
    ag.Format("uint5", "float16", 32, offset=True),
    ag.Format("uint6", "float16", 16, zero_point=32, superblock=256),
    Q4_K,
    ACT_ORDER,
]


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_integer_weights_are_about_normal(format):
    random = np.random.default_rng(0)
    weights = integer_tensor(random.standard_normal((64, 512), np.float32), format, -1, random)
    values = weights.dequantize()
    assert abs(values.mean()) < 0.15
    assert 0.9 < values.std() < 1.3
    assert len(np.unique(weights.codes())) == 1 << format.element.bits
    assert np.array_equal(rebuilt(weights).dequantize(), values)


@pytest.mark.parametrize("format", [Q4_K, ACT_ORDER, "nvfp4"], ids=str)
def test_every_copy_is_checked_against_the_bound(format, monkeypatch):
    monkeypatch.setattr("anygemm.bench.workload.MAX_COPIES", 2)
    operands = WorkloadData(Workload(3, 50, 512, "float32", format), "cpu")
    rival, error_of = operands.ours(every_solution=False)["anygemm"], operands.checker()
    assert rival.copies == 3
    assert all(error_of("anygemm", rival.call(i)) < 1e-5 for i in range(3))
    with pytest.raises(AssertionError, match="wrong result"):
        error_of("anygemm", rival.call(0) * 1.01)
