"""The simulator reports a missing PDL wait, proxy fence or `wgmma.fence`."""

import inspect
import re
from itertools import count

import numpy as np
import pytest

from anygemm import kernels
from anygemm.backends.nvidia.ptx import pdl, sm80, tma, wgmma
from anygemm.backends.sim import driver
from anygemm.backends.sim.machine import SimulationError
from anygemm.conformance import Case
from anygemm.conformance.trial import Trial
from anygemm.lang import (
    Kernel,
    Variable,
    barrier,
    bf16,
    f32,
    i32,
    pointer_argument,
    shared,
    thread,
    wave,
    when,
)
from anygemm.runtime.compile import forget_plans

DEVICE = "sim:sm_90"
PLANS = {
    "few_rows": ("few_rows", Case("bfloat16", "mxfp4", ((1, 16, 64),))),
    "tiled": ("tiled", Case("float32", "float32", ((8, 8, 8),))),
    # Shorter tiles do not store by TMA.
    "dense": ("many_rows 64x", Case("bfloat16", "bfloat16", ((64, 64, 64),), "bfloat16")),
    "packed": ("many_rows 64x", Case("bfloat16", "mxfp4", ((64, 64, 128),), "bfloat16")),
    "fp8": ("fp8", Case("fp8_row", "fp8_row", ((16, 64, 128),), "bfloat16")),
    "no_tma_store": ("many_rows", Case("bfloat16", "bfloat16", ((64, 64, 64),))),
}


@pytest.fixture
def patch(monkeypatch):
    """Replaces an instruction, and forgets the kernels that were traced before and after."""

    def forget():
        driver._traced.cache_clear()
        forget_plans()

    def replace(module, name, replacement=lambda: None):
        monkeypatch.setattr(module, name, replacement)
        forget()

    yield replace
    forget()


def prepare(which):
    """Makes the operands now, and gives a function that runs the plan and lists its faults."""
    name, case = PLANS[which]
    trial = Trial(case, case.sizes[0], True, (), DEVICE, np.random.default_rng(0))
    plan = next(plan for plan in trial.solutions() if plan.name.startswith(name))
    return lambda: list(trial.run(plan))


def error(message, which):
    kernel = PLANS[which][0].split()[0]
    return pytest.raises(
        SimulationError, match=rf"{message}.*\n  at .*\.py:\d+, in wave \d+ of kernel {kernel}"
    )


# Our kernels, each with an instruction removed


@pytest.mark.parametrize("which", PLANS)
def test_whole_kernels_pass(which):
    assert prepare(which)() == []


@pytest.mark.parametrize("which", PLANS)
def test_a_gemm_without_its_pdl_wait(patch, which):
    run = prepare(which)
    patch(pdl, "wait")
    with error("a griddepcontrol.wait is missing", which):
        run()


@pytest.mark.parametrize("which", ["dense", "packed", "fp8"])
def test_a_tma_store_without_its_proxy_fence(patch, which):
    run = prepare(which)
    patch(tma, "fence_proxy_async")
    with error("async proxy reads .* a fence.proxy.async is missing", which):
        run()


@pytest.mark.parametrize("which", ["dense", "fp8"])
def test_an_mbarrier_without_either_fence(patch, which):
    run = prepare(which)
    patch(tma, "fence_mbarrier_init")
    with error("fence.mbarrier_init or fence.proxy.async is missing", which):
        run()


def test_either_fence_serves_an_mbarrier(patch):
    run, proxy_fence = prepare("no_tma_store"), tma.fence_proxy_async
    patch(tma, "fence_proxy_async")
    assert run() == []
    patch(tma, "fence_mbarrier_init", proxy_fence)
    assert run() == []


@pytest.mark.parametrize("which", ["dense", "packed", "fp8"])
def test_no_wgmma_fence_at_all(patch, which):
    run = prepare(which)
    patch(wgmma, "fence")
    with error("a wgmma.fence is missing before the warpgroup's first wgmma", which):
        run()


def test_no_wgmma_fence_after_dequantizing(patch):
    run, fence, calls = prepare("packed"), wgmma.fence, count()
    patch(wgmma, "fence", lambda: None if next(calls) else fence())
    with error("a wgmma.fence is missing after the write to the A fragment", "packed"):
        run()


# Small kernels, for the orders that ours do not have


def run_small(body):
    with Kernel("small", kernels.target_of(DEVICE), threads=128) as kernel:
        body(pointer_argument("x", i32))
    kernels.launch(kernel, 1, DEVICE, x=np.zeros(128, np.int32))


def b_tile(fence=tma.fence_proxy_async):
    """Fills 8 rows of 32 bytes with ordinary stores."""
    smem = shared(i32, 128, align=128)
    smem[thread()] = 0
    fence()
    barrier()
    return wgmma.SmemDescriptor.plain(smem, 128, 256)


def registers():
    return Variable(0, f32.x(4)), Variable(0, bf16.x(8))


def loads_before_the_wait(x):
    shared(i32, 128)[thread()] = x[thread()]  # fault
    pdl.wait()


def copies_before_the_wait(x):
    sm80.cp_async(shared(i32, 128) + thread(), x, 4, keep=True, size=4)  # fault
    pdl.wait()


def one_warp_waits(x):
    with when(wave() == 0):
        pdl.wait()
    x[thread()] = 1  # fault


def one_warp_waits_after_the_barrier(x):
    barrier()
    with when(wave() == 3):
        pdl.wait()
    x[thread()] = 1  # fault


def wgmma_reads_unfenced_stores(x):
    b, (acc, a) = b_tile(fence=lambda: None), registers()
    wgmma.fence()
    wgmma.mma_async(acc, a.value, b, bf16)  # fault


def fences_before_the_stores(x):
    tma.fence_proxy_async()
    b, (acc, a) = b_tile(fence=lambda: None), registers()
    wgmma.fence()
    wgmma.mma_async(acc, a.value, b, bf16)  # fault


def one_warp_fences_before_the_barrier(x):
    def fence():
        with when(wave() == 0):
            tma.fence_proxy_async()

    b, (acc, a) = b_tile(fence), registers()
    wgmma.fence()
    wgmma.mma_async(acc, a.value, b, bf16)  # fault


def scales_the_accumulator(x):
    b, (acc, a) = b_tile(), registers()
    wgmma.fence()
    wgmma.mma_async(acc, a.value, b, bf16)
    wgmma.commit_group()
    wgmma.wait_group(0)
    acc.value *= 2
    wgmma.mma_async(acc, a.value, b, bf16)  # fault


def writes_a_after_the_fence(x):
    b, (acc, _) = b_tile(), registers()
    wgmma.fence()
    wgmma.mma_async(acc, wgmma.fence_operand(x.cast(bf16).load(16)[:8]), b, bf16)  # fault


def chains_another_shape(x):
    b, (_, a), wide = b_tile(), registers(), Variable(0, f32.x(8))
    wgmma.fence()
    wgmma.mma_async(wide, a.value, b, bf16)
    wgmma.mma_async(Variable(wide.value[:4]), a.value, b, bf16)  # fault


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (loads_before_the_wait, "griddepcontrol.wait is missing"),
        (copies_before_the_wait, "griddepcontrol.wait is missing"),
        (one_warp_waits, "griddepcontrol.wait is missing"),
        (one_warp_waits_after_the_barrier, "griddepcontrol.wait is missing"),
        (wgmma_reads_unfenced_stores, "fence.proxy.async is missing"),
        (fences_before_the_stores, "fence.proxy.async is missing"),
        (one_warp_fences_before_the_barrier, "fence.proxy.async is missing"),
        (scales_the_accumulator, "wgmma.fence is missing after the write to the accumulator"),
        (writes_a_after_the_fence, "wgmma.fence is missing after the write to the A fragment"),
        (chains_another_shape, "wgmma.fence is missing after the write to the accumulator"),
    ],
)
def test_faults_name_their_line(body, message):
    lines, first = inspect.getsourcelines(body)
    line = first + next(i for i, text in enumerate(lines) if "# fault" in text)
    with pytest.raises(SimulationError, match=rf"{message}.*\n  at {re.escape(__file__)}:{line},"):
        run_small(body)


def prefetches_before_the_wait(x):
    sm80.prefetch(x, 128)
    pdl.wait()
    x[thread()] = 1


def a_barrier_passes_the_wait_on(x):
    with when(wave() == 2):
        pdl.wait()
    barrier()
    x[thread()] = 1


def chains_on_one_accumulator(x):
    b, (acc, _), frags = b_tile(), registers(), x.cast(bf16).load(16)
    wgmma.fence()
    for frag in frags.split(8):
        wgmma.mma_async(acc, frag, b, bf16)


def fences_after_the_barrier(x):
    """The fence may be anywhere on the causality path from the stores to the MMA."""
    b, (acc, a) = b_tile(fence=lambda: None), registers()
    tma.fence_proxy_async()
    wgmma.fence()
    wgmma.mma_async(acc, a.value, b, bf16)


@pytest.mark.parametrize(
    "body",
    [
        prefetches_before_the_wait,
        a_barrier_passes_the_wait_on,
        chains_on_one_accumulator,
        fences_after_the_barrier,
    ],
)
def test_sound_orders_pass(body):
    run_small(body)
