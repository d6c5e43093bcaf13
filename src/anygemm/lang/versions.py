"""What differs between the LLVMs that llvmlite brings: 20 in 0.47, and 22 from 0.48.

The older one matters because vLLM needs a numba that needs it.
"""

from __future__ import annotations

from collections.abc import Sequence

import llvmlite
import llvmlite.binding

LLVM: int = llvmlite.binding.llvm_version_info[0]

PTX_BARRIER = (
    "llvm.nvvm.barrier.cta.sync.aligned.all(i32 0)" if LLVM > 20 else "llvm.nvvm.barrier0()"
)

_FIRST_WITH_TARGET = {"gfx1250": 22}


def check_target(name: str) -> None:
    """LLVM would abort the process if it were asked for a chip that it lacks."""
    if _FIRST_WITH_TARGET.get(name, 0) > LLVM:
        raise ValueError(
            f"{name} needs llvmlite 0.48 or later, and this is {llvmlite.__version__}; upgrade it"
        )


def ptx_annotations(
    kernel: str, threads: int, blocks_per_sm: int, grid_constants: Sequence[int]
) -> str:
    """Says in metadata what a kernel's attributes say, since LLVM 20 silently ignores those.

    `grid_constants` are the positions of parameters, from 1.
    """
    if LLVM > 20:
        return ""
    positions = ", ".join(f"i32 {position}" for position in grid_constants)
    fields = f'!"maxntidx", i32 {threads}, !"minctasm", i32 {blocks_per_sm}, !"grid_constant", !1'
    return (
        f'!nvvm.annotations = !{{!0}}\n!0 = !{{ptr @"{kernel}", {fields}}}\n!1 = !{{{positions}}}'
    )
