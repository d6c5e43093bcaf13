"""What the shared schedules need to know of a GPU."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from anygemm.backends.gpu.shared_tile import SharedTile
from anygemm.backends.plan import Plan, Step
from anygemm.formats import Format
from anygemm.lang import Index, LaneLayout, MatrixInstruction, Pointer, Target, Type, Value
from anygemm.layout import Layout
from anygemm.operand import Arguments
from anygemm.parts.strands import Job
from anygemm.problem import Problem

if TYPE_CHECKING:
    from anygemm.backends.gpu.backend import GpuBackend


@dataclass(frozen=True)
class Gpu(ABC):
    target: Target
    cores: int
    """SMs or CUs."""
    shared_limit: int
    """Bytes for one block."""

    keeps_subnormals: bool = True
    """Its 16-bit matrix instructions do."""
    adds_exactly: bool = True
    """They give a sum exactly whenever float32 can hold every partial sum."""

    copies_async = False
    has_buffers = False
    """`rebased` does something, which needs a tile to lie within 2 GiB of its corner."""

    @abstractmethod
    def layout(self, format: Format) -> Layout: ...

    @abstractmethod
    def matrix_instruction(self, type: Type) -> MatrixInstruction | None:
        """The one that the general kernel uses for operands of this type."""

    @abstractmethod
    def fast_plans(self, backend: GpuBackend, problem: Problem) -> Iterator[Plan]:
        """Those whose preconditions hold, best first."""

    def last_plans(self, backend: GpuBackend, problem: Problem) -> Iterator[Plan]:
        """Those that only `solution=` may choose."""
        return iter(())

    def quantizer(
        self, job: Job, rule: str | None, matrices: int, arguments: Arguments
    ) -> list[Step]:
        """See `Backend.quantizer`."""
        return []

    def begin(self) -> None:  # noqa: B027
        """What a kernel must do before it touches global memory."""

    def copy_async(self, target: Pointer, source: Pointer, size: int, exists: Value) -> None:
        """4, 8 or 16 bytes to shared memory, or zeros. Only if `copies_async`."""
        raise NotImplementedError

    def wait_for_copies(self, pending: int) -> None:
        """Ends a group of this thread's, and waits for all groups but the last `pending`."""
        raise NotImplementedError

    def rebased(self, place: Pointer) -> Pointer:
        """The best way to reach what lies a little after a place that a block agrees on."""
        return place

    def load_fragment(self, tile: SharedTile, layout: LaneLayout, row: Index, k: Index) -> Value:
        return tile.load(layout, row, k)
