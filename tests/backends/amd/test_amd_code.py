"""AMD machine code: it links, spills nothing, and has the main loop that its schedule meant."""

import io
import re
import struct

import pytest

from anygemm import offline
from anygemm.backends import amd
from anygemm.backends.amd.code_object import code_object
from anygemm.conformance import Case, check
from anygemm.conformance.cases import ACT_ORDER, Q4_K
from anygemm.formats import Format
from anygemm.lang import llvm

LARGE, FEW = (4096, 8192, 8192), (1, 8192, 8192)
BF16 = {
    "gfx90a": "v_mfma_f32_16x16x16bf16_1k",
    "gfx942": "v_mfma_f32_16x16x16_bf16",
    "gfx950": "v_mfma_f32_16x16x32_bf16",
    "gfx1030": "v_fma",
    "gfx1100": "v_wmma_f32_16x16x16_bf16",
    "gfx1201": "v_wmma_f32_16x16x16_bf16",
    "gfx1250": "v_wmma_f32_16x16x32_bf16",
}
SCALED = {
    "gfx950": "v_mfma_scale_f32_16x16x128_f8f6f4",
    "gfx1250": "v_wmma_scale_f32_16x16x128_f8f6f4",
}


def main_loop(assembly, instruction):
    """The shortest loop that loads and has the most of it, from its header on."""
    lines = [
        line for line in (text.partition(";")[0].strip() for text in assembly.splitlines()) if line
    ]
    labels = {line[:-1]: i for i, line in enumerate(lines) if line.startswith(".LBB")}
    jumps = (
        (labels.get(line.split()[-1], i), i)
        for i, line in enumerate(lines)
        if re.match("s_c?branch", line)
    )
    loops = [lines[top : end + 1] for top, end in jumps if top < end]
    loop = max(
        loops,
        key=lambda body: (count(body, "buffer_load") and count(body, instruction), -len(body)),
    )
    headers = re.findall(r"^(\.LBB\w+:).*(?:\n\s*;.*)*Loop Header", assembly, re.MULTILINE)
    start = next((i for i, line in enumerate(loop) if line in headers), 0)
    return loop[start:] + loop[:start]


def count(lines, pattern):
    return sum(bool(re.match(pattern, line)) for line in lines)


def compiled(plan):
    kernel = plan.launches[0].key.trace()
    assembly = llvm.assembly(kernel)
    assert offline.Resources.of(assembly).spilled_bytes == 0
    assert (
        "v_cmpx_eq_u64" not in assembly and "v_cmp_eq_u64_e32 vcc, s[" not in assembly
    )  # no loop over descriptors
    assert_is_loadable(kernel)
    return assembly


def assert_is_loadable(kernel):
    """By an ELF reader and a MessagePack reader that are not ours."""
    elffile, msgpack = pytest.importorskip("elftools.elf.elffile"), pytest.importorskip("msgpack")
    image = code_object(kernel)
    elf = elffile.ELFFile(io.BytesIO(image))
    assert (elf["e_type"], elf["e_machine"]) == ("ET_DYN", "EM_AMDGPU")
    (note,) = next(elf.iter_segments("PT_NOTE")).iter_notes()
    metadata = msgpack.unpackb(note["n_descdata"])
    (described,) = metadata["amdhsa.kernels"]
    assert metadata["amdhsa.target"].endswith(kernel.target.name)
    assert (described[".max_flat_workgroup_size"], described[".wavefront_size"]) == (
        kernel.threads,
        kernel.target.wave_size,
    )
    layout = [(argument[".offset"], argument[".size"]) for argument in described.get(".args", [])]
    assert layout == [(offset, argument.size) for argument, offset in kernel.argument_offsets()]

    dynamic = next(elf.iter_segments("PT_DYNAMIC"))
    for symbols in (dynamic, elf.get_section_by_name(".symtab")):
        code, descriptor = (
            symbols.get_symbol_by_name(name)[0]["st_value"]
            for name in (kernel.name, described[".symbol"])
        )
        lds, scratch, _, entry = struct.unpack_from(
            "<III4xq", image, *elf.address_offsets(descriptor)
        )
        assert (lds, scratch, descriptor + entry) == (kernel.shared_bytes, 0, code)
        assert descriptor % 64 == code % 256 == 0
    (text,) = (segment for segment in elf.iter_segments("PT_LOAD") if segment["p_flags"] & 1)
    unlinked = elffile.ELFFile(io.BytesIO(llvm.object_code(kernel)))
    assert text["p_vaddr"] == code and text.data() == unlinked.get_section_by_name(".text").data()


@pytest.mark.parametrize("target", amd.TARGETS)
@pytest.mark.parametrize(
    ("a", "b", "size"),
    [
        ("bfloat16", "bfloat16", LARGE),
        ("bfloat16", "mxfp6", LARGE),
        ("bfloat16", "mxfp4", FEW),
        ("mxfp4", "mxfp8", LARGE),
    ],
)
def test_main_loop(a, b, size, target):
    plan = offline.plans(target, a, b, size)[0]
    instruction = (
        BF16[target]
        if a == "bfloat16"
        else SCALED.get(target, "v_dot2" if target == "gfx1030" else BF16[target])
    )
    loop = main_loop(compiled(plan), instruction)
    assert count(loop, instruction) >= 2 and count(loop, "buffer_load") >= 1
    if size == LARGE:
        rows, columns = map(int, re.search(r"(\d+)x(\d+)", plan.name).groups())
        kernel = plan.launches[0].key.trace()
        assert rows * columns >= 32 * 32 * kernel.threads // kernel.target.wave_size and count(
            loop, "ds_(read|load)"
        )


@pytest.mark.parametrize(
    ("target", "a", "b", "instructions"),
    [
        ("gfx1030", "float16", "float16", ["v_dot2", "v_mov_b32_dpp.*dpp8"]),
        ("gfx1250", "nvfp4", "nvfp4", ["v_wmma_scale16_f32_16x16x128_f8f6f4.*SCALE_FMT_E4M3"]),
        ("gfx950", "bfloat16", "mxfp6", ["v_mfma", "v_cvt_scalef32_pk32_bf16_fp6"]),
        ("gfx950", "float16", "nvfp4", ["v_mfma_f32_16x16x32_f16", "v_cvt_scalef32_pk_f32_fp4"]),
        ("gfx942", "float8_e4m3fn", "float8_e4m3fnuz", ["v_mfma_f32_16x16x16_bf16"]),
        ("gfx942", "float64", "float64", ["v_mfma_f64"]),
        ("gfx90a", "float32", "float32", ["v_mfma_f32_16x16x4f32"]),
        ("gfx90a", "int8", "int8", ["v_mfma_i32"]),
        ("gfx1100", "int8", "int8", ["v_wmma_i32"]),
        ("gfx1201", "float16", "fp8_block", ["v_wmma_f32_16x16x16_f16"]),
    ],
)
def test_other_types(target, a, b, instructions):
    loop = main_loop(compiled(offline.plans(target, a, b, LARGE)[0]), instructions[0])
    assert all(count(loop, instruction) for instruction in instructions)


@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
@pytest.mark.parametrize(
    "format",
    ["int4", "int4_zp", Format("uint4", "float16", 32, zero_point=8), Q4_K, ACT_ORDER],
    ids=str,
)
def test_integer_weights_run_on_mfma(format, target):
    """The two targets share their schedules, so one takes few rows and the other many."""
    size = (3, 40, 416) if target == "gfx942" else (70, 24, 288)
    assert BF16[target] in compiled(offline.plans(target, "bfloat16", format, size)[0])
    assert check(Case("bfloat16", format, (size,)), f"sim:{target}", 0, brief=True) == []


@pytest.mark.parametrize("format", ["mxfp4", "mxfp6", "mxfp8"])
def test_gfx950_main_loop_is_nearly_all_mfma(format):
    loop = main_loop(compiled(offline.plans("gfx950", format, format, LARGE)[0]), "v_mfma")
    products = count(loop, SCALED["gfx950"])
    assert products >= 32 and count(loop, "v_") - products <= products
    loads = [i for i, line in enumerate(loop) if re.match("buffer_load.* lds", line)]
    first_product, first_wait = (
        next(i for i, line in enumerate(loop) if word in line) for word in ("v_mfma", "vmcnt")
    )
    assert loads and max(loads) < first_product < first_wait


@pytest.mark.parametrize("target", amd.TARGETS)
def test_atomic_split_where_the_target_has_it(target):
    plans = offline.plans(target, "float32", "float32", (64, 64, 4096))
    atomic = [plan for plan in plans if "atomic" in plan.name]
    assert len(atomic) == (target != "gfx1030") and "atomic" not in plans[0].name
    for plan in atomic:
        assert "buffer_atomic_add_f32" in plan.assembly
    for step in plans[0].launches:
        assert_is_loadable(step.key.trace())
