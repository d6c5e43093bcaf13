"""An NVIDIA GPU's sizes and capabilities, such as "tma" and "wgmma"."""

from __future__ import annotations

from dataclasses import dataclass

from anygemm.backends.gpu.chip import Gpu
from anygemm.backends.gpu.smem import SmemTile
from anygemm.backends.nvidia.dequant.layout import FragmentLayout
from anygemm.backends.nvidia.ptx import pdl, sm80
from anygemm.formats import Format
from anygemm.lang.instructions import MatrixInstruction
from anygemm.lang.layouts import ROWS, LaneLayout, Mode
from anygemm.lang.memory import Pointer
from anygemm.lang.threads import lane
from anygemm.lang.trace import Target
from anygemm.lang.types import Type, bf16, f16, f64, i8
from anygemm.lang.values import Index, Value, where
from anygemm.problem.layout import Layout

RESERVED_SMEM = 1024
"""The bytes of shared memory that each block costs beyond its own."""


@dataclass(frozen=True)
class Nvidia(Gpu):
    has_cp_async = True

    @classmethod
    def of(cls, capability: int, sm_count: int, smem_capacity: int) -> Nvidia:
        """Chips after Hopper lack `wgmma`; their drivers translate the rest of its PTX."""
        if capability < 80:
            raise ValueError(
                f"this GPU is sm_{capability}, and anygemm needs Ampere (sm_80) or newer"
            )
        since = {"sm_80": 80, "sm_90": 90, "pdl": 90, "tma": 90}
        features = {"f16", "bf16", *(name for name, first in since.items() if capability >= first)}
        name = "sm_90" if capability >= 90 else "sm_80"
        if capability == 90:
            name, features = "sm_90a", features | {"wgmma", "wide f64 mma"}
        target = Target("nvptx64-nvidia-cuda", name, "+ptx80", frozenset(features), 32)
        return cls(target, sm_count, smem_capacity)

    def layout(self, format: Format) -> Layout:
        return FragmentLayout(format)

    def matrix_instruction(self, type: Type) -> MatrixInstruction | None:
        if type not in (bf16, f16, i8, f64):
            return None
        return sm80.mma(type, type == f64 and "wide f64 mma" in self.target.features)

    def begin(self) -> None:
        pdl.launch_dependents()
        pdl.wait()

    def cp_async(self, target: Pointer, source: Pointer, size: int, exists: Value) -> None:
        sm80.cp_async(target, source, where(exists, size, 0), keep=size < 16, size=size)

    def commit_and_wait(self, pending: int) -> None:
        sm80.cp_async_commit()
        sm80.cp_async_wait_and_syncwarp(pending)

    def load_fragment(self, tile: SmemTile, layout: LaneLayout, row: Index, k: Index) -> Value:
        type, turned = tile.start.type, tile.axis == ROWS
        if type.size > 2 or (turned and type.size == 1):
            return tile.load(layout, row, k)
        lines = Mode(8, columns=1) if turned else Mode(8, rows=1)
        i, j = LaneLayout((lines, *layout.slots[1:]), ()).origin(lane())
        count = layout.slot_count * type.size // 4
        return sm80.ldmatrix(tile.corner(i, j).at(row, k), count, turned).view(type)


KNOWN = {
    "sm_80": Nvidia.of(80, 108, 163 << 10),
    "sm_89": Nvidia.of(89, 128, 99 << 10),
    "sm_90": Nvidia.of(90, 132, 227 << 10),
    "sm_100": Nvidia.of(100, 148, 227 << 10),
    "sm_120": Nvidia.of(120, 170, 99 << 10),
}
"""A typical card of each generation, for compiling and simulating without one."""
