"""One plan serves every M of a bucket, and kernels that nobody uses are let go."""

import gc
import sys
import weakref
from itertools import product

import numpy as np
import pytest
from guard_pages import fenced

import anygemm as ag
from anygemm.backends.cpu import backend
from anygemm.dispatch import open_device
from anygemm.lang import llvm
from anygemm.problem.dynamic import Dynamic, bucket_bound, is_multiple, tiles_along
from anygemm.runtime import compile
from anygemm.runtime.arguments import bind

RANDOM = np.random.default_rng(0)


def integers(*shape, dtype="bfloat16"):
    return RANDOM.integers(-2, 3, shape).astype(dtype)


def test_arithmetic_follows_m():
    def formulas(m):
        return [(m + 127) // 128 * 5, -(-m // 16), 900 - m << 1, tiles_along(m * m, 1 + m // 7)]

    late = bind(formulas(Dynamic(320)))
    assert all(list(late({"m": m})) == formulas(m) for m in range(257, 321))
    assert is_multiple(Dynamic(320) * 48 + 32, 16) and not is_multiple(Dynamic(320) * 8, 16)


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_bounds(device):
    bounds = {m: bucket_bound(m, device) for m in range(2, 9000)}
    assert all(m <= bound == bucket_bound(bound, device) <= 2 * m for m, bound in bounds.items())
    assert bounds[511] < 512 and len(set(bounds.values())) < 130


def check_bucket(device, rows, a, b, n=72, k=272):
    weights = (
        ag.quantize(integers(n, k), b).to(device).T if b in ag.FORMATS else integers(k, n, dtype=b)
    )
    values = weights.dequantize("float64") if b in ag.FORMATS else weights.astype(float)
    for m in rows:
        x, c = integers(m, k, dtype=a if a not in ag.FORMATS else "bfloat16"), integers(m, n)
        x = ag.quantize(x, a).to(device) if a in ag.FORMATS else x
        exact = (x.dequantize("float64") if a in ag.FORMATS else x.astype(float)) @ values + c
        for plan in ag.solutions(x, weights, c, out_dtype="float32", device=device)[:3]:
            out = np.full((m, n), np.nan, np.float32)
            given, out = (fenced(x, True), fenced(out, True)) if device == "cpu" else (x, out)
            ag.gemm(given, weights, c, out=out, device=device, solution=plan)
            np.testing.assert_allclose(out, exact, atol=1e-3, err_msg=str(plan))
            assert f"M={m} " in str(plan)


PAIRS = [
    ("bfloat16", "mxfp4"),
    ("float32", "float32"),
    ("mxfp6", "mxfp4"),
    ("fp8_row", "nvfp4"),
    ("bfloat16", "int4_zp"),
]


@pytest.mark.parametrize(("a", "b"), PAIRS)
def test_both_ends_of_a_bucket_on_the_cpu(a, b):
    check_bucket("cpu", (9, 10, 65, 80, 257, 319), a, b)


@pytest.mark.parametrize(("a", "b"), PAIRS)
def test_both_ends_of_a_bucket_on_hopper(hopper, a, b):
    check_bucket(hopper, (129,) if hopper.startswith("sim") else (9, 17, 129, 160, 993, 1023), a, b)


def test_choices_are_those_of_the_bound():
    """Fewer rows would otherwise get more slices of K than the workspace has room for."""
    with pytest.raises(TypeError, match="would grow"):
        132 // Dynamic(48)
    w = integers(1536, 128, dtype="float32")
    low, high = (
        ag.explain(integers(m, 1536, dtype="float32"), w, device="sim:sm_90") for m in (641, 672)
    )
    assert "split" in low.name and low.launches[0].blocks <= high.launches[0].blocks
    assert bind([low.launches[-1].arguments["slices"]])({"m": 641})[0] * 672 * 512 == low.workspace


def test_fewer_threads_do_not_widen_a_task():
    threads = ag.get_num_threads()
    ag.set_num_threads(4)
    try:
        check_bucket("cpu", (4097,), "mxfp8", "mxfp8", n=5, k=2)
    finally:
        ag.set_num_threads(threads)


@pytest.mark.parametrize("device", ["cpu", "sim:sm_80", "sim:sm_90", "sim:gfx950"])
@pytest.mark.parametrize(("a", "b"), PAIRS)
def test_every_planner_takes_a_bucket(device, a, b):
    def operand(kind, *shape):
        return (
            ag.quantize(integers(*shape), kind)
            if kind in ag.FORMATS
            else integers(*shape, dtype=kind)
        )

    for m, n, groups in product((9, 100, 700), (8, 300), ((), (3,))):
        options = {"group_sizes": [1, 2, 3]} if groups else {}
        x, w = operand(a, m, 512), operand(b, *groups, n, 512).mT
        for plan in ag.solutions(x, w, out_dtype="bfloat16", device=device, **options):
            arguments = plan.launches[-1].arguments
            assert any(isinstance(arguments[name], Dynamic) for name in "mn"), plan


def test_a_new_m_is_not_planned(monkeypatch):
    w, bias = ag.quantize(integers(40, 64), "mxfp6").T, integers(1, 40)
    values = w.dequantize("float64")
    for _ in range(2):  # If the kernel cache is full, compiling forgets the plans before it.
        ag.gemm(integers(320, 64), w, bias), ag.gemm(ag.quantize(integers(320, 64), "mxfp8"), w)
    monkeypatch.delattr(backend.CpuBackend, "launcher")
    for x in (integers(257, 64), integers(3, 101, 64)):
        exact = x.astype(float) @ values
        np.testing.assert_array_equal(ag.gemm(x, w, bias), (exact + bias).astype(x.dtype))
    x = integers(290, 64)
    np.testing.assert_array_equal(ag.gemm(ag.quantize(x, "mxfp8"), w), x.astype(float) @ values)


def test_errors_name_the_calls_own_shape():
    with pytest.raises(ValueError, match=r"a is \(257, 5\)"):
        ag.gemm(integers(257, 5), integers(6, 4))


def test_old_kernels_are_freed(monkeypatch):
    loaded = weakref.WeakSet()

    def load(kernel):
        loaded.add(function := backend._load(kernel))
        return function

    monkeypatch.setattr(compile, "MAX_KERNELS", 2)
    monkeypatch.setattr(backend, "_kernels", compile.KernelCache(load))
    x = np.ones((3, 4), np.float32)
    for constant in (*range(5), 0):
        assert (ag.gemm(x, x.T, epilogue=lambda v, c=constant: v + c + 0.5) == 4.5 + constant).all()
    gc.collect()
    assert len(loaded) == 2


@pytest.mark.gpu
def test_a_graph_outlives_the_cache(monkeypatch, no_old_graphs):
    torch = pytest.importorskip("torch")
    driver = open_device("cuda:0")[1]
    monkeypatch.setattr(compile, "MAX_KERNELS", 1)
    monkeypatch.setattr(driver, "_kernels", compile.KernelCache(driver._load))
    x, graph = torch.ones(2048, 2048, device="cuda"), torch.cuda.CUDAGraph()

    def shifted(constant):
        return ag.gemm(x, x, epilogue=lambda v: v + constant)

    shifted(0.25)
    with torch.cuda.graph(graph):  # Its kernel takes the place of the last, which is unloaded.
        captured = shifted(1.25)
    others = [shifted(2.25), shifted(3.25)]
    gc.collect()
    graph.replay()
    assert [(y - 2048).unique().item() for y in (captured, *others)] == [1.25, 2.25, 3.25]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_compiling_leaves_little_behind():
    from changing_shapes import megabytes

    x = np.ones((40, 40), np.float32)
    kernel = ag.explain(x, x).launches[0].key.trace()
    llvm.Function(kernel), llvm.Function(kernel)
    before = megabytes()
    for _ in range(25):
        llvm.Function(kernel)
    assert megabytes() - before < 5
