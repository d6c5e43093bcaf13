"""A problem whose `b` is the weights, with its activations in a form that copies can read."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from anygemm.backends import conversions
from anygemm.backends.gpu.backend import GpuBackend
from anygemm.backends.nvidia.dequant import fragments, prepass
from anygemm.backends.nvidia.gemm import sm90_loads
from anygemm.backends.split_k import MAX_WORKSPACE
from anygemm.common.scaling import Dequant, half_type, plain_dequant
from anygemm.common.scheduler import Dequants
from anygemm.formats import MAX_EXTENT, dtypes
from anygemm.lang import COLUMNS, Type, bf16, ceil_div, i8, round_up
from anygemm.problem.gemm import Problem
from anygemm.problem.layout import PANEL
from anygemm.problem.operand import Dense, DenseKind, Packed, PackedKind
from anygemm.runtime.plan import Launch, Plan


@dataclass(frozen=True)
class Operands:
    backend: GpuBackend
    problem: Problem
    type: Type
    x: Dense
    staging: tuple[Launch, ...] = ()
    workspace: int = 0
    x_dequant: Dequant | None = None

    @classmethod
    def of(cls, backend: GpuBackend, problem: Problem, along_k: bool) -> Operands | None:
        """`along_k` asks for activations whose rows are contiguous."""
        a, b = problem.a, problem.b
        type = (
            i8 if problem.acc_dtype == dtypes.int32 else half_type(a.kind, b.kind, fragments.MMA_K)
        )
        if type is None or problem.is_complex or not problem.k:
            return None
        if (isinstance(a, Packed) and type != bf16) or (
            isinstance(b, Dense) and b.dtype != type.dtype
        ):
            return None
        if isinstance(a, Dense) and a.dtype == type.dtype and sm90_loads.has_aligned_lines(a):
            may_be_turned = not along_k and type.size == 2 and problem.m >= 64
            if a.kind.axis == COLUMNS or may_be_turned:
                return cls(backend, problem, type, a)

        a = a.without_repeats
        padded = Dense.in_workspace((*a.shape[:-1], round_up(problem.k, 16)), type.dtype)
        x = replace(padded, shape=a.shape)
        if isinstance(a, Dense):
            how, step = None, conversions.copy(backend, a, x)
        elif a.transposed:
            how = plain_dequant(a.kind, type)
            folds = bool(how and how.folds)
            step = conversions.dequantize(backend, a, x, block_scales=folds, tensor_scale=False)
        else:
            how = fragments.dequant(a.kind, type)
            step = prepass.step(backend.gpu, a, x, how)
        size = math.prod(padded.shape) * type.size
        return cls(backend, problem, type, x.broadcast(problem.a.shape), (step,), size, how)

    @property
    def x_kind(self) -> DenseKind:
        return self.x.kind._replace(aligned=True)

    def dequants(self, may_fold: bool = True) -> Dequants:
        b = self.problem.b.kind
        of_weights = (
            fragments.dequant(b, self.type, may_fold) if isinstance(b, PackedKind) else None
        )
        return self.x_dequant, of_weights

    def plan(self, name: str, summary: str, step: Launch) -> Plan:
        note = f"; activations first copied to {self.type}" if self.staging else ""
        return Plan(name, summary + note, (*self.staging, step), self.workspace)


def staged_rows(backend: GpuBackend, problem: Problem) -> int:
    """How many rows of activations to take at a time, in equal parts that fit the workspace."""
    a, is_hopper = problem.a, "sm_90a" in backend.gpu.target.features
    operands = (
        Operands.of(backend, problem, along_k=False) if is_hopper and not problem.batch else None
    )
    if (
        operands is None
        or operands.workspace <= MAX_WORKSPACE
        or (isinstance(a, Packed) and a.transposed)
    ):
        return problem.m
    block_rows = a.layout.format.block_rows if isinstance(a, Packed) else 1
    multiple = math.lcm(256, PANEL * (block_rows % MAX_EXTENT or 1))
    most = max(MAX_WORKSPACE // (operands.workspace // problem.m) // multiple, 1) * multiple
    return round_up(ceil_div(problem.m, ceil_div(problem.m, most)), multiple)
