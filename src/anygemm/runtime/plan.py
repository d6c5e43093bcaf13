"""A plan is a few kernel launches, with everything fixed but the addresses and M."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from anygemm.lang import Kernel, llvm
from anygemm.problem.operand import Arguments


class KernelKey(NamedTuple):
    """A kernel that has not been traced yet, and the key under which it is compiled once."""

    body: Callable[..., Kernel]
    settings: tuple[Hashable, ...]

    def trace(self) -> Kernel:
        return self.body(*self.settings)


@dataclass(frozen=True, eq=False)
class Launch:
    key: KernelKey
    blocks: int
    arguments: Arguments
    """Numbers and `Given`s by name, of which the kernel takes those that it uses."""
    cluster: int = 1
    """The number of blocks in a thread block cluster."""
    pdl: bool = True
    """Whether it may start while the kernel before it runs. Small blocks would crowd a few SMs."""


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """One way to run a product. Pass it to `gemm` as `solution=`."""

    name: str
    summary: str
    launches: tuple[Launch, ...]
    workspace: int = 0
    """The bytes of scratch memory that its launches share."""
    tolerance: float = field(default=0.0, kw_only=True)
    """The error that MMAs less exact than float32 may add, as a share of |A| @ |B|."""
    rescales: bool = field(default=False, kw_only=True)
    """Whether it multiplies its sums by ratios of scales, which may round even small integers."""
    problem: str = field(default="", kw_only=True)
    device: str = field(default="", kw_only=True)

    def __post_init__(self) -> None:
        # A bucket's plan keeps the workspace of its greatest M.
        object.__setattr__(self, "workspace", int(self.workspace))

    def __repr__(self) -> str:
        return f"<Plan {self.name} on {self.device}>"

    def __str__(self) -> str:
        launches = [f"{s.key.trace().name} x {s.blocks}" for s in self.launches]
        rows = {
            "problem": self.problem,
            "device": self.device,
            "method": self.summary,
            "launches": ", ".join(launches) or "none",
            "workspace": f"{self.workspace:,} bytes",
        }
        return "\n".join([self.name, *(f"  {label:<10} {text}" for label, text in rows.items())])

    @property
    def assembly(self) -> str:
        """The assembly of its kernels, in order. On NVIDIA it is PTX."""
        return "\n".join(llvm.assembly(launch.key.trace()) for launch in self.launches)


def in_turn(plans: Sequence[Plan]) -> Plan:
    """Runs plans one after another, in one workspace. The first gives its name."""
    return replace(
        plans[0],
        launches=tuple(launch for plan in plans for launch in plan.launches),
        workspace=max(plan.workspace for plan in plans),
        rescales=any(plan.rescales for plan in plans),
        tolerance=max(plan.tolerance for plan in plans),
    )
