"""A float16 product with no matrix unit: each group of eight lanes shares its rows of A.

Usage: python examples/dpp8_dot.py [sim:gfx1030|hip]
"""

import sys

import numpy as np

from anygemm.backends import amd
from anygemm.kernels import launch, target_of
from anygemm.lang import Kernel, Variable, f16, f32, lane, loop, pointer_argument

M, N, K = 32, 16, 64


def dpp8_product(target):
    """Lane i loads row i of A. It sums its group's eight rows against two columns of B."""
    with Kernel("dpp8_product", target, threads=32) as kernel:
        a, b, d = pointer_argument("a", f16), pointer_argument("b", f16), pointer_argument("d", f32)
        first_row, columns = lane() // 8 * 8, [lane() % 8, lane() % 8 + 8]
        sums = [[Variable(0.0) for _ in columns] for _ in range(8)]
        with loop(0, K, 2) as k:
            mine, rights = (
                (a + (lane() * K + k)).load(2),
                [(b + (j * K + k)).load(2) for j in columns],
            )
            for source, line in enumerate(sums):
                left = amd.dpp8(mine, source)  # one broadcast serves both columns
                for total, right in zip(line, rights, strict=True):
                    total.value = amd.dot2(left, right, total.value)
        for i, line in enumerate(sums):
            for total, j in zip(line, columns, strict=True):
                d[(first_row + i) * N + j] = total.value
    return kernel


def main(device="sim:gfx1030"):
    random = np.random.default_rng(0)
    a, b = (random.integers(0, 9, (rows, K)).astype(np.float16) for rows in (M, N))
    d = np.full((M, N), np.nan, np.float32)

    launch(dpp8_product(target_of(device)), 1, device, a=a, b=b, d=d)

    np.testing.assert_array_equal(d, a.astype(float) @ b.T)
    print(f"PASS: DPP8 and dot2 on {device}")


if __name__ == "__main__":
    main(*sys.argv[1:])
