"""Calls of ever-changing shape. Memory and the number of kernels must level off. CI runs a slice.

Usage: python tests/stress/changing_shapes.py DEVICE CALLS
"""

import sys
from pathlib import Path

import numpy as np

import anygemm as ag
from anygemm.runtime.plan import KernelKey


def megabytes():
    return int(Path("/proc/self/status").read_text().partition("VmRSS:")[2].split()[0]) / 1024


def main(device, calls):
    traced, trace = [], KernelKey.trace
    KernelKey.trace = lambda key: traced.append(key) or trace(key)
    random, x = np.random.default_rng(0), np.ones((200, 200), np.float32)
    sizes = random.integers(1, 200, (300, 2))
    weights = [ag.quantize(x[:n, :k], "mxfp4").to(device).T for n, k in sizes]

    def sweep():
        for m, n, i in random.integers(1, 200, (int(calls) // 2, 3)).tolist():
            w = weights[i] if n % 2 else x[:i, :n]
            assert ag.gemm(x[:m, : w.shape[0]], w, device=device)[0, 0] == w.shape[0]
        print(f"{megabytes():.0f} MiB, {len(traced)} kernels")
        return megabytes(), len(traced)

    (memory, kernels), (later_memory, later_kernels) = sweep(), sweep()
    assert later_memory - memory < 4 and later_kernels == kernels < 40


if __name__ == "__main__":
    main(*sys.argv[1:])
