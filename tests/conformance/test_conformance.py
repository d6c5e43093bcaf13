import os

import numpy as np
import pytest

from anygemm import api
from anygemm.conformance import Case, cases, check

EVERY_SOLUTION = bool(os.environ.get("ANYGEMM_EVERY_SOLUTION"))
"""Otherwise each exact product runs on the best one and on one other, drawn by its seed."""


@pytest.mark.parametrize("case", cases(), ids=str)
def test_case(case, device):
    assert check(case, device, None if EVERY_SOLUTION or case.is_quick else 1) == []


@pytest.mark.parametrize(("offset", "fault"), [(0, "1 wrong"), (-4, "wrote outside D")])
def test_suite_finds_one_changed_bit(monkeypatch, offset, fault):
    def faulty(*operands, out, **options):
        gemm(*operands, out=out, **options)
        out.base.base.owner[out.ctypes.data - out.base.base.owner.ctypes.data + offset] ^= np.uint8(
            1
        )

    gemm = api.gemm
    monkeypatch.setattr(api, "gemm", faulty)
    assert any(fault in found for found in check(Case("float32", "mxfp4", ((5, 7, 40),)), "cpu", 0))
