"""Every CPU figure in docs/performance.md, on one thread and on all. Needs PyTorch and torchao.

Usage: python benchmarks/cpu.py OUT.json [SECTION ...]
"""

import json
import sys
import time
from itertools import product
from pathlib import Path

import ggml_peer
import layers
import numpy as np
import torch

import anygemm as ag
from anygemm.bench import (
    Result,
    Rival,
    Timing,
    Workload,
    describe_machine,
    measure,
    race,
    use_threads,
)
from anygemm.bench.workload import WorkloadData
from anygemm.checkpoints.ggml import BLOCK_TYPES

FORMATS = ("mxfp4", "nvfp4", "mxfp6", "mxfp8")
ROWS = (2, 4, 8, 16, 32, 64, 256, 1024)


def measured(workloads):
    return (measure(workload, "cpu", more_peers=[ggml_peer.rivals]) for workload in workloads)


def beside_own(workload, other, name, factor=1):
    """The rival is another product of ours, whose time counts `factor` times."""
    ours, theirs = (WorkloadData(x, "cpu") for x in (workload, other))
    rivals = ours.ours(False) | {name: theirs.ours(False)["anygemm"]}
    error, times = ours.checker()("anygemm", rivals["anygemm"].call(0)), race(rivals, "cpu")
    own = Timing(times[name] * factor, 0)
    return Result(
        str(workload), "", 0, {"anygemm": Timing(times["anygemm"], error), f"own {name}": own}
    )


def sample():
    return measured(
        Workload(960, 1024, 1024, layouts="cc", bias=True, step=step) for step in (1, 2)
    )


def dense(sizes=(256, 1024, 4096)):
    every = product(("float32", "float64"), sizes, ("rr", "rc", "cr", "cc"))
    return measured(Workload(n, n, n, type, type, layouts) for type, n, layouts in every)


def other_types():
    """Each beside our own float32, on as many real operations."""
    for type in ("bfloat16", "float16", "complex64"):
        workloads = (
            Workload(1024, 1024, 1024, type, type, "rr"),
            Workload(1024, 1024, 1024, layouts="rr"),
        )
        yield beside_own(*workloads, "float32", 4 if type == "complex64" else 1)


def one_row():
    return measured(Workload(1, 8192, 8192, "float32", format) for format in FORMATS)


def some_rows():
    every = product(FORMATS, ROWS)
    return measured(Workload(m, 4096, 4096, "float32", format) for format, m in every)


def integers():
    """GGUF's types beside ggml, and then pairs of our own formats that should be as fast."""
    formats = [kind.format for kind in BLOCK_TYPES.values() if kind.format.is_integer]
    yield from measured(Workload(1, 8192, 8192, "float32", format) for format in formats)
    act_order = ag.Format("uint4", "bfloat16", 128, zero_point="stored", permuted=True)
    pairs = ("int4", "mxfp4"), ("int4_zp", "mxfp4"), (act_order, "int4_zp")
    for (ours, other), m in product(pairs, (1, *ROWS)):
        workloads = (Workload(m, 4096, 4096, "float32", format) for format in (ours, other))
        yield beside_own(*workloads, other)


def both_narrow():
    return measured(Workload(2048, 2048, 2048, format, format) for format in ("mxfp4", "mxfp6"))


def cliffs():
    cube = (4096, 4096, 4096)
    custom = ag.Format("e2m1", "ue5m3", 32), ag.Format("e3m2", "float32", 24)
    return measured(
        [
            Workload(*cube, "float32", "mxfp4", "rr"),
            *(Workload(*cube, "float32", format) for format in custom),
            Workload(512, 512, 512, layouts="rr", batch=(64,)),
        ]
    )


def experts():
    return layers.measured(layers.expert_layer, product(layers.MODELS, (1, 64), ["cpu"]))


def quantize():
    from torchao.prototype.mx_formats.mx_tensor import MXTensor

    x = torch.randn(4096, 4096)
    for format, element in (
        ("mxfp4", torch.float4_e2m1fn_x2),
        ("mxfp6", "fp6_e2m3"),
        ("mxfp8", torch.float8_e4m3fn),
    ):
        rivals = {
            "anygemm": Rival(lambda i, format=format: ag.quantize(x, format, rule="floor")),
            "torchao": Rival(lambda i, element=element: MXTensor.to_mx(x, element, 32)),
        }
        assert torch.equal(*(rival.call(0).dequantize(torch.float32) for rival in rivals.values()))
        yield Result(
            f"quantize {format}",
            "",
            0,
            {name: Timing(t, 0) for name, t in race(rivals, "cpu").items()},
        )


def overhead():
    a, b = np.random.default_rng(0).standard_normal((2, 8, 8), np.float32)
    np.testing.assert_allclose(ag.gemm(a, b), a @ b, atol=1e-5)
    rivals = {
        name: Rival(lambda i, multiply=multiply: [multiply(a, b) for _ in range(100)])
        for name, multiply in (("anygemm", ag.gemm), ("NumPy", np.matmul))
    }
    yield Result(
        "8 x 8 x 8", "", 1024, {name: Timing(t / 100, 0) for name, t in race(rivals, "cpu").items()}
    )


def between_torch():
    """Only our calls are timed, with and without a parallel PyTorch operation before each."""
    x, other = torch.randn(1, 4096), torch.randn(256, 1024)
    weights = [ag.quantize(torch.randn(4096, 4096), "mxfp4").T for _ in range(12)]
    laps = {"anygemm": [], "alone": []}
    for _, name in product(range(9), laps):
        time.sleep(0.25)
        total = 0
        for w in weights * 4:
            if name == "anygemm":
                torch.nn.functional.silu(other)
            start = time.perf_counter()
            ag.gemm(x, w)
            total += time.perf_counter() - start
        laps[name].append(total / len(weights) / 4)
    yield Result(
        "between PyTorch operations",
        "",
        0,
        {k: Timing(float(np.median(v)), 0) for k, v in laps.items()},
    )


SECTIONS = {
    f.__name__: f
    for f in (
        sample,
        dense,
        other_types,
        one_row,
        some_rows,
        integers,
        both_narrow,
        cliffs,
        experts,
        quantize,
        overhead,
        between_torch,
    )
}


def main(path, *names):
    report = {"machine": describe_machine("cpu")}
    for threads, name in product(sorted({1, ag.get_num_threads()}), names or SECTIONS):
        use_threads(threads)
        results = report[f"{name}, {threads} threads"] = []
        for result in SECTIONS[name]():
            results.append(result.as_json())
            ours = result.timings["anygemm"].seconds
            ratios = (
                f"{rival} {t.seconds / ours:.2f}x" for rival, t in list(result.timings.items())[1:]
            )
            print(
                f"{threads}: {result.workload}: {ours * 1e3:.3f} ms, {', '.join(ratios)}",
                flush=True,
            )
        Path(path).write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
