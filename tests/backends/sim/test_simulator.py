"""The conformance suite on simulated GPUs, and the faults that the simulator must find."""

import inspect
from dataclasses import replace

import numpy as np
import pytest

from anygemm import QuantizedTensor, api, kernels, quantize
from anygemm.backends import amd
from anygemm.backends.amd.gemm import block_scaled, dequant
from anygemm.backends.gpu import generic
from anygemm.backends.nvidia.gemm import sm90_wgmma
from anygemm.backends.sim import driver
from anygemm.backends.sim.machine import SimulationError
from anygemm.conformance import Case, cases, check
from anygemm.conformance.trial import Trial
from anygemm.dispatch import open_device
from anygemm.formats import Format, NumberType
from anygemm.kernels import launch
from anygemm.lang import Kernel, barrier, i32, lane, pointer_argument, shared, thread, wave, when
from anygemm.runtime.compile import forget_plans


@pytest.mark.parametrize("target", [*amd.TARGETS, "sm_90"])
@pytest.mark.parametrize("case", cases(quick=True), ids=str)
def test_case(case, target):
    assert check(case, f"sim:{target}", other_solutions=1, brief=True) == []


@pytest.mark.parametrize("target", ["gfx950", "gfx1250"])
@pytest.mark.parametrize(("a", "b"), [("mxfp6", "mxfp4"), ("mxfp8_e5m2", "mxfp6_e3m2")])
def test_every_solution(a, b, target):
    case = Case(a, b, ((270, 300, 550),), c="float32", alpha=2, beta=-1)
    assert check(case, f"sim:{target}", brief=True) == []


@pytest.fixture
def plant(monkeypatch):
    """Changes a kernel, and forgets the kernels that were traced before and after."""

    def forget():
        driver._traced.cache_clear()
        forget_plans()

    forget()
    yield monkeypatch.setattr
    forget()


MX = Case("mxfp6", "mxfp4", ((70, 70, 600),))


@pytest.mark.parametrize(
    ("module", "name", "case", "message"),
    [
        (block_scaled, "barrier", MX, "a barrier is missing|nothing has written"),
        (block_scaled, "wait_for_loads", MX, "a wait for its copy is missing"),
        (
            generic,
            "barrier",
            Case("float32", "float32", ((70, 70, 100),)),
            "a barrier is missing|nothing has written",
        ),
    ],
)
def test_a_dropped_barrier_fails_the_suite(plant, module, name, case, message):
    plant(module, name, lambda: None)
    with pytest.raises(SimulationError, match=message):
        check(case, "sim:gfx950", 0)


@pytest.mark.parametrize(
    ("module", "case"), [(block_scaled, MX), (dequant, Case("bfloat16", "mxfp4", ((5, 70, 600),)))]
)
def test_a_swapped_lane_fails_the_suite(plant, module, case):
    if module is block_scaled:
        make = block_scaled._Panels.reader

        def reader(self, mma, fragment, *rest):
            rows, blocks = fragment.lanes
            swapped = (rows._replace(size=2, rows=8), rows._replace(size=8), blocks)
            return make(self, mma, replace(fragment, lanes=swapped), *rest)

        plant(block_scaled._Panels, "reader", reader)
    else:
        plant(module, "lane", lambda: lane() ^ 1)
    assert any("wrong" in fault for fault in check(case, "sim:gfx950", 0))


def reads_too_soon(x, lds):
    lds[thread()] = thread()
    barrier()
    with when(wave() == 1):
        lds[thread() - 64] = 0
    with when(wave() == 0):
        x[thread()] = lds[thread()]  # fault


def writes_too_soon(x, lds):
    lds[thread()] = thread()
    barrier()
    with when(wave() == 1):
        x[thread()] = lds[thread() - 64]
    lds[thread()] = 0  # fault


def lanes_collide(x, lds):
    lds[wave()] = x[0] + lane()  # fault


def reads_unwritten(x, lds):
    x[thread()] = lds[thread()]  # fault


def leaves_lds(x, lds):
    lds[thread() + 1] = x[0]  # fault


def leaves_operand(x, lds):
    lds[thread()] = x[thread() + 1]  # fault


def buffer_too_large(x, lds):
    lds[thread()] = amd.Buffer.over(x, 1024).load(i32, thread() * 8)  # fault


def misaligned(x, lds):
    lds.store((x + 1).load(4))  # fault


def skips_barrier(x, lds):
    with when(wave() == x[0]):
        barrier()  # fault


def diverges(x, lds):
    with when(lane() == x[0]):
        barrier()  # fault


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (reads_too_soon, "race: read .* wave 1 may still be writing"),
        (writes_too_soon, "race: write .* wave 1 may still be reading"),
        (lanes_collide, "lanes write different values"),
        (reads_unwritten, "nothing has written"),
        (leaves_lds, "outside the 512 bytes"),
        (leaves_operand, "outside an operand of 512"),
        (buffer_too_large, "outside an operand of 512"),
        (misaligned, "not aligned to 16"),
        (skips_barrier, "do not all reach the same barrier"),
        (diverges, "only some lanes"),
    ],
)
def test_faults_name_their_line(body, message):
    with Kernel("faulty", amd.target("gfx942"), threads=128) as kernel:
        body(pointer_argument("x", i32), shared(i32, 128))
    with pytest.raises(SimulationError, match=message) as caught:
        launch(kernel, 1, "sim:gfx942", x=np.zeros(128, np.int32))
    lines, first = inspect.getsourcelines(body)
    line = first + next(i for i, text in enumerate(lines) if "# fault" in text)
    assert f"{__file__}:{line}," in str(caught.value)


def test_a_sound_kernel_runs():
    with Kernel("reverse", amd.target("gfx1100"), threads=128) as kernel:
        x, lds = pointer_argument("x", i32), shared(i32, 128)
        lds[thread()] = x[thread()]
        barrier()
        x[thread()] = lds[127 - thread()]
    x = np.arange(128, dtype=np.int32)
    launch(kernel, 1, "sim:gfx1100", x=x)
    assert x.tolist() == list(range(128))[::-1]
    with pytest.raises(ValueError, match="kernel is for gfx1100"):
        launch(kernel, 1, "sim:gfx950", x=x)
    with pytest.raises(TypeError, match="takes"):
        launch(kernel, 1, "sim:gfx1100", y=x)


def test_a_sibling_chip():
    a = np.arange(6, dtype=np.float16).reshape(2, 3)
    assert "gfx1151" in api.explain(a, a.T, device="sim:gfx1151").assembly
    assert (api.gemm(a, a.T, device="sim:gfx1151") == a @ a.T).all()


def test_kernels_share_a_module_only_if_they_launch_alike():
    def traced(device="sim:sm_90", words=64):
        with Kernel("fill", kernels.target_of(device), 64) as kernel:
            shared(i32, words)[thread()] = 1
        return kernels._first_alike(kernel)

    assert traced() is traced()
    assert traced(words=128).shared_bytes == 512
    assert [traced(f"sim:{x}").target.name for x in ("gfx90a", "gfx942")] == ["gfx90a", "gfx942"]


@pytest.mark.parametrize("rows", [160, 192, 256])
@pytest.mark.parametrize(("d", "layouts"), [("bfloat16", "rcbr"), ("float32", "rcrr")])
def test_tall_tiles_that_only_large_products_choose(plant, hopper, rows, d, layouts):
    plant(sm90_wgmma, "_TILES", ((rows, 128, 2),))
    case = Case("bfloat16", "mxfp4", ((340, 136, 520),), d, d, layouts)
    trial = Trial(case, case.sizes[0], True, (), hopper, np.random.default_rng(0))
    plans = [plan for plan in trial.solutions() if plan.name.startswith(f"many_rows {rows}x")]
    assert len(plans) == 2  # whole, and split over a cluster
    assert [fault for plan in plans for fault in trial.run(plan)] == []


@pytest.mark.parametrize(
    ("a", "b", "m", "panels"),
    [
        ("bfloat16", "mxfp4", 1, 9),
        ("float16", "mxfp4", 7, 14),
        ("bfloat16", "mxfp8", 16, 16),
        ("mxfp6", "nvfp4", 13, 28),
        ("float16", "mxfp6", 2, 37),
    ],
)
def test_wide_blocks_that_only_large_weights_choose(plant, hopper, a, b, m, panels):
    backend = open_device(hopper)[0]
    plant(backend, "gpu", replace(backend.gpu, sm_count=1))
    case = Case(a, b, ((m, 16 * panels - 3, 2500),))
    trial = Trial(case, case.sizes[0], True, (), hopper, np.random.default_rng(0))
    plan = trial.solutions()[0]
    assert plan.name == "few_rows"
    assert list(trial.run(plan)) == []


@pytest.mark.parametrize("b", ["fp8_row", "fp8_group", "mxfp4"])
def test_an_fp8_block_takes_tile_after_tile(plant, b):
    backend = open_device("sim:sm_90")[0]
    plant(backend, "gpu", replace(backend.gpu, sm_count=1))
    case = Case("fp8_block", b, ((16, 140, 600),), "bfloat16")
    trial = Trial(case, case.sizes[0], True, (), "sim:sm_90", np.random.default_rng(0))
    (plan,) = (plan for plan in trial.solutions() if plan.name == "fp8")
    assert list(trial.run(plan)) == []


@pytest.mark.parametrize("element", ["e2m1", "e2m3", "e3m2", NumberType("low", 2, 1, 19, 7)])
def test_every_code_folds_into_e4m3_or_falls_back(hopper, element):
    format, random = Format(element, "e8m0", 32), np.random.default_rng(0)
    codes = random.integers(0, 1 << format.element.bits, (64, 128))
    eye = quantize(np.eye(128, dtype=np.float32), "mxfp4").to(hopper)
    for top, spread in ((97, 3), (127, 9), (130, 11), (137, 14), (130, 15), (137, 32), (154, 0)):
        scales = top - np.resize(np.arange(spread + 1), (64, 4))
        w = QuantizedTensor.from_codes(codes, scales, format)
        operands, options = (eye, w.to(hopper).T), {"out_dtype": "bfloat16"}
        plans = api.solutions(*operands, **options)
        plan = next((plan for plan in plans if plan.name == "fp8"), plans[0])
        assert plan.name == "fp8" or format.element.name == "low"
        d = api.gemm(*operands, solution=plan, **options)
        np.testing.assert_array_equal(d.astype(np.float32), w.dequantize().T)


@pytest.mark.parametrize("a", ["float16", "bfloat16"])
@pytest.mark.parametrize(("exponent_bits", "bias"), [(1, 0), (2, 2), (3, 3)])
def test_other_4_bit_elements(a, exponent_bits, bias):
    element = NumberType("four", exponent_bits, 3 - exponent_bits, bias, max_code=7)
    case = Case(a, Format(element, "e8m0", 32), ((3, 40, 128), (40, 40, 128)))
    assert check(case, "sim:sm_90", 0) == []
