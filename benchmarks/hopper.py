"""Every Hopper figure in docs/performance.md. Needs PyTorch, and Humming and vLLM for theirs.

Usage: python benchmarks/hopper.py OUT.json [SECTION ...]
"""

import importlib.util
import statistics
import sys
import time
from dataclasses import replace
from itertools import product

import torch
from report import write_report

import anygemm as ag
from anygemm.bench import Result, Rival, Timing, Workload, measure, race
from anygemm.bench.weights import rebuilt
from anygemm.conformance.cases import Q4_K
from anygemm.torch import Linear

HAS_HUMMING = importlib.util.find_spec("humming") is not None
if HAS_HUMMING:
    import humming_peer
PEERS = [humming_peer.rivals] if HAS_HUMMING else []
if importlib.util.find_spec("vllm"):
    import vllm_peers

    PEERS.append(vllm_peers.rivals)

SHAPES = ((8192, 8192), (4096, 4096), (28672, 4096), (4096, 14336), (5760, 2880))
ROWS = (1, 8, 16, 32, 64, 128, 256, 1024, 4096)
OTHER_SHAPES = ((6144, 4096), (14336, 4096), (7168, 2048))
OTHER_ROWS = (3, 12, 47, 200, 777)
CUBE = (4096, 4096, 4096)
BF16 = {"dtype": torch.bfloat16, "device": "cuda"}
INT4 = ag.FORMATS["int4"]
ACT_ORDER = replace(INT4, permuted=True)


def measured(workloads):
    peers = [in_bfloat16, in_order, *PEERS]
    return (measure(workload, "cuda", more_peers=peers) for workload in workloads)


def in_bfloat16(operands):
    """Float16 activations on narrow floats also race our own bf16 kernel."""
    workload = operands.workload
    if workload.a != "float16" or workload.b == "float16" or operands.b.format.is_integer:
        return {}
    x = operands.x.bfloat16()
    weights = operands.copies(operands.b, lambda: rebuilt(operands.b))
    return {"bf16": Rival(lambda i: ag.gemm(x, weights[i]), len(weights))}


def in_order(operands):
    """Act-order weights also race the same codes and scales with no permutation."""
    if operands.workload.b != ACT_ORDER:
        return {}
    plain = rebuilt(operands.b, INT4, permutation=None)
    weights = operands.copies(plain, lambda: rebuilt(plain))
    x = operands.x[:, operands.b.planes()["permutation"][:, 0].long()].contiguous()
    return {"in order": Rival(lambda i: ag.gemm(x, weights[i]), len(weights))}


def narrow():
    every = product(("mxfp4", "nvfp4", "mxfp6", "mxfp8"), SHAPES, ROWS)
    return measured(Workload(m, n, k, "bfloat16", format) for format, (n, k), m in every)


def float16():
    every = product(("mxfp4", "nvfp4", "mxfp6", "mxfp8"), SHAPES[:2], (1, 16, 128, 4096))
    return measured(Workload(m, n, k, "float16", format) for format, (n, k), m in every)


def odd():
    """Shapes that no rule was fitted to."""
    every = product(OTHER_SHAPES, OTHER_ROWS)
    return measured(Workload(m, n, k, "bfloat16", "mxfp4") for (n, k), m in every)


def integers():
    """The first pair of types takes every M, and the others some."""
    first, *others = product(("int4", "int4_zp"), ("bfloat16", "float16"))
    every = *product([first], SHAPES, ROWS), *product(others, SHAPES, (1, 16, 64, 256, 4096))
    return measured(Workload(m, n, k, a, format) for (format, a), (n, k), m in every)


def odd_integers():
    """Shapes that no rule was fitted to."""
    every = product(OTHER_SHAPES, OTHER_ROWS)
    return measured(Workload(m, n, k, "bfloat16", "int4") for (n, k), m in every)


def short_groups():
    formats = (ag.Format("uint4", "float16", 32, zero_point=8), Q4_K)
    every = product(formats, SHAPES, (1, 8, 16, 4096))
    return measured(Workload(m, n, k, "bfloat16", format) for format, (n, k), m in every)


def act_order():
    every = product(SHAPES, (1, 4096))
    return measured(Workload(m, n, k, "bfloat16", ACT_ORDER) for (n, k), m in every)


def float_scales():
    formats = ("fp8", "fp8_row", "fp8_group", "fp8_block", "int8_row")
    every = product(formats, SHAPES, (256, 1024, 4096))
    return measured(Workload(m, n, k, "bfloat16", format) for format, (n, k), m in every)


def both_narrow():
    pairs = [
        ("fp8_row", "mxfp4"),
        ("fp8_row", "mxfp6"),
        ("mxfp4",) * 2,
        ("mxfp6",) * 2,
        ("fp8_group", "fp8_block"),
        ("fp8_group", "mxfp4"),
    ]
    every = product(pairs, SHAPES)
    return measured(
        Workload(4096, n, k, a, b, quantizes_a=a == "fp8_row") for (a, b), (n, k) in every
    )


def wide_scales():
    """Scales that spread too far to fold into E4M3."""
    return measured(
        Workload(4096, n, k, f, f, spread=20) for f, (n, k) in product(("mxfp4", "mxfp6"), SHAPES)
    )


def dense():
    halves = product(("bfloat16", "float16"), ("rc", "rr", "cr", "cc"))
    return measured(
        [
            *(Workload(4096, 8192, 8192, type, type, layouts) for type, layouts in halves),
            *(Workload(4096, n, k, "bfloat16", "bfloat16") for n, k in SHAPES[1:]),
            *(Workload(960, 1024, 1024, layouts="cc", bias=True, step=step) for step in (1, 2)),
            *(Workload(*CUBE, type, type) for type in ("float64", "int8")),
            Workload(*CUBE, "bfloat16", "mxfp4", "rr"),
            Workload(*CUBE, "bfloat16", "fp8_block", "rr"),
            Workload(*CUBE, "bfloat16", ag.Format("e2m1", "ue5m3", 32)),
            Workload(*CUBE, "bfloat16", ag.Format("e3m2", "float32", 64)),
            Workload(512, 512, 512, "bfloat16", "bfloat16", "rr", batch=(64,)),
        ]
    )


def grouped():
    experts, n, k = 32, 5760, 2880
    weights = ag.quantize(torch.randn(experts, n, k, **BF16), "mxfp4")
    values, generator = weights.dequantize("bfloat16"), torch.Generator().manual_seed(0)
    theirs = humming_peer.layer(values, "mxfp4") if HAS_HUMMING else None
    for rows in (4, 16, 64, 256, 1024, 4096):
        x, rivals, errors = torch.randn(rows, k, **BF16), {}, {}
        # Several routings take turns, so that a few experts do not stay in the cache.
        routings = [
            torch.multinomial(
                torch.rand(experts, generator=generator) ** 2, rows, True, generator=generator
            )
            .bincount(minlength=experts)
            .int()
            .cuda()
            for _ in range(8)
        ]
        rivals["anygemm"] = Rival(
            lambda i, x=x, routings=routings: ag.grouped_gemm(x, weights.mT, routings[i]), 8
        )
        if theirs is not None:
            rivals |= humming_peer.grouped_rivals(theirs, x, routings)
        pieces = zip(x.split(routings[0].tolist()), values, strict=True)
        exact = torch.cat([piece.double() @ w.double().T for piece, w in pieces])
        for name, rival in rivals.items():
            errors[name] = float((rival.call(0) - exact).abs().max() / exact.abs().max())
        assert errors["anygemm"] < 2**-8
        timings = {name: Timing(t, errors[name]) for name, t in race(rivals, "cuda").items()}
        plan = ag.explain(x, weights.mT, group_sizes=routings[0]).name
        yield Result(f"grouped, {rows} rows", plan, 2 * rows * n * k, timings)


def quantize():
    """The copy moves as many bytes, by a kernel: in a graph, that is faster than `copy_`."""
    x = torch.randn(16384, 8192, **BF16)
    for format in ("mxfp4", "mxfp6", "mxfp8", "nvfp4", "fp8_row", "fp8_group"):
        tensor = ag.quantize(x, format)
        source, target = torch.randn(2, (x.nbytes + tensor.nbytes) // 4096 * 512, device="cuda")
        error = float((tensor.dequantize() - x).abs().max() / x.abs().max())
        assert error < 0.25
        rivals = {
            "anygemm": Rival(lambda i, f=format: ag.quantize(x, f)),
            "copy": Rival(lambda i, s=source, t=target: torch.neg(s, out=t)),
        }
        times = race(rivals, "cuda")
        timings = {"anygemm": Timing(times["anygemm"], error), "copy": Timing(times["copy"], 0)}
        yield Result(f"quantize {format}, {2 * source.nbytes} bytes", "", 0, timings)


def host_times(calls, inputs):
    """The median time that a call takes to return, with each call on the next input."""
    laps = {name: [] for name in calls}
    for i, x in enumerate(inputs):
        for name, call in calls.items():
            if i % 100 == 0:  # A full queue would make launches wait.
                torch.cuda.synchronize()
            start = time.perf_counter()
            call(x)
            laps[name].append(time.perf_counter() - start)
    return {name: Timing(statistics.median(times), 0) for name, times in laps.items()}


def host():
    x, w = torch.randn(1024, 256, **BF16), torch.randn(256, 256, **BF16)
    quantized, transposed = ag.quantize(w, "mxfp4").T, w.T
    calls = {
        "anygemm": lambda x: ag.gemm(x, quantized),
        "torch.mm": lambda x: torch.mm(x, transposed),
    }
    for m in (1, 256):
        timings = host_times(calls, [x[:m]] * 2000)
        yield Result(f"host time, M = {m}", ag.explain(x[:m], quantized).name, 0, timings)
    host_times(calls, [x[:m] for m in range(16, 1025, 16)])  # This compiles each bucket's kernel.
    unseen = [x[:m] for m in torch.randperm(1024).tolist() if m > 16 and m % 16]
    yield Result("host time, a new M", "", 0, host_times(calls, unseen[::2]))
    # cuBLAS's search at a new M leaves the CPU's caches cold for the call that follows it.
    alone = host_times({"anygemm": calls["anygemm"]}, unseen[1::2])
    yield Result("host time, a new M, alone", "", 0, alone)
    layers = [Linear(quantized.T) for _ in range(16)]
    for count in (1, 16):
        model = torch.nn.Sequential(*layers[:count])
        with torch.no_grad():
            timings = host_times({"anygemm": torch.compile(model), "eager": model}, [x[:4]] * 500)
        yield Result(f"host time, {count} compiled layers", "", 0, timings)


SECTIONS = {
    f.__name__: f
    for f in (
        *(narrow, float16, odd, integers, odd_integers, short_groups, act_order, float_scales),
        *(both_narrow, wide_scales, dense, grouped, quantize, host),
    )
}


if __name__ == "__main__":
    write_report(SECTIONS, *sys.argv[1:])
