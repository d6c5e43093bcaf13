"""An NVIDIA GPU, by its compute capability."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from anygemm.backends.gpu.backend import GpuBackend
from anygemm.backends.gpu.chip import Gpu
from anygemm.backends.gpu.shared_tile import SharedTile
from anygemm.backends.nvidia import instructions as ptx
from anygemm.backends.nvidia import plans, quantize_fp8, quantize_mx, quantize_nvfp4
from anygemm.backends.nvidia.layout import FragmentLayout
from anygemm.backends.plan import Plan, Step
from anygemm.formats import Format, dtypes
from anygemm.lang import (
    COLUMNS,
    ROWS,
    Digit,
    Index,
    LaneLayout,
    MatrixInstruction,
    Pointer,
    Target,
    Type,
    Value,
    bf16,
    ceil_div,
    f16,
    f64,
    i8,
    lane,
    where,
)
from anygemm.layout import PANEL, Layout
from anygemm.operand import Arguments, DenseKind
from anygemm.parts.strands import Job
from anygemm.problem import Problem


@dataclass(frozen=True)
class Nvidia(Gpu):
    copies_async = True

    @classmethod
    def of(cls, capability: int, cores: int, shared_limit: int) -> Nvidia:
        """Chips after Hopper lack `wgmma`; their drivers translate the rest of its PTX."""
        if capability < 80:
            raise ValueError(
                f"this GPU is sm_{capability}, and anygemm needs Ampere (sm_80) or newer"
            )
        levels = ["sm_80", "sm_90", "sm_90a"][: 1 + (capability >= 90) + (capability == 90)]
        features = frozenset({"f16", "bf16", *levels})
        return cls(
            Target("nvptx64-nvidia-cuda", levels[-1], "+ptx80", features, 32), cores, shared_limit
        )

    def layout(self, format: Format) -> Layout:
        return FragmentLayout(format, revision=2 if format.element.bits == 4 else 1)

    def matrix_instruction(self, type: Type) -> MatrixInstruction | None:
        if type not in (bf16, f16, i8, f64):
            return None
        return ptx.mma(type, type == f64 and "sm_90a" in self.target.features)

    def fast_plans(self, backend: GpuBackend, problem: Problem) -> Iterator[Plan]:
        return plans.fast_plans(backend, problem)

    def quantizer(
        self, job: Job, rule: str | None, matrices: int, arguments: Arguments
    ) -> list[Step]:
        plain = DenseKind(dtypes.bfloat16, COLUMNS, contiguous=True, aligned=True)
        if "sm_90" not in self.target.features or job.dense != plain or rule == "mse":
            return []
        format, panels = job.layout.format, matrices * ceil_div(arguments["rows"], PANEL)
        if quantize_mx.takes(format):
            return [quantize_mx.step(self, job, rule, panels, arguments)]
        if quantize_fp8.takes(format):
            return [quantize_fp8.step(self, job, panels, arguments)]
        if quantize_nvfp4.takes(format):
            return quantize_nvfp4.steps(self, job, panels, arguments)
        return []

    def begin(self) -> None:
        ptx.let_next_kernel_start()
        ptx.wait_for_earlier_kernels()

    def copy_async(self, target: Pointer, source: Pointer, size: int, exists: Value) -> None:
        ptx.copy_async(target, source, where(exists, size, 0), keep=size < 16, size=size)

    def wait_for_copies(self, pending: int) -> None:
        ptx.commit_copies()
        ptx.wait_for_copies(pending)

    def load_fragment(self, tile: SharedTile, layout: LaneLayout, row: Index, k: Index) -> Value:
        type, turned = tile.start.type, tile.axis == ROWS
        if type.size > 2 or (turned and type.size == 1):
            return tile.load(layout, row, k)
        lines = Digit(8, columns=1) if turned else Digit(8, rows=1)
        i, j = LaneLayout((lines, *layout.slots[1:]), ()).origin(lane())
        count = layout.slot_count * type.size // 4
        return ptx.load_matrices(tile.corner(i, j).at(row, k), count, turned).view(type)


KNOWN = {
    "sm_80": Nvidia.of(80, 108, 163 << 10),
    "sm_89": Nvidia.of(89, 128, 99 << 10),
    "sm_90": Nvidia.of(90, 132, 227 << 10),
    "sm_100": Nvidia.of(100, 148, 227 << 10),
    "sm_120": Nvidia.of(120, 170, 99 << 10),
}
"""A typical card of each generation, for compiling and simulating without one."""
