"""Plans for a GPU that is not here, from types and sizes alone."""

from __future__ import annotations

import re
from typing import NamedTuple

from anygemm.arrays import NUMPY, Shape, Spec, packed_strides, spec_of
from anygemm.backends import experts
from anygemm.dispatch import DeviceContext, context_for
from anygemm.formats import FORMATS, Format, as_format
from anygemm.formats.dtypes import as_dtype
from anygemm.problem.describe import Operands, describe
from anygemm.problem.epilogue import traced
from anygemm.problem.experts import LayerOperands, describe_layer
from anygemm.problem.operand import Packed, packed_spec
from anygemm.runtime.plan import Plan


def plans(
    target: str,
    a: str | Format,
    b: str | Format,
    size: tuple[int, int, int],
    layouts: str = "rc",
    out_dtype: str | None = None,
) -> list[Plan]:
    """Gives plans, best first. `size` is M, N and K; `layouts` has `r`ows or `c`olumns, twice."""
    if len(layouts) != 2 or set(layouts) - set("rc"):
        raise ValueError(f"layouts must be rr, rc, cr or cc, not {layouts!r}")
    context, (m, n, k) = context_for(f"sim:{target}", NUMPY), size
    left, right = _spec(context, a, (m, k), layouts[0]), _spec(context, b, (k, n), layouts[1])
    problem, _ = describe(Operands(left, right), out_dtype, None, context.device)
    return list(context.plans(problem))


def layer_plan(
    target: str, x: str, weights: str | Format, sizes: tuple[int, int, int, int, int]
) -> experts.LayerPlan:
    """Plans `moe` with SwiGLU. `sizes` are T, E, k, H and I."""
    context, (tokens, count, top_k, width, inner) = context_for(f"sim:{target}", NUMPY), sizes
    specs = LayerOperands(
        _spec(context, x, (tokens, width), "r"),
        _spec(context, weights, (count, width, 2 * inner), "c"),
        _spec(context, weights, (count, inner, width), "c"),
        *(_spec(context, dtype, (tokens, top_k), "r") for dtype in ("int64", "float32")),
    )
    return experts.plan(context.backend, describe_layer(specs, traced("swiglu"), context.device))


class Resources(NamedTuple):
    """What an AMD kernel uses, as LLVM reports it."""

    vector_registers: int
    scalar_registers: int
    lds_bytes: int
    spilled_bytes: int
    waves_per_simd: int

    @classmethod
    def of(cls, assembly: str) -> Resources:
        labels = ("(?:Total)?NumVgprs", "TotalNumSgprs", "LDSByteSize", "ScratchSize", "Occupancy")
        return cls(*(int(re.findall(rf"; {label}: (\d+)", assembly)[-1]) for label in labels))


def _spec(context: DeviceContext, kind: str | Format, shape: Shape, layout: str) -> Spec:
    def turned(sides: Shape) -> Shape:
        return (*sides[:-2], sides[-1], sides[-2]) if layout == "c" else sides

    if isinstance(kind, Format) or kind in FORMATS:
        stored = Packed.new(context.backend.layout(as_format(kind)), turned(shape), "b")
        return packed_spec(
            stored.mT if layout == "c" else stored, len(shape), context.device, NUMPY
        )
    dtype = as_dtype(kind, "an operand")
    strides = turned(packed_strides(turned(shape), dtype.itemsize))
    return spec_of(dtype, shape, strides, context.device, NUMPY)
