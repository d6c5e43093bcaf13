"""rocBLAS's `gemm_ext2` sample: column-major A, B and D, and a C whose rows are all one row.

Usage: python examples/strided_gemm.py [cpu|cuda|hip]
"""

import sys

import numpy as np

import anygemm as ag

M, N, K = 960, 1024, 1024


def main(device: str = "cpu") -> None:
    random = np.random.default_rng(0)
    a = random.integers(0, 17, (M, K)).astype(np.float32, order="F")
    b = random.integers(0, 17, (K, N)).astype(np.float32, order="F")
    c = np.broadcast_to(random.integers(0, 17, N).astype(np.float32), (M, N))  # strides (0, 1)
    d = np.full((M, N), np.nan, np.float32, order="F")

    ag.gemm(a, b, c, alpha=1, beta=1, out=d, device=device)

    np.testing.assert_array_equal(d, a.astype(np.float64) @ b + c)
    print(ag.explain(a, b, c, out=d, device=device))
    print("PASS: every element is exact")


if __name__ == "__main__":
    main(*sys.argv[1:])
