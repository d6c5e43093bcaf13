"""The workspace's limit, and how a plan shares the workspace with a matrix that is staged there."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from anygemm.lang import round_up
from anygemm.problem.operand import Dense
from anygemm.runtime.plan import Launch, Plan

MAX_WORKSPACE = 64 << 20
ALIGNMENT = 256


def with_staged(
    matrix: Dense, solve: Callable[[Dense], Plan], fill: Callable[[Dense], Launch] | None = None
) -> Plan:
    """Puts a matrix after what `solve`'s plan uses itself. `fill` gives a first launch."""
    start = round_up(solve(matrix).workspace, ALIGNMENT)
    placed = replace(matrix, offset=start)
    plan, size = solve(placed), math.prod(matrix.shape) * matrix.dtype.itemsize
    first = (fill(placed),) if fill else ()
    return replace(plan, launches=first + plan.launches, workspace=start + size)
