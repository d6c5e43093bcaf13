"""NVIDIA's fast kernels, in order of preference."""

from __future__ import annotations

from collections.abc import Iterator

from anygemm.backends.gpu.backend import GpuBackend
from anygemm.backends.nvidia import plans
from anygemm.backends.nvidia.quantize import choice
from anygemm.common.convert import ConversionKind
from anygemm.problem.gemm import Problem
from anygemm.problem.operand import Arguments
from anygemm.runtime.plan import Launch, Plan


class NvidiaBackend(GpuBackend):
    def fast_plans(self, problem: Problem) -> Iterator[Plan]:
        return plans.fast_plans(self, problem)

    def quantizer(
        self, conversion: ConversionKind, rule: str | None, matrices: int, arguments: Arguments
    ) -> list[Launch]:
        return choice.launches(self.gpu, conversion, rule, matrices, arguments)
