"""Plans for a GPU that is not here, from types and sizes alone."""

from __future__ import annotations

import re
from typing import NamedTuple

from anygemm.arrays import NUMPY, Spec, packed_strides, spec_of
from anygemm.dispatch import DeviceContext, context_for
from anygemm.formats import FORMATS, Format, as_format
from anygemm.formats.dtypes import as_dtype
from anygemm.problem.describe import Operands, describe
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


def _spec(context: DeviceContext, kind: str | Format, shape: tuple[int, int], layout: str) -> Spec:
    order = -1 if layout == "c" else 1
    if isinstance(kind, Format) or kind in FORMATS:
        stored = Packed.new(context.backend.layout(as_format(kind)), shape[::order], "b")
        return packed_spec(stored.mT if layout == "c" else stored, 2, context.device, NUMPY)
    dtype = as_dtype(kind, "an operand")
    return spec_of(
        dtype, shape, packed_strides(shape[::order], dtype.itemsize)[::order], context.device, NUMPY
    )
