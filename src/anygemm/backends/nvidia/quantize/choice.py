"""Picks a fast quantizer."""

from __future__ import annotations

from anygemm.backends.gpu.chip import Gpu
from anygemm.backends.nvidia.quantize import fp8, mx, nvfp4
from anygemm.common.convert import ConversionKind
from anygemm.formats import dtypes
from anygemm.lang import COLUMNS, ceil_div
from anygemm.problem.layout import PANEL
from anygemm.problem.operand import Arguments, DenseKind
from anygemm.runtime.plan import Launch


def launches(
    gpu: Gpu, conversion: ConversionKind, rule: str | None, matrices: int, arguments: Arguments
) -> list[Launch]:
    plain = DenseKind(dtypes.bfloat16, COLUMNS, contiguous=True, aligned=True)
    if "sm_90" not in gpu.target.features or conversion.dense != plain or rule == "mse":
        return []
    format, panels = conversion.layout.format, matrices * ceil_div(arguments["rows"], PANEL)
    if mx.takes(format):
        return [mx.step(gpu, conversion, rule, panels, arguments)]
    if fp8.takes(format):
        return [fp8.step(gpu, conversion, panels, arguments)]
    if nvfp4.takes(format):
        return nvfp4.steps(gpu, conversion, panels, arguments)
    return []
