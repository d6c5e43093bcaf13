"""NVIDIA's assembler takes our PTX with no spills, and keeps `wgmma` asynchronous."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from anygemm import offline
from anygemm.conformance.cases import ACT_ORDER, Q4_K
from anygemm.formats import FORMATS, Format
from anygemm.lang import llvm

FROM_WHEEL = os.pathsep.join(str(Path(folder, "nvidia/cu13/bin")) for folder in sys.path)
PTXAS = shutil.which("ptxas", path=FROM_WHEEL) or shutil.which("ptxas")
pytestmark = pytest.mark.skipif(
    PTXAS is None and sys.platform != "linux", reason="NVIDIA's wheel is for Linux"
)


def assert_assembles(plan, target, spills=0):
    for key in {step.key for step in plan.launches}:
        command = [PTXAS, "-v", f"-arch={target.replace('sm_90', 'sm_90a')}", "-o", os.devnull, "-"]
        done = subprocess.run(
            command, input=llvm.assembly(key.trace()), capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        sizes = re.search(r"(\d+) bytes stack frame, (\d+) bytes spill stores", done.stderr)
        assert max(map(int, sizes.groups())) <= spills, done.stderr
        assert not re.search(r"C75\d\d|serializ", done.stderr), done.stderr


@pytest.mark.parametrize("m", [1, 16, 64, 256, 4096])
@pytest.mark.parametrize(
    ("a", "b"),
    [("bfloat16", "mxfp4"), ("float16", "nvfp4"), ("bfloat16", "mxfp6"), ("float16", "mxfp8")],
)
def test_narrow_weights_on_hopper(a, b, m):
    plan = offline.plans("sm_90", a, b, (m, 8192, 8192))[0]
    assert ("wgmma" if m > 16 else "mma.sync") in plan.assembly
    assert_assembles(plan, "sm_90")


@pytest.mark.parametrize("m", [16, 4096])
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("bfloat16", "int4"),
        ("float16", "int4_zp"),
        ("bfloat16", Q4_K),
        ("float16", ACT_ORDER),
        ("bfloat16", Format("uint6", "float16", 16, zero_point=32, superblock=256)),
    ],
    ids=str,
)
def test_integer_weights_on_hopper(a, b, m):
    plan = offline.plans("sm_90", a, b, (m, 8192, 8192))[0]
    assert plan.name.startswith("many_rows" if m > 16 else "few_rows")
    assert plan.rescales == (m > 16)
    assert_assembles(plan, "sm_90")


@pytest.mark.parametrize(
    ("a", "b", "layouts"),
    [
        ("bfloat16", "bfloat16", "rc"),
        ("float16", "float16", "cr"),
        ("bfloat16", "mxfp4", "rr"),
        ("bfloat16", "fp8_block", "rc"),
        ("bfloat16", "int8_row", "rc"),
        ("fp8_group", "fp8_block", "rc"),
        ("mxfp6", "mxfp6", "rc"),
        ("int8", "int8", "rc"),
        ("float32", "float32", "cc"),
        ("float32", "mxfp4", "rc"),
        ("float64", "float64", "rr"),
        ("complex64", "complex64", "rr"),
    ],
)
def test_other_products_on_hopper(a, b, layouts):
    assert_assembles(offline.plans("sm_90", a, b, (4096, 4096, 4096), layouts)[0], "sm_90")


@pytest.mark.parametrize(
    ("a", "b"),
    [("fp8_row", "mxfp4"), ("mxfp6", "mxfp6"), ("fp8_group", "fp8_block"), ("fp8", "fp8_row")],
)
def test_fp8_tensor_cores(a, b):
    plan = offline.plans("sm_90", a, b, (4096, 4096, 4096), out_dtype="bfloat16")[0]
    assert plan.name == "fp8"
    assert_assembles(plan, "sm_90")


@pytest.mark.parametrize("tokens", [1, 64, 512, 4096])
@pytest.mark.parametrize(("format", "count", "top_k"), [("mxfp4", 128, 8), ("int4", 32, 4)])
def test_layers_of_experts(format, count, top_k, tokens):
    """A tall tile that gathers, gates and rescales all at once spills a few registers."""
    plan = offline.layer_plan("sm_90", "bfloat16", format, (tokens, count, top_k, 2048, 768)).plan
    assert_assembles(plan, "sm_90", spills=32 * ((format, tokens) == ("int4", 4096)))


@pytest.mark.parametrize("format", ["bfloat16", *FORMATS, Q4_K], ids=str)
def test_every_format_of_experts_is_fused_on_a_fast_kernel(format):
    for tokens in (1, 64, 4096):
        plan = offline.layer_plan("sm_90", "bfloat16", format, (tokens, 128, 8, 2048, 768)).plan
        assert not re.search("tiled|apart", plan.summary)


@pytest.mark.parametrize("target", ["sm_80", "sm_89", "sm_100", "sm_120"])
@pytest.mark.parametrize(
    ("a", "b", "m"),
    [
        ("bfloat16", "mxfp4", 16),
        ("bfloat16", "int4", 16),
        ("float16", "mxfp6", 4096),
        ("float64", "float64", 4096),
        ("int8", "int8", 4096),
    ],
)
def test_other_generations(a, b, m, target):
    plan = offline.plans(target, a, b, (m, 8192, 8192))[0]
    assert "mma.sync" in plan.assembly and "wgmma" not in plan.assembly
    assert_assembles(plan, target)


@pytest.mark.parametrize("b", ["mxfp4", "mxfp8"])
def test_two_blocks_for_few_rows_fit_a_small_sm(b):
    (step,) = offline.plans("sm_89", "bfloat16", b, (16, 29000, 4096))[0].launches
    assert 2 * step.key.trace().shared_bytes <= 98 << 10


@pytest.mark.parametrize("layouts", ["rc", "cc"])
@pytest.mark.parametrize("a", ["mxfp4", "fp8_row", "float8_e4m3fn"])
def test_workspace_is_bounded(a, layouts):
    plans = offline.plans("sm_90", a, "mxfp4", (20000, 4096, 8192), layouts, "bfloat16")
    assert max(plan.workspace for plan in plans) <= 64 << 20


@pytest.mark.parametrize("a", ["fp8_row", "fp8_group", "mxfp4", "mxfp8"])
def test_weights_are_never_expanded(a):
    plans = offline.plans("sm_90", a, "mxfp4", (512, 8192, 4096), out_dtype="bfloat16")
    assert plans[0].workspace <= 512 * 4096 * 2
