"""Small products that reach every NVIDIA schedule, for compute-sanitizer.

Usage: compute-sanitizer --tool memcheck python tests/stress/every_kernel.py [PART PARTS]
"""

import sys

import ml_dtypes
import numpy as np

import anygemm as ag
from anygemm.conformance import Case, LayerCase, RowsCase, check
from anygemm.conformance.cases import ACT_ORDER, JOINED, Q4_K
from anygemm.conformance.data import Guarded

SIZE = ((72, 136, 1104),)
FEW, WITHOUT_CLUSTERS = (5, 139, 1312), (200, 264, 416)
Q5_1 = ag.Format("uint5", "float16", 32, offset=True)
Q6_K = ag.Format("uint6", "float16", 16, zero_point=32, superblock=256)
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
    Case("bfloat16", "int4", (WITHOUT_CLUSTERS, *SIZE), "bfloat16", "bfloat16", "rcbr"),
    Case("float16", "int4_zp", (FEW, WITHOUT_CLUSTERS), "float16"),
    Case("bfloat16", "fp8_block", SIZE, "bfloat16"),
    Case("bfloat16", "int8_row", ((13, 72, 600), *SIZE), "bfloat16"),
    Case("bfloat16", Q4_K, (FEW, WITHOUT_CLUSTERS), "bfloat16"),
    Case("bfloat16", Q4_K, ((50, 72, 288),), groups=(9, 0, 41)),
    Case("float16", Q5_1, ((13, 72, 608), *SIZE), "float16"),
    Case("bfloat16", Q6_K, (FEW,)),
    Case("bfloat16", ag.Format("uint3", "float16", 64, zero_point="stored"), ((2, 72, 600),)),
    Case("float16", ACT_ORDER, ((5, 139, 1100), *SIZE), "float16"),
    Case("bfloat16", ACT_ORDER, ((3, 72, 331),), layouts="scrr"),
    Case("bfloat16", JOINED, ((5, 288, 600), (136, 288, 264)), "bfloat16", epilogue="swiglu"),
    Case("bfloat16", "bfloat16", ((136, 288, 200), (20, 140, 72)), epilogue="geglu"),
    Case("bfloat16", "mxfp4", ((420, 136, 200),), "bfloat16", groups=(300, 0, 77, 41)),
    Case("float32", "float32", ((200, 24, 20),), groups=(0, 1, 0, 3, 0, 0) * 50),
    LayerCase("bfloat16", "mxfp4", (1, 7, 60, 400), biases=True),
    LayerCase("float16", "int4", (3, 150), is_pair=True),
    LayerCase("float32", "float32", (90,), experts=300, top_k=10, widths=(40, 24)),
    RowsCase(ag.FORMATS["nvfp4"]),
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
