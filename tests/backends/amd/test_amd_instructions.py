"""Each instruction, through the kernel language and the simulator, against recorded registers."""

import io
import json
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest

import anygemm as ag
from anygemm.backends import amd
from anygemm.backends.amd.isa.lanes import CONVERTIBLE
from anygemm.backends.amd.isa.matrix import catalogue
from anygemm.backends.amd.probe import NAMES, Probe, one_wave
from anygemm.kernels import launch
from anygemm.lang import (
    Kernel,
    argument,
    bf16,
    constant,
    f16,
    f32,
    f64,
    i8,
    i32,
    i64,
    lane,
    llvm,
    pointer_argument,
    shared,
    u8,
    u32,
    u64,
)
from anygemm.lang.lower import lower

ARCHIVE = zipfile.ZipFile(Path(__file__).parents[2] / "data/amd-vectors.zip")
TYPES = {"f16": f16, "bf16": bf16, "f32": f32, "f64": f64, "i8": i8, "u8": u8}


def recorded(pattern):
    return pytest.mark.parametrize(
        "name", [name[:-4] for name in ARCHIVE.namelist() if re.search(pattern, name)]
    )


def load(name):
    arrays = dict(np.load(io.BytesIO(ARCHIVE.read(f"{name}.npz"))))
    meta = json.loads(str(arrays.pop("meta")))
    cases = [{key: np.array(array[i]) for key, array in arrays.items()} for i in range(3)]
    return name.partition("_")[0], meta, cases


def element(name):
    return TYPES.get(name) or getattr(ag, name)


def instruction_for(name, target, meta):
    a, b = element(meta["a"]), element(meta["b"])
    if "wmma_scale" in name:
        scale, halves = ag.e8m0 if "e8m0" in name else ag.ue4m3, name.partition("half")[2] or "00"
        return amd.scaled_wmma(
            a, b, (scale, scale), 16 if "block16" in name else 32, tuple(map(int, halves))
        )
    if "wmma" in name:
        return amd.wmma({"gfx1100": "gfx11", "gfx1201": "gfx12"}.get(target, target), a, b)
    edge, depth = map(int, re.search(r"x(\d+)x(\d+)_", name).groups())
    return amd.scaled_mfma(a, b, edge) if "scale" in name else amd.mfma(a, edge, depth, b)


def signature(call):
    """An intrinsic's name and its arguments' types, with the values of those that are fixed."""
    name, arguments = re.search(r"@(llvm\.amdgcn\.[\w.]+)\((.*)\)", call).groups()
    arguments = arguments.replace("true", "1").replace("false", "0")
    return name, re.sub(r" %[\w.]+", "", arguments)


def assert_calls_as_recorded(kernel, meta):
    calls = [signature(line) for line in lower(kernel).splitlines() if "@llvm.amdgcn." in line]
    assert signature(meta["call"]) in calls


@recorded("mfma|wmma")
def test_matrix_instructions(name):
    target, meta, cases = load(name)
    mma = instruction_for(name, target, meta)
    kernel = one_wave(amd.target(target), mma)
    assert_calls_as_recorded(kernel, meta)
    assert meta["asm"].startswith(mma.name)
    for case in cases:
        given = [case[key] for key in ("a", "b", "c", "sa", "sb") if key in case]
        launch(kernel, 1, f"sim:{target}", **dict(zip(NAMES, given, strict=False)))
        np.testing.assert_array_equal(case["c"], case["d"])


def assert_lanes_match(name, compute, pick=slice(None)):
    """`compute` takes each input's registers, as words."""
    target, meta, cases = load(name)
    inputs = [key for key in cases[0] if key != "d"]
    with Kernel("lanes", amd.target(target), amd.target(target).wave_size) as kernel:
        widths = {key: cases[0][key].shape[1] for key in cases[0]}
        words = {
            key: (pointer_argument(key, u32) + lane() * widths[key]).load(widths[key], align=4)
            for key in inputs
        }
        (pointer_argument("d", u32) + lane() * widths["d"]).store(
            compute(**words)[pick].view(u32), align=4
        )
    assert_calls_as_recorded(kernel, meta)
    for case in cases:
        d = np.zeros_like(case["d"])
        launch(kernel, 1, f"sim:{target}", **case | {"d": d})
        np.testing.assert_array_equal(d, case["d"])


@recorded("dpp8")
def test_dpp8(name):
    digits = [int(digit) for digit in re.search(r"\d+$", name)[0]]
    assert_lanes_match(name, lambda a: amd.dpp8(a, digits if len(digits) == 8 else digits[0]))


@recorded("fdot2")
def test_dot2(name):
    assert_lanes_match(name, lambda a, b, c: amd.dot2(a.view(f16), b.view(f16), c.view(f32)))


@recorded("cvt")
def test_scaled_conversions(name):
    _, _, type, code, *rest = name.split("_")
    number = next(number for number, known in CONVERTIBLE.items() if known == code)
    first = 2 * int(rest[0][3:]) if "sel" in name else 0
    pick = slice(first, first + 2 if "sel" in name else None)
    assert_lanes_match(
        name, lambda a, scale: amd.widen(a, number, scale.view(f32), TYPES[type]), pick
    )


@recorded("buffer")
def test_buffers(name):
    target, _, cases = load(name)
    type = f32 if "f32" in name else u32
    width = int(name.split("_x")[1][0]) if "_x" in name else 1
    with Kernel("buffers", amd.target(target), 64) as kernel:
        buffer = amd.Buffer.over(pointer_argument("memory"), argument("size", i32))
        offset, mine = (
            pointer_argument("offset").cast(i32)[lane()],
            pointer_argument("values").cast(type) + lane() * width,
        )
        if "load" in name:
            mine.store(buffer.load(type.x(width), offset))
        elif "store" in name:
            buffer.store(mine.load(width), offset)
        else:
            mine.store(buffer.add(mine.load(), offset))
    for case in cases:
        memory, values = case["mem"].copy(), case["a"].copy() if "a" in case else ~case["d"]
        launch(
            kernel,
            1,
            f"sim:{target}",
            memory=memory,
            size=int(case["size"]),
            offset=case["offset"],
            values=values,
        )
        np.testing.assert_array_equal(memory, case.get("mem_after", case["mem"]))
        if "d" in case:
            np.testing.assert_array_equal(values, case["d"])


def test_every_recording_is_used():
    assert all(re.search("mfma|wmma|dpp8|fdot2|cvt|buffer", name) for name in ARCHIVE.namelist())


@pytest.mark.parametrize("target", amd.TARGETS)
def test_every_matrix_instruction_compiles_and_passes_its_probe(target):
    for mma in catalogue(amd.target(target)):
        kernel, probe = one_wave(amd.target(target), mma), Probe.of(mma)
        # Some generations spell the same instruction with more underscores.
        assert mma.name.replace("_", "") in llvm.assembly(kernel).replace("_", "")
        assert not probe.accepts(probe.inputs[2])
        launch(kernel, 1, f"sim:{target}", **dict(zip(NAMES, probe.inputs, strict=False)))
        assert probe.accepts(probe.inputs[2])


def test_the_catalogue_is_whole():
    scaled = {t: [x for x in catalogue(amd.target(t)) if x.scales] for t in ("gfx950", "gfx1250")}
    assert (len(scaled["gfx950"]), len(scaled["gfx1250"])) == (25 * 2, 43 * 2)


@pytest.mark.parametrize("share", ["a", "b"])
def test_dot_product_shares_either_operand(share):
    mma = amd.dpp8_dot(share, reuse=2, depth=4)
    a, b = (
        np.random.default_rng(i).integers(0, 9, x.shape).astype(np.float16)
        for i, x in enumerate((mma.a, mma.b))
    )
    with Kernel("shares", amd.target("gfx1030"), 32) as kernel:
        left, right = (
            (pointer_argument(n, f16) + lane() * x.slot_count).load(x.slot_count)
            for n, x in (("a", mma.a), ("b", mma.b))
        )
        (pointer_argument("d", f32) + lane() * 16).store(mma(left, right, constant(0, f32.x(16))))

    def by_lane(matrix, layout):
        return np.ascontiguousarray(matrix[*np.moveaxis(np.array(layout.places()), -1, 0)])

    d = np.zeros((32, 16), np.float32)
    launch(kernel, 1, "sim:gfx1030", a=by_lane(a, mma.a), b=by_lane(b, mma.b), d=d)
    np.testing.assert_array_equal(d, by_lane(a.astype(float) @ b.T, mma.c))
    assembly = llvm.assembly(kernel)
    assert (assembly.count("dpp8:"), assembly.count("v_dot2")) == (16, 32)


@pytest.mark.parametrize(
    ("target", "words", "cache_bits"),
    [
        ("gfx90a", (0x1234, 0x12345679, 0x00020000), "glc slc"),
        ("gfx942", (0x1234, 0x12345679, 0x00020000), "nt sc1"),
        ("gfx1030", (0x1234, 0x12345679, 0x31014000), "glc slc dlc"),
        ("gfx1100", (0x1234, 0x12345679, 0x31004000), "glc slc"),
        ("gfx1201", (0x1234, 0x12345679, 0x31004000), "th:TH_LOAD_NT scope:SCOPE_DEV"),
        # As LLVM's own make.buffer.rsrc lays them out.
        ("gfx1250", (0xF2001234, 0x002468AC, 0), "th:TH_LOAD_NT scope:SCOPE_DEV"),
    ],
)
def test_descriptors_and_cache_bits(target, words, cache_bits):
    with Kernel("descriptor", amd.target(target), 64) as kernel:
        out = pointer_argument("out", u32)
        out.store(amd.descriptor(constant(0x123456789ABC, u64), constant(0x12345679, i64)))
        out[4] = amd.Buffer.over(out, 20).load(u32, 0, 4, glc=True, slc=True)
    out = np.zeros(5, np.uint32)
    launch(kernel, 1, f"sim:{target}", out=out)
    assert out.tolist() == [0x56789ABC, *words, words[0]]
    assert re.search(f"buffer_load.* {cache_bits}", llvm.assembly(kernel))


@pytest.mark.parametrize(
    ("target", "use"),
    [
        ("gfx942", lambda: one_wave(amd.target("gfx942"), amd.scaled_mfma(ag.e2m3, ag.e2m1))),
        ("gfx942", lambda: one_wave(amd.target("gfx942"), amd.mfma(ag.e4m3, 16, 32))),
        ("gfx950", lambda: one_wave(amd.target("gfx950"), amd.mfma(ag.e4m3fnuz, 16, 32))),
        ("gfx1201", lambda: one_wave(amd.target("gfx1201"), amd.wmma("gfx11", f16))),
        ("gfx950", lambda: amd.dpp8(lane(), 0)),
        ("gfx1250", lambda: amd.dot2(*[constant(1, f16.x(2))] * 2, 0.0)),
        ("gfx1030", lambda: amd.Buffer.over(pointer_argument("p")).add(constant(1, f32), 0)),
        (
            "gfx942",
            lambda: amd.Buffer.over(pointer_argument("p")).load_to_shared(shared(u8, 1024), 16, 0),
        ),
        (
            "gfx1100",
            lambda: amd.Buffer.over(pointer_argument("p")).load_to_shared(shared(u8, 1024), 4, 0),
        ),
        ("gfx942", lambda: amd.widen(constant(0, u32), ag.e2m1, 1.0, bf16)),
        ("gfx1250", lambda: amd.scaled_wmma(ag.e4m3, ag.e2m1, (ag.ue4m3, ag.ue4m3))),
        ("gfx950", lambda: amd.mfma(f64, 32, 2)),
        ("gfx950", lambda: amd.target("gfx803")),
    ],
)
def test_what_a_target_lacks_is_a_python_error(target, use):
    with pytest.raises(ValueError, match="no "), Kernel("lacks", amd.target(target), 64):
        use()
