"""Every kind of target compiles, or is clearly refused, with whichever llvmlite is installed."""

import re

import pytest

from anygemm import offline
from anygemm.backends.amd.isa.targets import TARGETS
from anygemm.conformance import cases, check
from anygemm.lang import llvm, versions


def test_hopper_kernels_keep_their_launch_bounds_and_read_tensor_maps_in_place():
    ptx = offline.plans("sm_90", "bfloat16", "mxfp4", (256, 4096, 4096))[0].assembly
    assert re.search(r"\.maxntid 384\b", ptx) and ".minnctapersm 1" in ptx
    # A tensor map that is copied to local memory faults on the card.
    assert "__local_depot" not in ptx


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("a", "b", "m"), [("bfloat16", "mxfp4", 4), ("mxfp8", "mxfp6", 512)])
def test_amd_targets(target, a, b, m):
    kernel = offline.plans(target, a, b, (m, 4096, 4096))[0].launches[0].key.trace()
    if target == "gfx1250" and versions.LLVM == 20:
        with pytest.raises(ValueError, match=r"gfx1250 needs llvmlite 0\.48"):
            llvm.object_code(kernel)
    else:
        assert target.encode() in llvm.object_code(kernel)


@pytest.mark.parametrize("case", cases(quick=True)[::4], ids=str)
def test_cpu_kernels(case):
    assert check(case, "cpu", 0, brief=True) == []


def test_a_compile_that_is_interrupted_leaves_no_module_to_the_collector(monkeypatch):
    def interrupt(module, machine):
        modules.append(module)
        raise KeyboardInterrupt

    modules = []
    monkeypatch.setattr(llvm, "_optimise", interrupt)
    with pytest.raises(KeyboardInterrupt):
        llvm.assembly(offline.plans("sm_90", "int8", "int8", (8, 8, 8))[0].launches[0].key.trace())
    assert modules[0].closed
