"""Copies and sums an array whose end is ragged. The buffer's size does the bounds checks.

Usage: python examples/buffer_copy.py [sim:gfx950|hip]
"""

import sys
from operator import add

import numpy as np

from anygemm.backends.amd import Buffer
from anygemm.kernels import launch, target_of
from anygemm.lang import Kernel, argument, block, f32, fold, i32, pointer_argument, thread

THREADS, EACH = 64, 4


def copy_and_sum(target):
    with Kernel("copy_and_sum", target, THREADS) as kernel:
        size = argument("count", i32) * f32.size
        source, copy = (Buffer.over(pointer_argument(name), size) for name in ("source", "copy"))
        offset = (block() * THREADS + thread()) * (EACH * f32.size)
        # CDNA checks each word: those past the end load as zeros, and are not stored.
        values = source.load(f32.x(EACH), offset, slc=True)
        copy.store(values, offset, slc=True)
        Buffer.over(pointer_argument("total"), f32.size).add(fold(add, values), 0)
    return kernel


def main(device="sim:gfx950"):
    count = 1001
    source = np.arange(1, 1025, dtype=np.float32)
    copy, total = np.full_like(source, -1), np.zeros(1, np.float32)

    blocks = -(-count // (THREADS * EACH))
    launch(
        copy_and_sum(target_of(device)),
        blocks,
        device,
        source=source,
        copy=copy,
        total=total,
        count=count,
    )

    np.testing.assert_array_equal(copy, np.where(source <= count, source, -1))
    np.testing.assert_equal(total[0], count * (count + 1) // 2)
    print(f"PASS: copied and summed {count} floats on {device}")


if __name__ == "__main__":
    main(*sys.argv[1:])
