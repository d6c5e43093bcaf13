"""Brings the activations, "x", into a form that TMA or `cp.async` can read."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from anygemm.backends import conversions
from anygemm.backends.gpu.backend import GpuBackend
from anygemm.backends.nvidia.dequant import prepass, scales
from anygemm.backends.nvidia.dequant.fragments import MMA_K
from anygemm.backends.nvidia.gemm import gather
from anygemm.backends.nvidia.gemm.sm90_loads import suits_tma
from anygemm.common.scaling import Dequant, half_type, plain_dequant
from anygemm.common.scheduler import Dequants
from anygemm.formats import dtypes
from anygemm.lang import COLUMNS, Type, bf16, i8, round_up
from anygemm.problem.gemm import Grouping, Problem
from anygemm.problem.operand import Dense, DenseKind, Packed, PackedKind
from anygemm.runtime.plan import Launch, Plan


@dataclass(frozen=True)
class Inputs:
    """A problem whose B is the weights. X is its A, or else a pre-pass's dense copy of A."""

    backend: GpuBackend
    problem: Problem
    type: Type
    """The type of the MMA's operands."""
    x: Dense
    prepass: tuple[Launch, ...] = ()
    workspace: int = 0
    x_dequant: Dequant | None = None
    sums: Dense | None = None
    """The sums of x over blocks, if a pre-pass makes them for the weights' offsets."""

    @classmethod
    def of(
        cls, backend: GpuBackend, problem: Problem, k_major: bool, may_gather: bool = False
    ) -> Inputs | None:
        """Gives None if no MMA type holds both operands.

        Without `k_major`, x may be M-major. With `may_gather`, the kernel itself can put x in the
        order of act-order weights.
        """
        a, b = problem.a, problem.b
        type = i8 if problem.acc_dtype == dtypes.int32 else half_type(a.kind, b.kind, MMA_K)
        if type is None or problem.is_complex or not problem.k:
            return None
        if (isinstance(a, Packed) and type != bf16) or (
            isinstance(b, Dense) and b.dtype != type.dtype
        ):
            return None
        gathers = isinstance(b, Packed) and b.kind.permutes_k
        is_plain = not isinstance(a, Packed) or not (
            a.layout.format.offset or a.layout.format.permuted
        )
        if not is_plain or (gathers and not gather.supports(problem)):
            return None
        # Unlike TMA, a kernel that finds each row itself can take one row for them all.
        by_pointers = k_major or problem.a_rows
        if (
            isinstance(a, Dense)
            and a.dtype == type.dtype
            and suits_tma(a.rows(0, 1) if by_pointers else a)
            and (may_gather or not gathers)
        ):
            may_be_m_major = not k_major and type.size == 2 and problem.m >= 64
            if a.kind.axis == COLUMNS or (may_be_m_major and not problem.a_rows):
                return cls(backend, problem, type, a)
        if problem.a_rows:
            return None

        a = a.without_repeats
        padded = Dense.in_workspace((*a.shape[:-1], round_up(problem.k, 16)), type.dtype)
        x = replace(padded, shape=a.shape)
        if isinstance(a, Dense) and isinstance(b, Packed) and gathers:
            dequant, copy = None, gather.launch(backend, a, x, b)
        elif isinstance(a, Dense):
            dequant, copy = None, conversions.copy(backend, a, x)
        elif a.transposed:
            dequant = plain_dequant(a.kind, type)
            folds = bool(dequant and dequant.folds)
            copy = conversions.dequantize(backend, a, x, block_scales=folds, tensor_scale=False)
        else:
            dequant = scales.dequant(a.kind, type)
            copy = prepass.launch(backend.gpu, a, x, dequant)
        size = math.prod(padded.shape) * type.size
        return cls(backend, problem, type, x.broadcast(problem.a.shape), (copy,), size, dequant)

    @property
    def x_kind(self) -> DenseKind:
        return self.x.kind._replace(aligned=True)

    def dequants(self, may_fold: bool = True, may_rescale: bool = False) -> Dequants:
        b = self.problem.b.kind
        of_b = (
            scales.dequant(b, self.type, may_fold, may_rescale)
            if isinstance(b, PackedKind)
            else None
        )
        return self.x_dequant, of_b

    def plan(self, name: str, summary: str, launch: Launch) -> Plan:
        note = f"; activations first copied to {self.type}" if self.x is not self.problem.a else ""
        return Plan(name, summary + note, (*self.prepass, launch), self.workspace)


def likely_rows(problem: Problem) -> int:
    """Gives the most rows that are likely to meet the same weights. Groups are seldom even."""
    if problem.grouping is Grouping.BY_ROW:
        return 1
    return min(problem.rows_together * 2, problem.m) if problem.sizes else problem.m
