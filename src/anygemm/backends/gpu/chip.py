"""What the shared schedules need to know of a GPU."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

from anygemm.backends.gpu.smem import SmemTile
from anygemm.formats import Format
from anygemm.lang import Index, LaneLayout, MatrixInstruction, Pointer, Target, Type, Value
from anygemm.problem.layout import Layout


@dataclass(frozen=True)
class Gpu(ABC):
    target: Target
    sm_count: int
    """SMs or CUs."""
    smem_capacity: int
    """Bytes for one block."""

    keeps_subnormals: bool = True
    """Its 16-bit matrix instructions do."""
    adds_exactly: bool = True
    """They give a sum exactly whenever float32 can hold every partial sum."""

    has_cp_async = False
    has_buffers = False
    """`rebased` does something, which needs a tile to lie within 2 GiB of its corner."""

    @abstractmethod
    def layout(self, format: Format) -> Layout: ...

    @abstractmethod
    def matrix_instruction(self, type: Type) -> MatrixInstruction | None:
        """The one that the general kernel uses for operands of this type."""

    def begin(self) -> None:  # noqa: B027
        """What a kernel must do before it touches global memory."""

    def cp_async(self, target: Pointer, source: Pointer, size: int, exists: Value) -> None:
        """4, 8 or 16 bytes to shared memory, or zeros. Only if `has_cp_async`."""
        raise NotImplementedError

    def cp_async_wait(self, pending: int) -> None:
        """Ends a group of this thread's, and waits for all groups but the last `pending`."""
        raise NotImplementedError

    def rebased(self, place: Pointer) -> Pointer:
        """The best way to reach what lies a little after a place that a block agrees on."""
        return place

    def load_fragment(self, tile: SmemTile, layout: LaneLayout, row: Index, k: Index) -> Value:
        return tile.load(layout, row, k)
