"""Picks a fast quantizer."""

from __future__ import annotations

from anygemm.backends.gpu.chip import Gpu
from anygemm.backends.nvidia.quantize import fp8, mx, nvfp4
from anygemm.backends.nvidia.quantize.frame import Request
from anygemm.common.convert import ConversionKind
from anygemm.formats import dtypes
from anygemm.lang import COLUMNS, ceil_div
from anygemm.problem.layout import PANEL
from anygemm.problem.operand import Arguments, DenseKind
from anygemm.runtime.plan import Launch


def launches(
    gpu: Gpu, conversion: ConversionKind, rule: str | None, matrices: int, arguments: Arguments
) -> list[Launch]:
    """Gives the launches of the quantizer that supports the conversion, or none."""
    plain = DenseKind(dtypes.bfloat16, COLUMNS, contiguous=True, aligned=True)
    if "sm_90" not in gpu.target.features or conversion.dense != plain or rule == "mse":
        return []
    panels = matrices * ceil_div(arguments["rows"], PANEL)
    request = Request(gpu, conversion, rule, panels, arguments)
    able = (kernel for kernel in (mx, fp8, nvfp4) if kernel.supports(conversion.layout.format))
    return next((kernel.launches(request) for kernel in able), [])
