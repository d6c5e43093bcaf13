import ctypes

import numpy as np
import pytest

from anygemm.backends import amd
from anygemm.dispatch import cpu_backend
from anygemm.kernels import launch, target_of
from anygemm.lang import (
    Kernel,
    LaneLayout,
    Mode,
    Variable,
    argument,
    constant,
    f32,
    fold,
    i32,
    iota,
    llvm,
    loop,
    otherwise,
    pointer_argument,
    repeat_while,
    thread,
    transpose,
    u32,
    when,
    where,
)
from anygemm.runtime.arguments import Signature


def collatz_and_squares():
    out = pointer_argument("out", i32)
    n, steps, more = Variable(argument("n", i32)), Variable(0), Variable(True)
    with repeat_while(more):
        with when(n.value % 2 == 0):
            n.value //= 2
        with otherwise():
            n.value = 3 * n.value + 1
        steps.value += 1
        more.value = n.value > 1
    total = Variable(0, f32.x(4))
    with loop(1, 10, 3) as i:
        total.value += (iota(4) * i).to(f32)
    with when(thread() == 0):
        out[0], out[1] = steps.value, fold(lambda a, b: a + b, total.value).to(i32)
        out[2] = where(constant(-1, u32) > 5, constant(-8, i32) >> 1, 0)
        (out + 4).store(transpose([iota(4) + 4 * row for row in range(4)])[1])


@pytest.mark.parametrize("where_to_run", ["llvm", "simulator"])
def test_one_trace_means_the_same_everywhere(where_to_run):
    out = np.zeros(8, np.int32)
    on_cpu = where_to_run == "llvm"
    with Kernel(
        "example", cpu_backend().cpu.target if on_cpu else amd.target("gfx1100"), 32
    ) as kernel:
        collatz_and_squares()
    if on_cpu:
        function = llvm.Function(kernel)
        arguments = Signature.of(kernel).packer.pack(out.ctypes.data, 27)
        ctypes.CFUNCTYPE(None, ctypes.c_char_p)(function.address)(arguments)
    else:
        launch(kernel, 1, "sim:gfx1100", out=out, n=27)
    assert out.tolist() == [111, 72, -4, 0, 1, 5, 9, 13]


def test_operations_remember_their_lines():
    with Kernel("lines", amd.target("gfx950"), 64) as kernel:
        thread() + 1
    assert {op.line for op in kernel.walk()} == {
        (__file__, test_operations_remember_their_lines.__code__.co_firstlineno + 2)
    }


def escapes():
    with loop(0, 4) as i:
        pass
    return i + 1


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: bool(thread() > 0), "use when"),
        (lambda: thread() + constant(1, f32), "cannot combine"),
        (lambda: thread() * 0.5, "whole number"),
        (lambda: iota(4) + iota(2), "does not match"),
        (lambda: pointer_argument("p", f32).store(thread()), "cannot store"),
        (lambda: amd.mfma(f32, 16, 4)(thread(), thread(), thread()), "takes"),
        (escapes, "use a Variable"),
    ],
)
def test_mistakes_are_caught_while_tracing(mistake, message):
    with (
        pytest.raises((TypeError, ValueError), match=message),
        Kernel("k", amd.target("gfx950"), 64),
    ):
        mistake()


def test_lane_layout():
    layout = LaneLayout((Mode(2, columns=2), Mode(2, rows=1)), (Mode(2, columns=1),))
    assert layout.shape == (2, 4) and layout.places()[3] == [(1, 2), (1, 3)]
    assert layout.transposed().places()[1] == [(2, 0), (3, 0)]


@pytest.mark.parametrize("dtype", [np.float64, np.int32, np.float16, np.uint8])
def test_an_array_must_have_its_pointers_type(dtype):
    with Kernel("fill", target_of("sim:gfx950"), 64) as kernel:
        pointer_argument("x", f32)[thread()] = 1
    with pytest.raises(TypeError, match="pointer is to float32"):
        launch(kernel, 1, "sim:gfx950", x=np.zeros(256, dtype))
