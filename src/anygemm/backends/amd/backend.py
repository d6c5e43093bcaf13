"""AMD's fast kernels, in order of preference."""

from __future__ import annotations

from collections.abc import Iterator

from anygemm.backends.amd import plans
from anygemm.backends.gpu.backend import GpuBackend
from anygemm.problem.gemm import Problem
from anygemm.runtime.plan import Plan


class AmdBackend(GpuBackend):
    def fast_plans(self, problem: Problem) -> Iterator[Plan]:
        return plans.fast_plans(self, problem)

    def last_plans(self, problem: Problem) -> Iterator[Plan]:
        return plans.atomic_plans(self, problem)
