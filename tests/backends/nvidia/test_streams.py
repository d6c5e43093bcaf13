"""Streams, graphs and workspaces."""

import ctypes
import gc
import threading
from pathlib import Path

import numpy as np
import pytest

import anygemm as ag
from anygemm.backends.nvidia.ptx.sm80 import ptx
from anygemm.kernels import launch, target_of
from anygemm.lang import Kernel, bf16, block, i32, pointer_argument, thread

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("no_old_graphs")]
K = 4096


def filled(*shape, value=1.0, dtype=torch.bfloat16):
    return torch.full(shape, value, dtype=dtype, device="cuda")


def split_plan(a, b):
    return next(plan for plan in ag.solutions(a, b) if plan.workspace and "atomic" not in plan.name)


@pytest.fixture(params=["dense", "few rows", "many rows"])
def operands(request):
    b = filled(256, K)
    a = filled(4 if request.param == "few rows" else 200, K)
    return a, (b if request.param == "dense" else ag.quantize(b, "mxfp4")).T


def test_follows_the_callers_stream(operands):
    a, b = operands
    ag.gemm(a, b)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        a.fill_(2)
        assert (ag.gemm(a, b) == 8192).all()


@pytest.mark.parametrize("splits", [False, True])
def test_replays_read_new_data(operands, splits):
    a, b = operands
    solution = split_plan(a, b) if splits else None
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # the first call of its kind may compile in here
        d = ag.gemm(a, b, solution=solution)
    a.fill_(3)
    for replay in range(100):
        if replay == 50:
            larger = filled(1024, K)
            ag.gemm(larger, b, solution=split_plan(larger, b))
        d.fill_(float("nan"))
        graph.replay()
        assert (d == 12288).all()


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8", "fp8_group"])
@pytest.mark.parametrize("rows", [4, 200])
def test_captured_quantize_takes_any_scales(format, rows):
    x, w = filled(rows, K), filled(256, K)

    def work():
        return ag.gemm(ag.quantize(x, format), ag.quantize(w, format).T)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        d = work()
    torch.manual_seed(0)
    for tensor in (x, w):
        spread = torch.exp2(torch.randint(-40, 41, (len(tensor), K // 128, 1), device="cuda"))
        tensor.copy_((torch.randn(len(tensor), K // 128, 128, device="cuda") * spread).flatten(1))
    graph.replay()
    assert torch.equal(d, work())
    a, b = (ag.quantize(tensor, format).dequantize("float64") for tensor in (x, w))
    assert ((d - a @ b.T).abs() <= 1e-4 * (a.abs() @ b.abs().T)).all()


def test_two_streams_split_k_together():
    b, streams = filled(K, 64), (torch.cuda.default_stream(), torch.cuda.Stream())
    inputs = filled(8, K, value=2), filled(8, K, value=3)
    torch.cuda.synchronize()
    results = [], []
    for plan in [plan for plan in ag.solutions(inputs[0], b) if "split" in plan.name] * 20:
        for stream, a, found in zip(streams, inputs, results, strict=True):
            with torch.cuda.stream(stream):
                found.append(ag.gemm(a, b, solution=plan, out_dtype="float32"))
    torch.cuda.synchronize()
    assert (torch.stack(results[0]) == 8192).all() and (torch.stack(results[1]) == 12288).all()


def test_chained_calls_wait_for_each_other():
    x, weights = filled(16, 1024), filled(1024, 1024, value=2**-10)
    for _ in range(12):
        x = ag.gemm(x, ag.quantize(weights, "mxfp4").T, alpha=2)
    assert (x == 4096).all()


def test_works_from_a_new_thread(operands):
    found = []
    thread = threading.Thread(target=lambda: found.append(ag.gemm(*operands)))
    thread.start()
    thread.join()
    assert (found[0] == K).all()


def test_memory_and_files_level_off():
    a, w = filled(8, K), filled(64, K)
    plan, stream = split_plan(a, ag.quantize(w, "nvfp4").T), torch.cuda.Stream()

    def use_after(rounds):
        for _ in range(rounds):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.stream(stream):
                b = ag.quantize(w, "nvfp4").T
                graph.capture_begin()
                ag.gemm(a, b, solution=plan)
                graph.capture_end()
        gc.collect()
        torch.cuda.empty_cache()
        return (
            torch.cuda.memory_allocated(),
            len(list(Path("/proc/self/fd").iterdir())),
            len(gc.get_objects()),
        )

    before, after = use_after(100), use_after(1000)
    assert after[:2] == before[:2] and after[2] - before[2] < 500


def test_freeing_weights_does_not_disturb_a_capture():
    weights, a = ag.quantize(np.ones((64, K), np.float32), "mxfp4").to("cuda"), filled(8, K)
    eager, graph = ag.gemm(a, weights.T), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        del weights
        d = ag.gemm(a, a.T)
    graph.replay()
    assert (d == K).all() and (eager == K).all()


def test_a_users_kernel_waits_for_the_product_before_it():
    with Kernel("copy", target_of("cuda"), 256) as kernel:
        index = block() * 256 + thread()
        pointer_argument("copy", bf16)[index] = pointer_argument("d", bf16)[index]
    a, b = filled(16, 4 * K), ag.quantize(filled(K, 4 * K), "mxfp4").T
    d, copy, graph = filled(16, K), filled(16, K), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ag.gemm(a, b, out=d)
        launch(kernel, d.numel() // 256, "cuda", d=d, copy=copy)
    for _ in range(20):
        d.fill_(float("nan"))
        graph.replay()
        assert (copy == 4 * K).all()


def test_kernels_keep_to_a_green_context():
    with Kernel("where", target_of("cuda"), 1024) as kernel:
        pointer_argument("sms", i32)[block()] = ptx("smid", "mov.u32 %0, %smid;", [i32])()
    sms = filled(8192, dtype=torch.int32)
    a, b = filled(200, K), ag.quantize(filled(256, K), "mxfp4").T
    torch.cuda.synchronize()
    cuda, green, primary = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    whole, part, description = (ctypes.create_string_buffer(1024) for _ in range(3))
    assert not cuda.cuCtxGetCurrent(ctypes.byref(primary))
    assert not cuda.cuDeviceGetDevResource(0, whole, 1)
    groups = ctypes.byref(ctypes.c_uint(1))
    assert not cuda.cuDevSmResourceSplitByCount(part, groups, whole, None, 0, 16)
    assert not cuda.cuDevResourceGenerateDesc(description, part, 1)
    assert not cuda.cuGreenCtxCreate(
        ctypes.byref(green), ctypes.c_void_p.from_buffer(description), 0, 1
    )
    context = ctypes.c_void_p()
    assert not cuda.cuCtxFromGreenCtx(ctypes.byref(context), green)
    cuda.cuCtxSetCurrent(context)
    try:
        launch(kernel, len(sms), "cuda", sms=sms)
        d = ag.gemm(a, b)
        torch.cuda.synchronize()
    finally:
        cuda.cuCtxSetCurrent(primary)
    assert len(sms.unique()) == 16 and (d == K).all()
