"""Small products that reach every NVIDIA schedule, for compute-sanitizer.

Usage: compute-sanitizer --tool memcheck python tests/stress/every_kernel.py [PART PARTS]
"""

import sys

import ml_dtypes
import numpy as np

import anygemm as ag
from anygemm.conformance import Case, check
from anygemm.conformance.data import Guarded

SIZE = ((72, 136, 1104),)
CASES = (
    Case("bfloat16", "mxfp4", ((5, 139, 1100), *SIZE), "bfloat16", "bfloat16", "rcbr"),
    Case("float16", "mxfp6", ((13, 72, 600), (200, 264, 400)), "float16", layouts="mcrc"),
    Case("bfloat16", "nvfp4", ((50, 72, 272),), groups=(9, 0, 41)),
    Case("bfloat16", "mxfp8", ((3, 16, 64), (40, 16, 64)), scale_bytes=(0, 127, 254)),
    Case("bfloat16", "mxfp4", SIZE, layouts="rrrr"),
    Case("bfloat16", "bfloat16", SIZE, "bfloat16", layouts="crrr"),
    Case("mxfp4", "mxfp6", ((130, 136, 400),), "bfloat16"),
    Case("fp8_group", "fp8_block", ((130, 136, 400),), "bfloat16"),
    Case("float32", "float32", ((264, 257, 100),), layouts="ssrr"),
    Case("int8", "int8", SIZE, "int32"),
    Case("float32", "float32", ((70, 139, 331),), c="float32", layouts="snmr"),
    Case("float64", "float64", ((70, 139, 131),), "float64"),
)


def main(part="0", parts="1"):
    for case in CASES[int(part) :: int(parts)]:
        assert check(case, "cuda", brief=True) == []
        print(case)
    values = np.random.default_rng(0).standard_normal((70, 528)).astype(ml_dtypes.bfloat16)
    for format in list(ag.FORMATS)[int(part) :: int(parts)]:
        there = ag.quantize(Guarded.place(values, "r", "cuda:0").array, format).to("cpu")
        assert np.array_equal(there.codes(), ag.quantize(values, format).codes())


if __name__ == "__main__":
    main(*sys.argv[1:])
