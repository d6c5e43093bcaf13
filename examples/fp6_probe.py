"""One wave multiplies 16 x 128 by 128 x 16 in packed E2M3, on gfx950's scaled MFMA.

Usage: python examples/fp6_probe.py [sim:gfx950|hip]
"""

import sys

import numpy as np

import anygemm as ag
from anygemm.backends import amd
from anygemm.kernels import launch, target_of
from anygemm.lang import Kernel, constant, f32, lane, pointer_argument, u8, u32

MMA = amd.scaled_mfma(ag.e2m3, ag.e2m3)
ROW_WORDS, BLOCKS = 128 * 6 // 32, 128 // 32


def fp6_product(target):
    """A and B.T are rows of packed codes, with a row of scale bytes each."""
    with Kernel("fp6_product", target, threads=64) as kernel:
        row, k = MMA.a.origin(lane())
        a, b = (
            (pointer_argument(name, u32) + (row * ROW_WORDS + k * 6 // 32)).load(6) for name in "ab"
        )
        row, block = MMA.scales.layout.origin(lane())
        scales = (
            pointer_argument(f"{name}_scales", u8)[row * BLOCKS + block].to(u32) for name in "ab"
        )
        sums = MMA(a, b, constant(0, f32.x(4)), *scales)
        row, column = MMA.c.origin(lane())
        for slot, total in enumerate(sums):
            pointer_argument("d", f32)[(row + MMA.c.offset(slot)[0]) * 16 + column] = total
    return kernel


def main(device="sim:gfx950"):
    random = np.random.default_rng(0)
    codes, scales = (
        random.integers(0, 64, (2, 16, 128), np.uint8),
        random.integers(126, 129, (2, 16, BLOCKS), np.uint8),
    )
    (a, b), d = ag.pack(codes, 6), np.full((16, 16), np.nan, np.float32)

    kernel = fp6_product(target_of(device))
    launch(kernel, 1, device, a=a, b=b, a_scales=scales[0], b_scales=scales[1], d=d)

    left, right = ag.decode(codes, "e2m3").astype(float) * ag.decode(scales, "e8m0").repeat(
        32, axis=2
    )
    np.testing.assert_array_equal(d, left @ right.T)
    print(f"PASS: {MMA.name} on {device}")


if __name__ == "__main__":
    main(*sys.argv[1:])
