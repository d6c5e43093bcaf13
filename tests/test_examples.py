import re
import runpy
from pathlib import Path

import pytest

from anygemm.backends import amd
from anygemm.backends.amd.code_object import code_object
from anygemm.lang import llvm

EXAMPLES = Path(__file__).parent.parent / "examples"


def run(name, *arguments):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"](*arguments)


def test_strided_gemm(device, capsys):
    run("strided_gemm", device)
    assert "PASS" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["fp6_probe", "dpp8_dot", "buffer_copy"])
def test_kernel_examples(name, capsys):
    run(name)
    assert "PASS" in capsys.readouterr().out


def test_fp6_probe_compiles_to_the_scaled_mfma():
    kernel = runpy.run_path(str(EXAMPLES / "fp6_probe.py"))["fp6_product"](amd.target("gfx950"))
    assert re.search("v_mfma_scale_f32_16x16x128_f8f6f4 .* cbsz:2 blgp:2", llvm.assembly(kernel))
    assert code_object(kernel).startswith(b"\x7fELF")
